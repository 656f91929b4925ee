"""Read http:// and https:// addresses, with the logins and headers that GDAL would use.

fsspec's own client is no use here: it reports a 503 as a file that does not exist.
"""

from __future__ import annotations

import contextlib
import http.cookiejar
import os
import re
import ssl
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

import rasterio.env
import requests
import requests.adapters
import urllib3

from propagate.errors import PropagateError
from propagate.paths import display_name
from propagate.redaction import redact
from propagate.storage.copies import append_to_copy
from propagate.storage.service import (
    PAST_THE_END,
    Changed,
    Failure,
    ObjectState,
    Span,
    range_header,
    require_length,
    with_retries,
)
from propagate.storage.settings import Settings
from propagate.version import __version__

_WHOLE, _PART = 200, 206
_PIECE_BYTES = 2**16
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_CONNECTIONS = 64
_CERTIFICATE_VARIABLES = (
    *("GDAL_HTTP_CAPATH", "GDAL_CURL_CA_BUNDLE"),
    *("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"),
)


class WebService:
    """The `Service` for web servers, which can only be read."""

    def __init__(self, settings: Settings, options: dict[str, Any]) -> None:
        if others := sorted(options.keys() - {"headers"}):
            raise PropagateError(
                f"for a web address, `storage_options` takes only headers, not {others[0]}."
            )
        self._settings, self._session = settings, _session(settings, options.get("headers", {}))
        names = "GDAL_HTTP_CONNECTTIMEOUT", "GDAL_HTTP_LOW_SPEED_TIME"
        self._timeouts = tuple(settings.number(name) or None for name in names)

    def state(self, address: str) -> ObjectState:
        """Ask for one byte, since a signed address may not be good for HEAD."""

        def request() -> ObjectState:
            with self._get(address, (0, 1)) as response:
                if response.status_code == _PART:
                    response.content  # noqa: B018  (read to its end, the connection is used again)
                return _state_in(response)

        return with_retries(request, "read", address, self._settings)

    def read(self, address: str, span: Span | None, expected: ObjectState | None) -> bytes:
        def request() -> bytes:
            with self._get(address, span, expected) as response:
                if span is None:
                    return response.content
                if response.status_code == _WHOLE:
                    return require_length(_part_of_whole(response, span), span)
                if _range_in(response)[0] != span[0]:
                    raise Failure("the server sent another part than was asked for")
                return require_length(response.content, span)

        return with_retries(request, "read", address, self._settings)

    def download(self, address: str, expected: ObjectState, file: IO[bytes]) -> None:
        """Copy a whole object in one request, as it comes."""

        def request() -> None:
            file.seek(0)
            with self._get(address, None, expected) as response:
                for piece in response.iter_content(_PIECE_BYTES):
                    append_to_copy(file, piece)
            if file.tell() != expected.size:
                raise Failure(f"{file.tell():,} of {expected.size:,} bytes came", may_pass=True)

        with_retries(request, "read", address, self._settings)

    @contextlib.contextmanager
    def _get(
        self, address: str, span: Span | None, expected: ObjectState | None = None
    ) -> Iterator[requests.Response]:
        """The answer, with its body still to be read. It may be all of the object."""
        try:
            response = self._send(address, span)
            if response.status_code == _PART and _is_encoded(response):
                response.close()  # a part of a gzipped stream cannot be decoded
                response = self._send(address, None)
            with response:
                if response.status_code not in (_WHOLE, _PART, PAST_THE_END):
                    raise Failure.of_status(response.status_code, wait=_seconds_to_wait(response))
                if expected is not None and _state_in(response) != expected:
                    raise Changed.of(address)
                yield response
        except (OSError, ValueError) as error:  # requests' own are among these
            raise _as_failure(error) from None

    def _send(self, address: str, span: Span | None) -> requests.Response:
        return self._session.get(
            address,
            headers=range_header(span),
            stream=True,
            timeout=self._timeouts,  # type: ignore[arg-type]
            # As arguments, these two beat the environment's.
            proxies=dict(self._session.proxies),
            verify=_trusted_certificates(self._settings),
        )

    def listing(self, folder: str, start: str, deep: bool, most: int | None) -> None:
        """The protocol has no such request."""

    def write(
        self, address: str, source: str | bytes, overwrite: bool, before_commit: Callable[[], None]
    ) -> NoReturn:
        raise _read_only(address)

    def copy(self, source: str, target: str, size: int) -> NoReturn:
        raise _read_only(target)

    def delete(self, address: str) -> NoReturn:
        raise _read_only(address)


