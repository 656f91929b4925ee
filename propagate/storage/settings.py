"""All that the user has set about reading and storage. It travels to each thread and worker."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from propagate.errors import PropagateError
from propagate.paths import display_name, is_address, is_on_the_web, locate, protocol_of
from propagate.storage.libgdal import options_set_in_gdal
from propagate.storage.waiting import with_value

_WITHOUT_WEB_CREDENTIALS = {
    **dict.fromkeys(("GDAL_HTTP_BEARER", "GDAL_HTTP_USERPWD", "GDAL_HTTP_COOKIE"), ""),
    **dict.fromkeys(("GDAL_HTTP_HEADERS", "VSICURL_QUERY_STRING"), ""),
    "GDAL_HTTP_HEADER_FILE": os.devnull,
}
"""A blank for each credential that GDAL sends to any server. It hides the environment's."""
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
"""An address of these names a bucket. The user's own settings say which host has it."""


@contextmanager
def trusting(hosts: Iterable[str], named: str) -> Iterator[None]:
    """Within the block, credentials go only to these hosts, and to that of the path `named`."""
    named_hosts = [_host_of(host if "://" in host else f"//{host}") for host in hosts]
    if address := _first_address_in(named):
        named_hosts.append(_host_of(address))
    settings = current_settings()
    held_back = {key: settings.gdal[key] for key in _WITHOUT_WEB_CREDENTIALS if settings.text(key)}
    storage = dict(settings.storage)
    for_the_web = {"https": storage.pop("https")} if "https" in storage else {}
    trust = Trust(set(named_hosts), Settings(held_back, for_the_web))
    blanks = {key: _WITHOUT_WEB_CREDENTIALS[key] for key in held_back}
    try:
        with configured(Settings({**settings.gdal, **blanks}, storage, trust)):
            yield
    except PropagateError as error:
        if not trust.withheld_from:
            raise
        host = min(trust.withheld_from)
        raise PropagateError(
            f"{error}\nYour credentials were not sent to {host}, since only the file names that "
            f'host. If they are meant for it, add `trust="{host}"`.'
        ) from error


def settings_toward(name: str, settings: Settings) -> Settings:
    """The settings with which an address, or one of GDAL's names, may be opened."""
    trust, address = settings.trust, _first_address_in(name)
    if trust is None or not address:
        return settings
    host, held_back = _host_of(address), trust.credentials
    if not trust.hosts.isdisjoint({host, host.rpartition(":")[0]}):
        gdal = {**settings.gdal, **held_back.gdal}
        return Settings(gdal, {**settings.storage, **held_back.storage}, trust)
    if is_on_the_web(address) or protocol_of(address) == "ftp":
        if held_back.gdal or held_back.storage:
            trust.withheld_from.add(host)
    elif protocol_of(address) not in _BUCKETS or "@" in address.split("/")[2]:
        trust.withheld_from.add(host)  # its library would log in, whatever is set here
        raise PropagateError(f"{display_name(name)} was not opened.")
    return settings


def _first_address_in(name: str) -> str:
    """A name that is an address, or the URL that it leads through, as /vsizip//vsicurl/... does."""
    if archive := re.fullmatch(r"(?:zip|tar|gzip)\+(https?://.*)", name):
        return archive[1]
    if is_address(name):
        return name
    match = re.match(r"(?:/vsi\w+/\{?|\w+:\"?)*/vsicurl/(https?://.*)", name)
    return match[1] if match else ""


def _host_of(address: str) -> str:
    """The host and port, by the parser that the request itself will use."""
    from urllib3.util import parse_url

    try:
        parts = parse_url(address)
    except ValueError:
        raise PropagateError(f"{display_name(address).lstrip('/')} names no valid host.") from None
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme or "")
    return (parts.host or "").lower() + (f":{port}" if port else "")


StorageOptions = Mapping[str, Any]
"""The keywords for a file system, as fsspec takes them."""

