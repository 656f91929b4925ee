"""A web server and an S3 server on loopback, which fail as they are told to."""

import contextlib
import logging
import random
import re
import socket
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

KEY, SECRET = "DUMMYKEY", "dummy-SECRET-key"


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict


class _Server:
    """`fault` gets each request, and may give a status, "stall", "drop", "cut" or "lost answer"."""

    def __init__(self):
        self.requests, self.fault = [], lambda request: None
        self.has_stalled, self._is_over = threading.Event(), threading.Event()

    def verdict_on(self, request):
        self.requests.append(request)
        verdict = self.fault(request)
        if verdict == "stall":
            self.has_stalled.set()
            self._is_over.wait(120)
        return verdict

    def fail_at_random(self, kinds, share=0.1, seed=0):
        """Returns the list of the faults that it has dealt."""
        dice, dealt = random.Random(seed), []

        def fault(request):
            if dice.random() < share:
                dealt.append(dice.choice(kinds))
                return dealt[-1]
            return None

        self.fault = fault
        return dealt

    @contextlib.contextmanager
    def _serving(self, server):
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield self
        finally:
            self._is_over.set()
            server.shutdown()
            server.server_close()


class WebServer(_Server):
    """Serves the working folder. `fault` may also give a status together with headers."""

    has_etags = has_ranges = True
    encoding = None

    def running(self, tls=None):
        owner, folder = self, Path.cwd()

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self):
                path, _, query = self.path.partition("?")
                verdict = owner.verdict_on(Request(self.command, path, query, dict(self.headers)))
                file = folder / unquote(path).lstrip("/")
                if verdict in ("drop", "stall"):
                    self.close_connection = True
                elif isinstance(verdict, tuple):
                    self.send_response(verdict[0])
                    for name, value in {**verdict[1], "Content-Length": "0"}.items():
                        self.send_header(name, value)
                    self.end_headers()
                elif isinstance(verdict, int) or not file.is_file():
                    self.send_error(verdict if isinstance(verdict, int) else 404)
                else:
                    self.send(file, is_cut=verdict == "cut")

            do_HEAD = do_GET

            def send(self, file, is_cut):
                whole = part = file.read_bytes()
                asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
                if asked and owner.has_ranges:
                    first, part = int(asked[1]), whole[int(asked[1]) : int(asked[2]) + 1]
                    span = f"{first}-{first + len(part) - 1}" if part else "*"
                    self.send_response(206 if part else 416)
                    self.send_header("Content-Range", f"bytes {span}/{len(whole)}")
                else:
                    self.send_response(200)
                if owner.encoding:
                    self.send_header("Content-Encoding", owner.encoding)
                if owner.has_etags:
                    self.send_header("ETag", f'"{file.stat().st_mtime_ns}"')
                self.send_header("Content-Length", str(len(part)))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(part[: len(part) // 2] if is_cut else part)
                self.close_connection = is_cut

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *args):
                """A client that hangs up is no fault."""

        server = Server(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        return self._serving(server)


class S3Server(_Server):
    """moto, with a bucket of its own."""

    def running(self):
        import boto3
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._moto, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.options = {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": f"http://127.0.0.1:{server.server_port}",
        }
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.options["endpoint_url"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )
        return self._serving(server)

    def _answer(self, environ, start_response):
        headers = {key[5:]: value for key, value in environ.items() if key.startswith("HTTP_")}
        verdict = self.verdict_on(
            Request(
                environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"], headers
            )
        )
        if verdict in (None, "lost answer"):
            with self._one_at_a_time:  # S3 tests a condition and writes in one step; moto does not
                body = list(self._moto(environ, (lambda *_: None) if verdict else start_response))
            if verdict is None:
                return body
        if isinstance(verdict, int):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{verdict} Planted", [("Content-Type", "application/xml")])
            code = {403: "AccessDenied", 503: "ServiceUnavailable"}.get(verdict, "Planted")
            text = f"<Error><Code>{code}</Code><Message>of {KEY}</Message></Error>"
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [text.encode()]
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionError

    def new_bucket(self, name=None):
        self.fault, self.bucket = lambda request: None, name or f"b{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=self.bucket)
        self.address = f"s3://{self.bucket}"
        self.has_stalled.clear()
        self.requests.clear()

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def put(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def upload(self, *patterns):
        """The files of the working folder that match, under their own names."""
        for path in (one for pattern in patterns for one in Path().glob(pattern)):
            for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
                self.put(file.as_posix(), file.read_bytes())

    def download(self, start):
        """Into the folder `got`. Returns the path there."""
        for key in self.stored():
            if key.startswith(start):
                Path("got", key).parent.mkdir(parents=True, exist_ok=True)
                Path("got", key).write_bytes(self.get(key))
        return f"got/{start}"

    def stored(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return sorted(one["Key"] for page in pages for one in page.get("Contents", ()))

    def uploads_under_way(self):
        return self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])
