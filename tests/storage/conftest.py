import tempfile

import pytest

from tests.storage.servers import S3Server, WebServer


@pytest.fixture(autouse=True)
def _short_pauses_and_own_temporary_folder(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.002")
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("temporary")))
    monkeypatch.setattr(tempfile, "tempdir", None)


@pytest.fixture
def web():
    with WebServer().running() as server:
        yield server


@pytest.fixture(scope="session")
def _moto():
    with S3Server().running() as server:
        yield server


@pytest.fixture
def bare_s3(_moto, monkeypatch):
    """A new bucket. Nothing tells the product how to reach it, but for where the server is."""
    _moto.new_bucket()
    monkeypatch.delenv("AWS_NO_SIGN_REQUEST")
    monkeypatch.setenv("AWS_ENDPOINT_URL", _moto.url)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE", "AWS_S3_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "absent")
    return _moto


@pytest.fixture
def s3(bare_s3, monkeypatch):
    for name, value in bare_s3.environment.items():
        monkeypatch.setenv(name, value)
    return bare_s3


@pytest.fixture(params=["web", "s3"])
def remote(request):
    """Either server. `publish()` puts the working folder on it, and gives its address."""
    server = request.getfixturevalue(request.param)

    def publish(*patterns):
        if request.param == "web":
            return server.url
        server.upload(*patterns or ["*"])
        return server.address

    server.publish = publish
    return server