ANY_STORE = "*"
"""In place of a protocol, for options that go to any bucket but to no web server."""

# GDAL reads any of its options from the environment, and has no list of them to ask for.
_GDAL_PREFIXES = tuple(
    """GDAL CPL_ VSI OGR_ OSR_ VRT_ GTI_ GTIFF_ TIFF_ RAW_ RPC_ GEOL ESRI_XML USE_RRD USE_TILE_AS
    USE_OPENJPEG CONVERT_YCBCR CENTER_LONG CHECK_WITH_INVERT REPORT_COMPD FORCE_BLOCKSIZE
    AAIGRID_ BAG_ BSB_ DTED_ ECW ENVI_ GEOR_ GPKG_ GRASSASCIIGRID_ GRIB_ GXF_ HDF4_ HDF5_SHIFT HFA_
    IDRISIDIR ISG_ JP2 JPEG L1B_ MBTILES_ MRF_ MRSID_ NETCDF_ NITF_ OPJ_ OZI_ PDF_ PDS PNG_ PR_NS_
    PR_WE_ PR_RESOLUTION RL2_ RMF_ RPF SENTINEL2_ SRP_ TAB_APPROX TILEDB_ WMS_ ZARR_ALLOW ZMAP_
    AWS_ AZURE_ GS_ GOA2_ OSS_ SWIFT_ WEBHDFS_ EEDA_ PL_API_KEY OS_AUTH OS_USER OS_PASSWORD
    OS_PROJECT OS_REGION OS_IDENTITY OS_APPLICATION""".split()  # noqa: SIM905
)
_SPECIFIC_TO_A_MACHINE = (
    *("GDAL_DATA", "GDAL_DRIVER_PATH", "GDAL_CACHEMAX", "GRIB_RESOURCE_DIR"),
    *("GDAL_CURL_CA_BUNDLE", "CURL_CA_BUNDLE", "PROJ_DATA", "PROJ_LIB"),
    *("AWS_CA_BUNDLE", "AWS_WEB_IDENTITY_TOKEN_FILE", "CPL_TMPDIR", "CPL_LOG"),
)
"""These do not travel, since a worker has its own."""
_DEFAULTS = {
    # A VRT's sources are otherwise shared between threads, which GDAL does not allow.
    "VRT_SHARED_SOURCE": "0",
    # GDAL otherwise serves a replaced object's old bytes for as long as the process lives.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/:/vsis3/:/vsigs/:/vsiaz/",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_MAX_RETRY": "7",
    "GDAL_HTTP_RETRY_DELAY": "0.1",
}
_FIXED = {
    # GDAL otherwise turns some of GRIB's kelvins into °C, and only relabels others.
    "GRIB_NORMALIZE_UNITS": "NO",
    # A VRT's own threads would not see these settings.
    "VRT_NUM_THREADS": "1",
}
_SAME_PROTOCOL = {"s3a": "s3", "gcs": "gs", "http": "https", "abfs": "az", "abfss": "az"}

# Unreferenced rasters are ordinary input, and `catch_warnings` is not safe among threads.
warnings.filterwarnings("ignore", "Dataset has no geotransform|The given matrix is equal to Affine")

_storage_options: ContextVar[Mapping[str, StorageOptions] | None] = ContextVar(
    "storage options", default=None
)
_trust: ContextVar[Trust | None] = ContextVar("trust", default=None)


