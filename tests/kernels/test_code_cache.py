"""Machine code is kept between processes, and only ever run for what it was compiled from."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

from propagate_kernels.cpu import code_cache, compiler
from tests.support import posix_only


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Path(code_cache.cache_folder("compiled"))


def result_of_storing(number):
    source = f"define void @kernel(ptr %table) {{ store i64 {number}, ptr %table\n ret void }}"
    (step := compiler.BoundKernel(compiler._compile(source, None), [], None, counts=1)).run()
    return step.take_counts()[0]


def test_saved_code_is_run_and_not_made_again(folder):
    assert result_of_storing(7) == 7
    (file,) = folder.iterdir()
    inode = file.stat().st_ino
    assert result_of_storing(7) == 7
    assert file.stat().st_ino == inode


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:32] + b[:31:-1]])
def test_a_damaged_file_is_replaced(folder, damage):
    result_of_storing(7)
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert result_of_storing(7) == 7
    assert file.read_bytes() == whole


def test_another_kernels_file_of_the_same_name_is_not_run(folder):
    result_of_storing(7)
    (first,) = folder.iterdir()
    result_of_storing(8)
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert result_of_storing(8) == 8


@posix_only
def test_another_users_file_is_not_trusted(folder, monkeypatch):
    code_cache.save_code(b"kernel", b"code")
    assert code_cache.saved_code(b"kernel") == b"code"
    monkeypatch.setattr(os, "getuid", lambda mine=os.getuid(): mine + 1)  # noqa: B008
    assert code_cache.saved_code(b"kernel") is None


def test_it_compiles_where_nothing_can_be_written(folder):
    folder.parent.write_text("a file in the folder's place")
    assert result_of_storing(7) == 7


def test_a_loop_is_compiled_again_once_its_module_has_changed(folder, tmp_path):
    for number in (7, 8):
        Path("loop.py").write_text(
            "from propagate_kernels.cpu.loops import compiled_loops\n"
            f"@compiled_loops\ndef store(code, out):\n    out[0] = {number}\n"
        )
        runpy.run_path("loop.py")["store"](out := np.zeros(1, int))
        assert out[0] == number