def _read_only(address: str) -> PropagateError:
    return PropagateError(f"{display_name(address)} is a web address, and can only be read.")


def _as_failure(error: Exception) -> Failure:
    cause = _root_cause(error)
    if isinstance(cause, TimeoutError):
        return Failure("the server did not answer in time", may_pass=True)
    errors = requests.exceptions
    if isinstance(error, ValueError):  # its text would quote the header or the address
        return Failure(f"the address or a header is not valid ({type(error).__name__})")
    may_pass = isinstance(error, errors.ConnectionError | errors.ChunkedEncodingError)
    reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    return Failure(
        redact(re.sub(r"\?\S+", "", reason)),
        may_pass=may_pass and not isinstance(cause, ssl.SSLCertVerificationError),
    )


def _root_cause(error: BaseException) -> BaseException:
    """The innermost error. Those that wrap it quote the request, with its query."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return error


def _range_in(response: requests.Response) -> tuple[int | None, int | None]:
    """The first byte that was sent and the size of the whole, as far as Content-Range says."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
    return (int(match[1]) if match[1] else None, int(match[2])) if match else (None, None)


def _is_encoded(response: requests.Response) -> bool:
    return response.headers.get("Content-Encoding", "identity") != "identity"


def _seconds_to_wait(response: requests.Response) -> float:
    try:
        return urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0


def _state_in(response: requests.Response) -> ObjectState:
    headers, is_whole = response.headers, response.status_code == _WHOLE
    if is_whole:
        is_stated = headers.get("Content-Length", "").isdigit() and not _is_encoded(response)
        size: int | None = int(headers["Content-Length"]) if is_stated else len(response.content)
    elif response.status_code == PAST_THE_END:
        size = _range_in(response)[1] or 0
    else:
        size = _range_in(response)[1]
    if size is None:
        raise Failure("the server does not say how large it is")
    tag = headers.get("ETag", "").removeprefix("W/").strip('"')
    version = tag or headers.get("Last-Modified", "")
    return ObjectState(size, version, is_sure=bool(tag), comes_in_parts=not is_whole)


def _part_of_whole(response: requests.Response, span: Span) -> bytes:
    """A span of an answer that ignores ranges. What follows it is not fetched."""
    kept, position = [], 0
    for piece in response.iter_content(_PIECE_BYTES):
        kept.append(piece[max(0, span[0] - position) : span[1] - position])
        if (position := position + len(piece)) >= span[1]:
            break
    return b"".join(kept)


class _Session(requests.Session):
    """Sends the user's own headers after a redirect within one server, and to no other."""

    def __init__(self, user_headers: dict[str, str]) -> None:
        super().__init__()
        self._header_names = list(user_headers)

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        earlier = response.request
        is_elsewhere = self.should_strip_auth(earlier.url, prepared_request.url)  # type: ignore[no-untyped-call]
        for name in self._header_names:
            if is_elsewhere:
                prepared_request.headers.pop(name, None)
            elif name in earlier.headers:
                prepared_request.headers.setdefault(name, earlier.headers[name])
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]


