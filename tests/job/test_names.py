"""Formulas as operands, `--let`, and the steps of a job."""

from pathlib import Path

import numpy as np
import pytest
from affine import Affine

import propagate
from propagate_pipelines import run_batch
from tests.support import assert_close, command, listing, read, write

LAI = np.random.default_rng(0).uniform(0.1, 5, (8, 10)).astype("f4")
COSINE = np.cos(np.radians(35))
T = np.exp(-0.3 * LAI.astype(float) / COSINE)
WATER_CLOUD = 0.05 * T + 0.1 * LAI * COSINE * (1 - T)
ATTENUATE = "attenuate --signal 0.05 --kappa 0.15 --angle 35deg"


@pytest.fixture(autouse=True)
def lai(_in_own_folder):
    write("lai.tif", LAI)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{ATTENUATE} --path lai.tif --background '=0.1*path*cos(radians(angle))'", WATER_CLOUD),
        (
            f"{ATTENUATE} --let v=lai.tif --let a=0.1 --let 'c==cos(radians(angle))' --path =v "
            "--background '=a*v*c'",
            WATER_CLOUD,
        ),
        (
            "transmittance --kappa 0.1Np/m --let v=lai.tif --path '=where(v>0,v,0)*100,units=cm'",
            np.exp(-0.2 * LAI),
        ),
        (
            "transmittance --optical-depth '=v-2,clip=0:' --let v=lai.tif",
            np.exp(-2 * (LAI - 2).clip(0)),
        ),
        ("transmittance --kappa =2*b --let b=0.05 --path lai.tif", np.exp(-0.2 * LAI)),
        ("transmittance --kappa 0.15 --path lai.tif --angle 35deg --return-angle =angle", T),
        (
            "transmittance --kappa =path --let x=lai.tif --path =x",
            np.exp(-2 * LAI.astype(float) ** 2),
        ),
        ("calc 2*b a=lai.tif b==a+1", 2 * (LAI + 1)),
        ("calc v*e*k --let v=lai.tif k=2", 2 * np.e * LAI),
        ("calc k*v k==2*w v=lai.tif --let w=[1,2]", [2 * LAI, 4 * LAI]),
    ],
)
def test_a_command_with_formulas_as_operands(line, expected):
    assert "passed" in command(f"{line} -o o.tif")
    assert_close(read("o.tif"), expected, 1e-5)
    assert "passed (full)" in command("verify o.tif")


def test_python_takes_a_formula_as_an_operand():
    background = "=0.1*path*cos(radians(angle))"
    result = propagate.attenuate(0.05, 0.15, "lai.tif", angle="35 deg", background=background)
    assert_close(result.values, WATER_CLOUD)


def test_a_file_whose_name_starts_with_an_equals_sign_is_still_a_file():
    write("=a.tif", LAI)
    command("calc a a==a.tif -o o.tif")
    assert_close(read("o.tif"), LAI)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--path =2*path", "path depends on itself"),
        ("--path =a --let a==b+1 --let b==path", "cycle: path -> a -> b -> path"),
        ("--path =lia --let lai=lai.tif", "unknown name 'lia'. Did you mean 'lai'?"),
        ("--path lai.tif --let spare=1", "no formula uses spare"),
        ("--path lai.tif --let path=2 --background =path", "both an operand and a name"),
        ("--path lai.tif --background '=cos(angle)'", "Write cos(radians(angle))"),
        ("--path lai.tif --background =0,1*path", "decimal point"),
        ("--path lai.tif --background =path,unit=m", "Did you mean 'units'"),
        ("--path =v --let v=absent.tif", "path: v: absent.tif: no such file"),
        ("--path =v,band=2 --let v=lai.tif", "choose from a file"),
    ],
)
def test_what_is_wrong_with_a_name_is_said(options, words):
    assert words in command(f"{ATTENUATE} {options} -o o.tif", 1)
    assert listing() == ["lai.tif"]


def test_a_formula_needs_its_unit_like_any_operand():
    line = "transmittance --kappa 0.3dB/m --path =2*v --let v=lai.tif,units=m -o o.tif"
    assert "=FORMULA,units=m" in command(line, 1)


def test_no_output_replaces_the_file_of_a_name():
    assert "also an input" in command("calc 2*v --let v=lai.tif -o lai.tif --overwrite", 1)


JOB = """
model = "calc"
formula = "2*t"
output = "out/{scene}.tif"
[inputs]
t = "=t"
[let]
b = 0.15
[steps.t]
model = "transmittance"
inputs = { kappa = "=b", path = "=lai", angle = "35 deg" }
options = { passes = 2 }
[steps.lai]
model = "calc"
formula = "x/2"
inputs = { x = "in/{scene}.tif" }
"""


def job(text=JOB):
    for scene in "ab":
        if not Path(f"in/{scene}.tif").exists():
            write(f"in/{scene}.tif", 2 * LAI)
    Path("job.toml").write_text(text)
    return "job.toml"


def statuses(text=JOB):
    return [scene.status for scene in run_batch(job(text)).scenes]


