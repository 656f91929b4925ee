"""Stores and servers that do what their documentation allows, and not what is most usual."""

import datetime
import gzip
import ipaddress
import json
import os
import ssl
import sys
import time
from email.utils import formatdate
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import propagate
from propagate.storage import service
from tests.storage.servers import KEY, SECRET, WebServer
from tests.storage.test_inputs import TILED, cube, noise
from tests.storage.test_outputs import in_parts, is_commit  # noqa: F401
from tests.support import assert_same_bits, command, read, write


def has_no_conditional_writes(request):
    return 501 if "IF_NONE_MATCH" in request.headers else None


def has_object_lock(request):
    is_upload = request.method == "PUT" and "X_AMZ_COPY_SOURCE" not in request.headers
    return 400 if is_upload and "CONTENT_MD5" not in request.headers else None


def lists_only_folders(request):
    prefix = dict(one.partition("=")[::2] for one in request.query.split("&")).get("prefix")
    return 400 if prefix and not prefix.endswith(("/", "%2F")) else None


@pytest.mark.parametrize("name", ["t.tif", "t.zarr"])
@pytest.mark.parametrize("fault", [has_no_conditional_writes, has_object_lock, lists_only_folders])
def test_each_kind_of_bucket_takes_outputs(s3, in_parts, fault, name, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GDAL_HTTP_USERAGENT", s3.bucket)  # new settings, and so a new client
    s3.upload("a.tif")
    s3.fault = fault
    line = f"calc a a={s3.address}/a*.tif -o {s3.address}/{name}"
    command(line)
    assert "exists" in command(line, 1)
    command(f"{line} --overwrite")
    assert_same_bits(propagate.open(f"{s3.address}/{name}"), in_parts)


def test_a_conflict_as_an_upload_is_completed_begins_it_again(s3, in_parts):  # noqa: F811
    ended = []

    def conflict(request):
        if is_commit(request) and not ended:
            ended.append(request.query)
            return 409
        return 404 if request.query in ended else None

    s3.fault = conflict
    command(f"calc a a=a.tif -o {s3.address}/t.tif")
    assert ended
    assert_same_bits(read(s3.download("t.tif")), in_parts.astype(float))


def test_a_role_writes_a_store_while_inputs_are_public(bare_s3, monkeypatch):
    keys = json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET})
    Path("keys.py").write_text(f"print({keys!r})")
    Path("config").write_text(f"[default]\ncredential_process = {sys.executable} keys.py\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.path.abspath("config"))
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    bare_s3.fault = lambda request: None if "AUTHORIZATION" in request.headers else 403
    command(f"calc a a={write('a.tif', noise())} -o {bare_s3.address}/t.zarr")
    assert "passed" in command(f"verify {bare_s3.address}/t.zarr")


def test_a_public_bucket_that_may_not_be_listed_needs_no_login(bare_s3, monkeypatch):
    content = Path(write("a.tif", noise())).read_bytes()
    bare_s3.client.put_object(Bucket=bare_s3.bucket, Key="a.tif", Body=content, ACL="public-read")
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    bare_s3.fault = lambda request: None if request.path.endswith("/a.tif") else 403
    np.testing.assert_array_equal(propagate.open(f"{bare_s3.address}/a.tif"), noise())


def stand_in(monkeypatch, scheme):
    """A file system in memory, which refuses what it lacks as gcsfs does."""

    class StandIn(MemoryFileSystem):
        protocol, logins = scheme, []

        def __init__(self, **options):
            super().__init__()
            self.logins.append(options)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix(f"{scheme}://"))

        def info(self, path, **options):
            if self._strip_protocol(path) not in self.store:
                raise OSError(f"Forbidden: {path}\nno right to list")
            return super().info(path, **options)

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, scheme, StandIn)
    fsspec.filesystem(scheme).put_file(write("a.tif", noise()), f"{scheme}://c/a.tif")
    return StandIn


def test_a_google_bucket_that_may_not_be_listed_is_read(monkeypatch):
    stand_in(monkeypatch, "gs")
    np.testing.assert_array_equal(propagate.open("gs://c/a.tif"), noise())


@pytest.mark.parametrize("names", [("ACCOUNT_NAME", "ACCOUNT_KEY"), ("ACCOUNT", "ACCESS_KEY")])
def test_the_logins_of_adlfs_and_of_gdal_both_go_to_adlfs(monkeypatch, names):
    azure = stand_in(monkeypatch, "az")
    for name, value in zip(names, ("me", "key"), strict=True):
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    np.testing.assert_array_equal(propagate.open("az://c/a.tif"), noise())
    assert azure.logins[-1] == {"account_name": "me", "account_key": "key"}


def self_signed():
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=tests")
    span = datetime.datetime(2020, 1, 1), datetime.datetime(2200, 1, 1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *span)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    certificate = draft.add_extension(host, False).sign(key, hashes.SHA256())
    Path("ca.pem").write_bytes(certificate.public_bytes(pem))
    Path("key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ca.pem", "key.pem")
    return context


BUNDLES = ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "GDAL_CURL_CA_BUNDLE"]


@pytest.mark.parametrize("variable", BUNDLES)
def test_each_usual_variable_for_certificates_counts(monkeypatch, variable):
    write("a.tif", noise())
    for other in BUNDLES[:-1]:
        monkeypatch.delenv(other, raising=False)
    with WebServer().running(self_signed()) as server:
        address = f"{server.url.replace('http', 'https')}/a.tif"
        assert "certificate" in command(f"info {address}", 1)
        monkeypatch.setenv(variable, os.path.abspath("ca.pem"))
        np.testing.assert_array_equal(propagate.open(address), noise())


def test_a_server_without_ranges_is_asked_for_a_file_a_few_times_only(web):
    values = noise((4200, 4200))  # 35 MB
    write("a.tif", values, **TILED)
    web.has_ranges = False
    np.testing.assert_array_equal(propagate.open(f"{web.url}/a.tif", chunks=512), values)
    assert len([one for one in web.requests if one.path == "/a.tif"]) <= 3


@pytest.mark.parametrize("name", ["a.tif", "a.nc", "a.zarr"])
def test_objects_that_are_stored_gzipped_are_read(web, name):
    write("a.tif", noise(), **TILED)
    cube().to_netcdf("a.nc")
    cube().to_zarr("a.zarr", zarr_format=2)
    expected = propagate.open(name).load()
    for path in filter(Path.is_file, Path().rglob("*")):
        path.write_bytes(gzip.compress(path.read_bytes()))
    web.encoding = "gzip"
    assert_same_bits(propagate.open(f"{web.url}/{name}"), expected)


@pytest.mark.parametrize(
    "as_text", [lambda: "20", lambda: formatdate(time.time() + 20, usegmt=True)]
)
def test_retry_after_is_seconds_or_a_date(web, monkeypatch, as_text):
    write("a.tif", noise())
    pauses = []
    monkeypatch.setattr(service, "pause", pauses.append)
    web.fault = lambda request: None if pauses else (429, {"Retry-After": as_text()})
    propagate.open(f"{web.url}/a.tif")
    assert 10 < pauses[0] <= 20
