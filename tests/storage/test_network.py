"""A server that fails, lies or stalls never leads to a wrong number or to a run that hangs."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import propagate
from propagate import PropagateError
from propagate.storage import service
from propagate.storage.snapshot import Snapshot, open_binary
from tests.storage.servers import KEY, SECRET
from tests.storage.test_inputs import (
    TILED,
    cube,
    nested_vrt,
    netcdf,
    noise,
    vrt,
    with_mask,
    with_scale,
    with_world_file,
    zarr,
)
from tests.support import (
    assert_same_bits,
    command,
    finish,
    listing,
    packed_scene,
    posix_only,
    read,
    start,
    wait_for,
    write,
)

SIDECARS = [
    (with_scale, "a.tif.aux.xml"),
    (with_mask, "a.tif.msk"),
    (with_world_file, "a.tfw"),
    (nested_vrt, "a.tif.aux.xml"),
    (zarr(2), "h/.zattrs"),
    (zarr(2), "h/1.1.0.0"),
]


@pytest.mark.parametrize(("make", "part"), SIDECARS)
def test_a_part_that_keeps_failing_is_an_error_with_its_status(remote, make, part):
    name = make()
    line = f"calc a a={remote.publish()}/{name} -o t.nc"
    for status in (503, 401):
        remote.fault = lambda request, status=status: (
            (request.path.endswith(part) and status) or None
        )
        message = command(line, 1)
        assert f"{part}: HTTP {status}" in message
        assert ("after 8 tries" in message) == (status == 503)
        assert KEY not in message
    assert "t.nc" not in listing()


@pytest.mark.parametrize(("make", "part"), SIDECARS)
def test_a_part_that_is_found_and_then_cannot_be_read_is_an_error(web, make, part):
    """GDAL itself goes on without it."""
    name = make()

    def fault(request):
        is_a_read = request.headers.get("Range") != "bytes=0-0"
        return 403 if request.path.endswith(part) and is_a_read and ".zattrs" not in part else None

    web.fault = fault if ".zattrs" not in part else lambda r: "drop" if part in r.path else None
    assert f"{part}: " in command(f"calc a a={web.url}/{name} -o t.nc", 1)


def test_forbidden_sidecars_count_as_absent_where_all_absent_names_are_forbidden(web):
    with_scale()
    web.fault = lambda request: None if os.path.exists(request.path[1:]) else 403
    assert '"forbidden" taken as absent' in command(f"calc a a={web.url}/a.tif -o t.tif")
    np.testing.assert_allclose(read("t.tif"), noise() / 100, 1e-6)
    assert "b.tif: HTTP 403 Forbidden" in command(f"calc a a={web.url}/b.tif -o u.tif", 1)


def test_what_is_absent_is_not_asked_for_again(remote):
    address = f"{remote.publish()}/absent.tif"
    remote.requests.clear()
    assert "absent.tif: HTTP 404 Not Found" in command(f"calc a a={address} -o t.tif", 1)
    assert len(remote.requests) == 1


def test_the_pauses_grow_and_heed_the_server(web, monkeypatch):
    monkeypatch.delenv("GDAL_HTTP_RETRY_DELAY")
    monkeypatch.setenv("GDAL_HTTP_MAX_RETRY", "4")
    pauses = []
    monkeypatch.setattr(service, "pause", pauses.append)
    web.fault = lambda request: 502
    with pytest.raises(PropagateError, match="HTTP 502 Bad Gateway, after 5 tries"):
        propagate.open(f"{web.url}/a.tif")
    assert [0.05 * 2**k <= pause <= 0.1 * 2**k for k, pause in enumerate(pauses)] == [True] * 4

    def slow_down():
        raise service.Failure.of_status(429, wait=9)

    with pytest.raises(PropagateError, match="HTTP 429"):
        service.with_retries(slow_down, "read", "a", Snapshot().settings)
    assert pauses[4:] == [9] * 4


def test_a_server_that_never_answers_is_given_up(web, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_LOW_SPEED_TIME", "0.2")
    monkeypatch.setenv("GDAL_HTTP_CONNECTTIMEOUT", "0.15")
    web.fault = lambda request: "stall"
    assert "after 3 tries" in command(f"info {web.url}/a.tif?sig=SECRET", 1)


def test_a_connection_that_is_refused_does_not_show_the_query(closed_port):
    message = command(f"info http://me:SECRET@{closed_port}/a.tif?sig=SECRET -v", 1)
    assert "Connection refused" in message
    assert "SECRET" not in message


@pytest.mark.parametrize("compress", ["deflate", "zstd"])
@pytest.mark.parametrize("output", ["t.tif", "t.zarr"])
def test_one_request_in_ten_fails_and_the_bits_are_those_from_local_files(
    web, s3, compress, output
):
    packed_scene((1100, 1300), compress=compress, **TILED)
    s3.upload("kappa.tif")
    command(f"transmittance --kappa kappa.tif --path path.tif -o {output}")
    dealt = [
        web.fail_at_random([500, 503, "drop", "cut"], seed=1),
        s3.fail_at_random([500, 503, "drop", "lost answer"], seed=1),
    ]
    inputs = f"--kappa {s3.address}/kappa.tif --path {web.url}/path.tif"
    command(f"transmittance {inputs} --chunks 512 -o {s3.address}/{output}")
    assert "passed" in command(f"verify {s3.address}/{output}")
    assert all(dealt)
    s3.fault = lambda request: None
    assert_same_bits(propagate.open(s3.download(output)), propagate.open(output))


def test_a_file_is_read_in_any_steps_as_on_a_disk(web):
    content, dice = os.urandom(700_000), np.random.default_rng(0)
    Path("a").write_bytes(content)
    remote = Snapshot().require(f"{web.url}/a")
    spans = [(int(a), int(a + 2 ** dice.uniform(0, 19))) for a in dice.integers(0, 720_000, 80)]
    assert remote.read_all(spans) == [content[a:b] for a, b in spans]
    with open_binary(remote) as file:
        for first, stop in spans:
            file.seek(first)
            assert file.read(stop - first) == content[first:stop]
    web.requests.clear()
    with open_binary(Snapshot().require(f"{web.url}/a")) as file:
        assert b"".join(iter(lambda: file.read(1000), b"")) == content
    assert len(web.requests) <= 5


def test_the_tiles_of_a_chunk_come_in_few_requests(web):
    for compress in ("deflate", "lzw"):
        write("a.tif", noise((1024, 1024)), compress=compress, **TILED)
        opened = propagate.open(f"{web.url}/a.tif")
        web.requests.clear()
        np.testing.assert_array_equal(opened, noise((1024, 1024)))
        assert len(web.requests) <= 3


def test_many_threads_on_a_remote_mosaic_of_more_sources_than_gdal_keeps_open(web):
    """GDAL opens and closes those under a lock of its own, and calls Python meanwhile."""
    names = [write(f"{k}.tif", noise((600, 16), seed=k), compress="lzw") for k in range(110)]
    vrt("a.vrt", names, 16, 600)
    job = 'model="calc"\nformula="a*{n}"\noutput="out/{n}.tif"\nscenes="n.csv"\n'
    Path("job.toml").write_text(f'{job}[inputs]\na="{web.url}/a.vrt"')
    Path("n.csv").write_text("n\n1\n2\n3\n")
    finish(start("batch job.toml -j 3"))
    expected = np.hstack([noise((600, 16), seed=k) for k in range(110)])
    np.testing.assert_array_equal(read("out/3.tif"), 3 * expected)


def tiff(compress):
    return lambda: write("a.tif", noise((1024, 1024)), compress=compress, **TILED)


def is_far_in(request):
    return int(request.headers.get("Range", "-0").partition("-")[2]) > 100_000


@posix_only
@pytest.mark.parametrize(
    ("make", "stalls"),
    [
        (tiff("deflate"), is_far_in),
        (tiff("lzw"), is_far_in),
        (with_mask, lambda request: request.path.endswith(".msk")),
        (netcdf(), lambda request: request.headers.get("Range", "")[-4:] not in ("=0-0", "-511")),
        (zarr(2), lambda request: "/1.1." in request.path and "Range" not in request.headers),
    ],
)
def test_ctrl_c_ends_a_run_whose_server_has_stalled(web, make, stalls):
    name = make()
    before = listing()
    web.fault = lambda request: "stall" if stalls(request) else None
    process = start(f"calc a a={web.url}/{name} -o t.nc")
    assert web.has_stalled.wait(60)
    process.send_signal(signal.SIGINT)
    try:
        process.wait(20)  # a request would be waited for 60 s
    finally:
        process.kill()
    assert "Stopped" in finish(process, 130)
    assert listing() == before


@posix_only
@pytest.mark.parametrize("line", ["calc a a=a.tif -o {}/t.zarr", "batch job.toml"])
def test_ctrl_c_during_a_stalled_upload_leaves_nothing(s3, line):
    write("a.tif", noise((1500, 1500)))
    job = f'model="calc"\nformula="a"\noutput="{s3.address}/t.zarr"\n[inputs]\na="a.tif"'
    Path("job.toml").write_text(job)
    s3.fault = lambda r: "stall" if r.method == "PUT" and r.path.endswith("/.zarray") else None
    process = start(line.format(s3.address))
    assert s3.has_stalled.wait(60)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert s3.stored() == []
    assert not [path for path in Path(os.environ["TMPDIR"]).rglob("*") if path.is_file()]


def test_one_failed_chunk_does_not_wait_for_another_that_has_stalled(web):
    write("a.tif", noise((1024, 512)), compress="deflate", **TILED)
    result, verdicts = propagate.calc("a", a=f"{web.url}/a.tif"), ["stall"]
    web.fault = lambda request: verdicts.pop() if verdicts else 400
    with pytest.raises(PropagateError, match="HTTP 400"):
        propagate.save(result, "t.tif", chunks=512, num_threads=2)
    assert not [one for one in threading.enumerate() if one.name.startswith("propagate")]
    assert len(web.requests) < 20


def test_keys_reach_no_tag_report_or_message(bare_s3, capsys):
    cube().to_netcdf("a.nc")
    bare_s3.upload("a.nc")
    options, base = bare_s3.options, bare_s3.address
    opened = propagate.open(f"{base}/a.nc", storage_options=options)
    result = propagate.transmittance("0.1 1/m", opened)
    report = propagate.save(
        result, f"{base}/t.nc", report=f"{base}/r.json", storage_options=options
    )
    assert propagate.verify(f"{base}/t.nc", storage_options=options).passed
    bare_s3.fault = lambda request: 403
    with pytest.raises(PropagateError, match="HTTP 403") as refusal:
        propagate.open(f"{base}/a.nc", storage_options=options)
    bare_s3.fault = lambda request: None
    said = f"{report!r} {opened!r} {refusal.getrepr()} {capsys.readouterr()}"
    stored = said.encode() + bare_s3.get("t.nc") + bare_s3.get("r.json")
    assert SECRET.encode() not in stored
    assert KEY.encode() not in stored


@pytest.mark.parametrize(("make", "part"), SIDECARS)
def test_a_part_that_alone_is_forbidden_is_an_error(remote, make, part):
    name = make()
    line = f"calc a a={remote.publish()}/{name} -o t.nc"
    remote.fault = lambda request: 403 if request.path.endswith(f"/{part}") else None
    assert f"{part}: HTTP 403" in command(line, 1)


def test_forbidden_chunks_are_counted_and_unauthorized_ones_are_an_error(web):
    zarr(2)()
    web.fault = lambda request: None if os.path.exists(request.path[1:]) else 403
    assert 'has 4 chunks that are "forbidden"' in command(f"calc a a={web.url}/a.zarr -o t.nc")
    web.fault = lambda request: (
        401 if request.path[-1].isdigit() and "/h/" in request.path else None
    )
    assert "HTTP 401" in command(f"calc a a={web.url}/a.zarr?sig=old -o u.nc", 1)


def test_a_source_of_a_vrt_that_is_absent_has_its_status(web):
    vrt("a.vrt", [write("a.tif", noise()), "b.tif"], 520, 300)
    assert "b.tif: HTTP 404" in command(f"calc a a={web.url}/a.vrt -o t.tif", 1)


@pytest.mark.parametrize(
    "setting", ["GDAL_DISABLE_READDIR_ON_OPEN=EMPTY_DIR", "CPL_VSIL_CURL_ALLOWED_EXTENSIONS=.TIF"]
)
def test_gdals_settings_stop_the_search_for_sidecars(web, monkeypatch, setting):
    write("a.tif", noise(), compress="lzw")
    web.fault = lambda request: None if request.path == "/a.tif" else 400
    monkeypatch.setenv(*setting.split("="))
    assert "no sidecar looked for" in command(f"calc a a={web.url}/a.tif -o t.tif")


@pytest.mark.parametrize("name", ["a b.tif", "it's.tif"])
def test_a_signature_after_a_space_or_a_quote_goes_nowhere(web, name):
    write(name, noise())
    line = f'calc a "a={web.url}/{name}?sig=SECRET&x=1{{}}" -v -o t.tif --report r.json --overwrite'
    said = command(line.format("")) + command(line.format(",band=x"), 1)
    web.fault = lambda request: 500
    said += command(line.format(""), 1) + Path("r.json").read_text()
    assert b"SECRET" not in said.encode() + Path("t.tif").read_bytes()


@posix_only
@pytest.mark.parametrize("callback", ["_stat", "_open", "_seek", "_read"])
def test_ctrl_c_just_as_gdal_calls_python_is_not_lost(web, callback):
    write("a.tif", noise(), compress="lzw")
    Path("a.tif.aux.xml").write_text("<PAMDataset/>")
    pending = [1]

    def on_call(frame, event, argument):
        is_it = frame.f_code.co_qualname == f"_Plugin.{callback}"
        if event == "call" and is_it and pending and pending.pop():
            signal.raise_signal(signal.SIGINT)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(on_call)
    try:
        with pytest.raises(KeyboardInterrupt):
            propagate.open(f"{web.url}/a.tif")
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, inherited)


@posix_only
def test_a_python_program_ends_on_ctrl_c_though_dasks_threads_wait(web):
    tiff("deflate")()
    web.fault = lambda request: "stall" if is_far_in(request) else None
    # Dask's own wait misses a signal that lands on another thread, so Ctrl-C is pressed until it is
    # seen. Later ones are ignored, or they would cut short the very wait that is looked for.
    Path("program.py").write_text(
        "import signal, propagate\n"
        "def once(*args):\n"
        "    signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "    raise KeyboardInterrupt\n"
        "signal.signal(signal.SIGINT, once)\n"
        f"propagate.open('{web.url}/a.tif', chunks=512).compute()"
    )
    process = start("", "program")

    def has_ended_on_ctrl_c():
        process.send_signal(signal.SIGINT)
        return process.poll() is not None

    try:
        assert web.has_stalled.wait(60)
        wait_for(has_ended_on_ctrl_c, 20)
    finally:
        process.kill()
    assert "KeyboardInterrupt" in process.communicate()[0]


@posix_only
def test_a_signal_that_lands_on_another_thread_stops_the_run_too(web):
    tiff("deflate")()
    result = propagate.calc("a", a=f"{web.url}/a.tif")

    def signal_then_stall(request):
        if not web.has_stalled.is_set():
            time.sleep(0.3)  # until the main thread sleeps
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        return "stall"

    web.requests.clear()
    web.fault, inherited = (
        signal_then_stall,
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            propagate.save(result, "t.tif", num_threads=1)
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert len(web.requests) == 1  # it did not wait for that one to time out, and try again
