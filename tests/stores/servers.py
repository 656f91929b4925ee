"""Object stores on loopback: moto always, and SeaweedFS and Azurite from `make test-stores`."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import uuid
from pathlib import Path

import fsspec

from tests.storage.servers import KEY, SECRET, S3Server
from tests.support import wait_for

PROGRAMS = os.environ.get("PROPAGATE_TEST_STORES")
"""The folder in which the two real servers are installed."""


class Store:
    """A new bucket, with a client that shares no code with the product."""

    def __init__(self, protocol, environment, **options):
        self.environment, self._bucket = environment, f"b{uuid.uuid4().hex}"
        self.address = f"{protocol}://{self._bucket}"
        self._files = fsspec.filesystem(protocol, skip_instance_cache=True, **options)
        self._files.mkdir(self._bucket)

    def put(self, objects):
        self._files.pipe({f"{self._bucket}/{name}": content for name, content in objects.items()})

    def get(self, folder):
        """All objects in a folder, by their names there."""
        self._files.invalidate_cache()
        root = f"{self._bucket}/{folder}/"
        found = [path for path in self._files.find(root) if path.startswith(root)]
        contents = self._files.cat(found) if found else {}
        return {path.removeprefix(root): content for path, content in contents.items()}


def _s3(url):
    environment = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }
    environment |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_NO_SIGN_REQUEST": "NO"}
    return Store("s3", environment, key=KEY, secret=SECRET, endpoint_url=url)


@contextlib.contextmanager
def moto(folder):
    with S3Server().running() as server:
        yield _s3(server.url)


@contextlib.contextmanager
def seaweedfs(folder):
    parts = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = _free_ports(len(parts))
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    words = [
        *("bin/weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=512", "-volume.max=20", "-volume.minFreeSpace=100MiB"),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
        *(f"-{part}={port}" for part, port in zip(parts, ports, strict=True)),
    ]
    with _running(words, folder, ports[0]):
        yield _s3(f"http://127.0.0.1:{ports[0]}")


@contextlib.contextmanager
def azurite(folder):
    (port,), key = _free_ports(1), base64.b64encode(SECRET.encode()).decode()
    words = [
        *("node_modules/.bin/azurite-blob", "--blobHost=127.0.0.1", f"--blobPort={port}"),
        *("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"),
    ]
    login = (
        f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key};"
        f"BlobEndpoint=http://127.0.0.1:{port}/tests;"
    )
    with _running(words, folder, port, AZURITE_ACCOUNTS=f"tests:{key}"):
        yield Store("az", {"AZURE_STORAGE_CONNECTION_STRING": login}, connection_string=login)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in bound]


@contextlib.contextmanager
def _running(words, folder, port, **environment):
    program = Path(PROGRAMS, words[0])
    environment["PATH"] = f"{PROGRAMS}/bin{os.pathsep}{os.environ['PATH']}"
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(
            [program, *words[1:]], cwd=folder, stdout=log, stderr=log, env=os.environ | environment
        )

    def is_listening():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_listening)
        yield
    finally:
        server.kill()
        server.wait()