def test_the_steps_of_a_job_are_one_verified_chain_that_reruns_when_any_part_changes():
    assert statuses() == ["done", "done"]
    assert_close(read("out/a.tif"), 2 * T)
    assert propagate.verify("out/a.tif").passed
    write("in/b.tif", LAI)
    assert statuses() == ["skipped", "done"]
    assert statuses(JOB.replace("passes = 2", "passes = 1")) == ["done", "done"]


def test_a_step_runs_on_its_own_grid_and_is_regridded_afterwards():
    write("coarse.tif", np.ones((4, 5), "u1"), transform=Affine(20, 0, 5e5, 0, -20, 5e6))
    text = JOB + '[options]\nlike = "coarse.tif"\nresampling = "average"'
    assert [statuses(text), statuses(text)] == [["done"] * 2, ["skipped"] * 2]
    assert_close(read("out/a.tif"), 2 * T.reshape(4, 2, 5, 2).mean((1, 3)))
    assert propagate.verify("out/a.tif").passed


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"in/{scene}.tif" }', '"in/{scene}.tif", y = "=t" }', "does not use y"),
        ('kappa = "=b"', 'kappa = "=b*t"', "depends on itself"),
        ("angle =", "angel =", "step t: unknown input 'angel'"),
        ("options = { passes = 2 }", 'output = "t.tif"', "step t: unknown key 'output'"),
        ('model = "transmittance"', "", "step t: the step has no model"),
        ('"=lai"', '"=lia"', "Did you mean 'lai'"),
        ("b = 0.15", "b = 0.15\nlai = 2", "both a name and a step"),
    ],
)
def test_what_is_wrong_with_a_step_is_said(old, new, words):
    assert words in command(f"batch {job(JOB.replace(old, new))}", 1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("calc 'where(a > 2 & m, 1, 0)' a=lai.tif m=m.tif", "in parentheses"),
        ("calc 'where(m & a > 2, 1, 0)' a=m.tif m=m.tif", "in parentheses"),
        ("calc 'm == 1 | 2' m=m.tif", "in parentheses"),
        ("calc 'cos(90 - a)' a=lai.tif,units=deg", "cos takes rad"),
        ("calc 'degrees(a)' a=lai.tif,units=deg", "degrees takes rad"),
        ("calc 'sin(abs(a)/2)' a=lai.tif,units=degrees", "sin takes rad"),
        ("calc 'cos(a*180/pi)' a=lai.tif,units=degrees_true", "cos takes rad"),
        ("calc 'cos(z)' z==90-a --let a=lai.tif,units=deg", "cos takes rad"),
        ("calc 'radians(a)' a=lai.tif,units=rad", "radians takes deg"),
        ("calc 'a*x' a=lai.tif 'x==tan(2*b)' --let b=35deg", "tan takes rad"),
        ("calc 'a*x' a=lai.tif x==h,units=m --let h=2km", "converts nothing"),
    ],
)
def test_what_is_easily_misread_is_refused(line, words):
    write("m.tif", LAI.astype("u1"))
    assert words in command(f"{line} -o o.tif", 1)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("cos(a*pi/180)", lambda a: np.cos(np.radians(a))),
        ("sin(radians(90 - a))", lambda a: np.cos(np.radians(a))),
        ("a & 2 == 0", lambda a: a & 2 == 0),
        ("2 == (a & 3)", lambda a: a & 3 == 2),
        ("a & ~1", lambda a: a & ~1),
    ],
)
def test_a_formula_that_cannot_be_misread_is_computed(formula, expected):
    command(f"calc '{formula}' a={write('m.tif', LAI.astype('u1'))},units=deg -o o.tif")
    assert_close(read("o.tif"), expected(LAI.astype(int)).astype(float))


@pytest.mark.parametrize("method", ["", ",resampling=average"])
@pytest.mark.parametrize("mask", ["", 'mask = "t=keep.tif,keep=1"'])
def test_the_method_of_the_operand_that_gives_the_dates_does_not_move_a_step(method, mask):
    write("coarse.tif", np.ones((4, 5), "u1"), transform=Affine(20, 0, 5e5, 0, -20, 5e6))
    write("keep.tif", np.ones(LAI.shape, "u1"))
    for day in (1, 5):
        write(f"signal/2020010{day}.tif", np.ones_like(LAI))
        write(f"lai/2020010{day + 1}.tif", LAI)
    Path("job.toml").write_text(f"""
        model = "calc"
        formula = "signal*t"
        output = "o.tif"
        inputs.signal = "signal/{{date:%Y%m%d}}.tif{method}"
        steps.t.model = "transmittance"
        steps.t.inputs.optical_depth = "lai/{{date:%Y%m%d}}.tif,match=nearest,max_gap=2d"
        [options]
        like = "coarse.tif"
        resampling = "average"
        {mask}
    """)
    command("batch job.toml")
    mean_of_step = np.exp(-2.0 * LAI).reshape(4, 2, 5, 2).mean((1, 3))
    assert_close(read("o.tif"), [mean_of_step] * 2, 1e-5)
