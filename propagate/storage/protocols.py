"""Choose the service for an address, and tell which addresses are left to GDAL's own client."""

from __future__ import annotations

import importlib.util
import os
import threading

from propagate.errors import PropagateError
from propagate.paths import display_name, is_address, is_on_the_web, names_a_server, protocol_of
from propagate.storage.libgdal import libgdal
from propagate.storage.service import Service
from propagate.storage.settings import Settings, current_settings, settings_toward

_MOST_SERVICES = 16
_S3 = ("s3", "s3a")
_LOGINS_OF_GDAL = {"gs": "GS_", "az": "AZURE_STORAGE_ACCESS_TOKEN", "oss": "OSS_"}
"""The other stores that GDAL reads too, and how the logins begin that it alone has."""
_WEB_SETTINGS_OF_GDAL_ALONE = (
    *("GDAL_HTTP_KEYPASSWD", "GDAL_HTTP_SSLCERTTYPE", "GDAL_HTTP_NETRC_FILE", "GDAL_PROXY_AUTH"),
    *("GDAL_HTTP_USE_CAPI_STORE", "VSICURL_PC_URL_SIGNING", "VSICURL_QUERY_STRING"),
)

_lock = threading.Lock()
_services: dict[tuple[int, str, str], Service] = {}


def service_for(address: str, settings: Settings | None = None) -> Service:
    """The service that makes the requests for an address.

    One is kept for each set of settings, with its connections, and for each process, since a fork
    cannot share those.
    """
    settings = settings_toward(address, settings or current_settings())
    key = os.getpid(), protocol_of(address), settings.fingerprint
    with _lock:
        if key not in _services:
            if len(_services) >= _MOST_SERVICES:
                del _services[next(iter(_services))]
            _services[key] = _new_service(address, settings)
        return _services[key]


def _new_service(address: str, settings: Settings) -> Service:
    options = settings.options_for(address)
    if is_on_the_web(address):
        from propagate.storage.web import WebService

        return WebService(settings, options)
    if protocol_of(address) in _S3:
        from propagate.storage.s3 import S3Service

        return S3Service(settings, options)
    from propagate.storage.filesystems import FsspecService, why_unavailable

    if reason := why_unavailable(address):
        raise PropagateError(f"cannot reach {display_name(address)} through fsspec: {reason}.")
    return FsspecService(settings, options)


def is_remote(path: str, settings: Settings | None = None) -> bool:
    """Whether it is an address that is read through a service here."""
    return is_address(path) and why_left_to_gdal(path, settings) is None


def why_left_to_gdal(name: str, settings: Settings | None = None) -> str | None:
    """Why GDAL's own client must fetch this name. None if it is local, or a service reads it."""
    if not is_address(name):
        return "only GDAL understands that name" if names_a_server(name) else None
    settings, protocol = settings or current_settings(), protocol_of(name)
    if libgdal() is None:
        return "GDAL's library could not be found, to hand it the bytes"
    if settings.options_for(name):
        return None
    if is_on_the_web(name):
        unread = [key for key in _WEB_SETTINGS_OF_GDAL_ALONE if settings.text(key)]
        if settings.text("GDAL_HTTP_AUTH").upper() not in ("", "BASIC", "BEARER", "ANY"):
            unread.append("GDAL_HTTP_AUTH")
        return f"{unread[0]} is set" if unread else None
    if protocol == "s3":
        return None if importlib.util.find_spec("s3fs") else "the `cloud` extra is not installed"
    if protocol == "ftp":
        return "it is on an FTP server"
    if protocol not in _LOGINS_OF_GDAL:
        return None
    if unread := [key for key in settings.gdal if key.startswith(_LOGINS_OF_GDAL[protocol])]:
        return f"{unread[0]} is set"
    from propagate.storage.filesystems import why_unavailable

    return "fsspec lacks the package for it" if why_unavailable(name) else None