@dataclass(frozen=True)
class Trust:
    """The hosts that may get the user's credentials, each as HOST or HOST:PORT."""

    hosts: set[str]
    credentials: Settings
    """The settings that are held back from all others."""
    withheld_from: set[str] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Settings:
    """GDAL's options and the storage options. They may hold credentials, and so do not print."""

    gdal: Mapping[str, Any] = field(repr=False)
    storage: Mapping[str, StorageOptions] = field(repr=False)
    """The options for each protocol."""
    trust: Trust | None = None
    """None where the user has named every input."""

    def text(self, name: str) -> str:
        """One of GDAL's options, or an empty text if it is not set."""
        value = self.gdal.get(name)
        return "" if value is None else str(value)

    def is_on(self, name: str, default: bool = False) -> bool:
        text = self.text(name).upper()
        return text not in ("NO", "FALSE", "OFF", "0") if text else default

    def number(self, name: str) -> float:
        try:
            return max(0.0, float(self.text(name) or _DEFAULTS[name]))
        except ValueError:
            raise PropagateError(f"{name} must be a number, not {self.text(name)!r}.") from None

    def options_for(self, address: str) -> dict[str, Any]:
        protocol = _usual_name(protocol_of(address))
        general = {} if protocol == "https" else self.storage.get(ANY_STORE, {})
        return {**self.storage.get(protocol, {}), **general}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the settings that the storage services use."""
        prefixes = "GDAL_HTTP", "AWS_", "AZURE_"
        relevant = [item for item in self.gdal.items() if item[0].startswith(prefixes)]
        text = repr((sorted((name, str(value)) for name, value in relevant), self.storage))
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _usual_name(protocol: str) -> str:
    return _SAME_PROTOCOL.get(protocol, protocol)


def current_settings() -> Settings:
    """The settings in force on this thread: of the environment, GDAL, rasterio and fsspec."""
    import rasterio.env

    of_gdal: dict[str, Any] = {k: os.environ[k] for k in os.environ if k.startswith(_GDAL_PREFIXES)}
    of_gdal |= options_set_in_gdal()
    of_gdal |= rasterio.env.getenv() if rasterio.env.hasenv() else {}
    portable = {key: value for key, value in of_gdal.items() if key not in _SPECIFIC_TO_A_MACHINE}
    storage = _configured_in_fsspec()
    for protocol, options in (_storage_options.get() or {}).items():
        storage[protocol] = {**storage.get(protocol, {}), **options}
    return Settings(_DEFAULTS | portable | _FIXED, storage, _trust.get())


def _configured_in_fsspec() -> dict[str, StorageOptions]:
    if "fsspec" not in sys.modules and not any(name.startswith("FSSPEC_") for name in os.environ):
        return {}
    import fsspec.config

    configured = {
        _usual_name(protocol): options for protocol, options in fsspec.config.conf.items()
    }
    return {
        name: options
        for name, options in configured.items()
        if name != "https" and isinstance(options, dict)
    }


@contextmanager
def configured(settings: Settings) -> Iterator[None]:
    """Put settings in force within the block, as on a thread or worker that has been sent them."""
    import rasterio.env

    with (
        rasterio.Env(),
        with_value(_storage_options, settings.storage),
        with_value(_trust, settings.trust),
    ):
        rasterio.env.setenv(**settings.gdal)  # Env itself refuses AWS keys
        yield


@contextmanager
def using_storage_options(options: StorageOptions | None, subject: object = None) -> Iterator[None]:
    """Put the user's `storage_options` in force within the block.

    They are for the protocol of `subject` if that is an address, and else for any bucket. Options
    for several protocols are given as {"s3": {...}, "https": {...}}.
    """
    if options is None:
        yield
        return
    if not isinstance(options, Mapping):
        raise PropagateError(f"`storage_options` is a dict, not a {type(options).__name__}.")
    from fsspec import available_protocols

    first = subject[0] if isinstance(subject, list | tuple) and subject else subject
    address = locate(first) if isinstance(first, str) and first else ""
    known = available_protocols()
    if all(name in known and isinstance(option, Mapping) for name, option in options.items()):
        by_protocol = {_usual_name(name): option for name, option in options.items()}
    elif is_address(address):
        by_protocol = {_usual_name(protocol_of(address)): options}
    else:
        by_protocol = {ANY_STORE: options}
    with with_value(_storage_options, {**(_storage_options.get() or {}), **by_protocol}):
        yield
