"""Credentials go only to hosts that the user has named, and into no text."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import propagate
from propagate import PropagateError
from propagate.storage.settings import current_settings, settings_toward, trusting
from propagate_pipelines import run_batch
from tests.storage.servers import WebServer
from tests.storage.test_inputs import noise, vrt
from tests.support import command, finish, start, write

LOGINS = {
    "GDAL_HTTP_BEARER": "SECRET",
    "GDAL_HTTP_COOKIE": "id=SECRET",
    "GDAL_HTTP_HEADERS": "X-Key: SECRET",
    "GDAL_HTTP_HEADER_FILE": "headers",
    "GDAL_HTTP_USERPWD": "a:b",
}


def got_a_login(server):
    seen = str([request.headers for request in server.requests])
    return "SECRET" in seen or "Basic YTpi" in seen


@pytest.mark.parametrize("is_behind_a_vrt", [False, True])
@pytest.mark.parametrize("setting", LOGINS)
def test_verify_sends_a_login_only_to_a_trusted_host(web, monkeypatch, setting, is_behind_a_vrt):
    write("a.tif", noise())
    vrt("a.vrt", [f"{web.url}/a.tif"], 520, 300)
    command(f"calc a a={'a.vrt' if is_behind_a_vrt else f'{web.url}/a.tif'} -o t.tif")
    Path("headers").write_text("X-Key: SECRET\n")
    monkeypatch.setenv(setting, LOGINS[setting])
    assert "passed" in command("verify t.tif --trust example.org --trust 127.0.0.1:1")
    assert not got_a_login(web)

    web.fault = lambda request: None if got_a_login(web) else 401
    advice = command("verify t.tif", 1).rpartition("add ")[2].strip(".\n")
    assert advice == f"--trust {web.url.removeprefix('http://')}"
    assert "passed" in command(f"verify t.tif {advice}")
    web.requests.clear()
    assert propagate.verify("t.tif", trust="127.0.0.1").passed


def test_the_outputs_own_host_gets_the_login_and_another_port_does_not(web):
    write("a.tif", noise())
    with WebServer().running() as other:
        command(f"calc a+b a={web.url}/a.tif b={other.url}/a.tif -o t.tif")
        web.fault = lambda request: None if "X-Key" in request.headers else 401
        options = {"headers": {"X-Key": "SECRET"}}
        assert propagate.verify(f"{web.url}/t.tif", storage_options=options).passed
        assert not got_a_login(other)


@pytest.mark.parametrize("name", ["/vsizip//vsicurl/{}/a.zip/a.tif", "zip+{}/a.zip!a.tif", "a.vrt"])
def test_gdals_own_client_gets_no_login_either(web, name):
    """In a process of its own, since rasterio holds the GIL over some of GDAL's requests."""
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(write("a.tif", noise()))
    vrt("a.vrt", [f"/vsizip//vsicurl/{web.url}/a.zip/a.tif"], 520, 300)
    finish(start(f"calc a a={name.format(web.url)} -o t.tif"))
    logins = {key: text for key, text in LOGINS.items() if "FILE" not in key}
    finish(start("verify t.tif", env=logins))
    assert not got_a_login(web)
    finish(start("verify t.tif --trust 127.0.0.1", env=logins))
    assert got_a_login(web)


def test_a_trusted_hosts_vrt_passes_no_login_on_to_another(web):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(write("a.tif", noise()))
    with WebServer().running() as other:
        vrt("a.vrt", [f"/vsizip//vsicurl/{other.url}/a.zip/a.tif"], 520, 300)
        finish(start(f"calc a a={web.url}/a.vrt -o t.tif"))
        logins = {key: text for key, text in LOGINS.items() if "FILE" not in key}
        finish(start(f"verify t.tif --trust {web.url}", env=logins))
        assert got_a_login(web)
        assert not got_a_login(other)


@pytest.mark.parametrize(
    "name",
    [
        "http://mine.test/a.tif",
        "https://mine.test.other.test/a.tif",
        "https://mine.test@other.test/a.tif",
        "https://other.test\\@mine.test/a.tif",
        "/vsicurl?x=https://mine.test/&url=https%3A%2F%2Fother.test",
        "/vsizip//vsicurl/https://other.test/vsicurl/https://mine.test/a.zip/a.tif",
    ],
)
def test_a_name_that_only_resembles_a_trusted_one_gets_no_login(monkeypatch, name):
    monkeypatch.setenv("GDAL_HTTP_BEARER", "SECRET")
    with trusting([], "https://mine.test/t.tif"):
        own = settings_toward("https://MINE.test:443/a.tif", current_settings())
        assert own.text("GDAL_HTTP_BEARER") == "SECRET"
        assert not settings_toward(name, current_settings()).text("GDAL_HTTP_BEARER")


def test_a_protocol_that_always_logs_in_needs_trust():
    with pytest.raises(PropagateError, match=r'`trust="other\.test"`'), trusting([], "t.tif"):
        settings_toward("sftp://other.test/a.tif", current_settings())


@pytest.mark.parametrize("setting", LOGINS)
def test_a_login_follows_a_redirect_only_within_its_server(web, monkeypatch, setting):
    write("a.tif", noise())
    Path("headers").write_text("X-Key: SECRET\n")
    monkeypatch.setenv(setting, LOGINS[setting])
    with WebServer().running() as other:

        def redirect(request):
            folder, _, name = request.path.rpartition("/")
            places = {"/latest": "/moved", "/moved": other.url}
            return (302, {"Location": f"{places[folder]}/{name}"}) if folder else None

        web.fault = redirect
        np.testing.assert_array_equal(propagate.open(f"{web.url}/latest/a.tif"), noise())
        assert all("SECRET" in str(one) or "YTpi" in str(one) for one in web.requests)
        assert not got_a_login(other)


@pytest.mark.parametrize(
    ("template", "cell", "name"),
    [
        ("{url}/a.tif?{{secret}}", "sig=SECRET", "one"),
        ("{url}/a.tif?a=1&sig={{secret}}", "SECRET", "one"),
        ("{url}/{{secret}}", "a.tif?sig=SECRET", "one"),
        ("http://me:{{secret}}@{host}/a.tif", "SECRET", "one"),
        ("{{secret}}", "{url}/a.tif?sig=SECRET", "one, {url}/a.tif"),
    ],
)
def test_a_cell_that_signs_an_address_is_no_part_of_a_scenes_name(web, template, cell, name):
    write("a.tif", noise())
    places = {"url": web.url, "host": web.url.removeprefix("http://")}
    Path("s.csv").write_text(f"id,secret\none,{cell.format(**places)}\n")
    job = 'model="calc"\nformula="a"\nscenes="s.csv"\noutput="{id}.tif"\n[inputs]\n'
    Path("job.toml").write_text(f'{job}a="{template.format(**places)}"')
    done = run_batch("job.toml", report="r.json")
    assert done.passed
    assert json.loads(Path("r.json").read_text())["scenes"][0]["scene"] == name.format(**places)
    assert "SECRET" not in f"{done!r} {done.to_json()}"


@pytest.mark.parametrize(
    "line",
    [
        "{0}",
        "info a.tif {0}",
        "verify t.tif -j {0}",
        "calc a {0} -o t.tif",
        "transmittance --kappa 1 --path a.tif {0} -o t.tif",
        "transmittance --quantity {0} -o t.tif",
    ],
)
def test_a_usage_error_shows_no_signature(line):
    said = command(line.format("https://me:SECRET@host.test/a.tif?sig=SECRET"), 2)
    assert "https://host.test/a.tif" in said
    assert "SECRET" not in said