def _session(settings: Settings, headers: dict[str, str]) -> requests.Session:
    """A session with the headers, login, cookies, proxies and certificates set for GDAL.

    requests itself reads .netrc, and the usual variables for proxies.
    """
    text, user_headers = settings.text, {}
    if text("GDAL_HTTP_BEARER"):
        user_headers["Authorization"] = f"Bearer {text('GDAL_HTTP_BEARER')}"
    if text("GDAL_HTTP_COOKIE"):
        user_headers["Cookie"] = text("GDAL_HTTP_COOKIE")
    user_headers |= _headers_for_gdal(settings) | headers
    session = _Session(user_headers)
    for scheme in ("http", "https"):
        session.mount(f"{scheme}://", requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
    session.headers["Accept-Encoding"] = "identity"
    session.headers["User-Agent"] = text("GDAL_HTTP_USERAGENT") or f"propagate/{__version__}"
    session.headers.update(user_headers)
    if text("GDAL_HTTP_USERPWD"):
        user, _, password = text("GDAL_HTTP_USERPWD").partition(":")
        session.auth = user, password
    elif "Authorization" in session.headers:
        session.auth = lambda request: request  # or else .netrc would replace it
    for cookie in _stored_cookies(settings):
        session.cookies.set_cookie(cookie)
    session.proxies.update(_proxies(settings))
    if certificate := text("GDAL_HTTP_SSLCERT"):
        session.cert = certificate, text("GDAL_HTTP_SSLKEY") or certificate
    return session


def _stored_cookies(settings: Settings) -> Iterator[http.cookiejar.Cookie]:
    path = os.path.expanduser(settings.text("GDAL_HTTP_COOKIEFILE") or os.devnull)
    jar = http.cookiejar.MozillaCookieJar()
    with contextlib.suppress(OSError):  # curl too starts with none, if the file is not there yet
        jar.load(path, ignore_discard=True, ignore_expires=True)
    for cookie in jar:
        cookie.expires = cookie.expires or None  # curl writes 0 for "until the end"
        yield cookie


def _proxies(settings: Settings) -> dict[str, str]:
    """The address of the proxy, with any login, for each scheme that has one."""
    login = settings.text("GDAL_HTTP_PROXYUSERPWD")
    proxies = {}
    for scheme, name in (("http", "GDAL_HTTP_PROXY"), ("https", "GDAL_HTTPS_PROXY")):
        if proxy := settings.text(name) or settings.text("GDAL_HTTP_PROXY"):
            kind, _, host = proxy.rpartition("://")
            authority = f"{login}@{host}" if login else host
            proxies[scheme] = f"{kind or 'http'}://{authority}"
    return proxies


def _trusted_certificates(settings: Settings) -> str | bool:
    """As requests' `verify` takes them: a path, True for its own, or False to check none."""
    if settings.is_on("GDAL_HTTP_UNSAFESSL"):
        return False
    paths = (
        settings.text(name) or rasterio.env.get_gdal_config(name, normalize=False)
        for name in _CERTIFICATE_VARIABLES
    )
    # Importing rasterio sets one of them to the bundle that is the default anyway.
    default = requests.utils.DEFAULT_CA_BUNDLE_PATH
    return next((path for path in paths if path and path != default), True)


def _headers_for_gdal(settings: Settings) -> dict[str, str]:
    listed, lines = settings.text("GDAL_HTTP_HEADERS"), []
    if path := settings.text("GDAL_HTTP_HEADER_FILE"):
        try:
            with open(path, encoding="utf-8") as file:
                lines += file.read().splitlines()
        except OSError as error:
            raise PropagateError(
                f"cannot read GDAL_HTTP_HEADER_FILE, {path}: {error.strerror}."
            ) from None
    # A comma parts two headers only where a name and a colon follow it.
    lines += [header.strip('" ') for header in re.split(r'\r?\n|,(?=\s*"?[\w-]+:(?!//))', listed)]
    pairs = (line.partition(":") for line in lines)
    return {name.strip(): value.strip() for name, colon, value in pairs if colon}
