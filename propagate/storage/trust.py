"""Keep the user's credentials from hosts that only somebody else's file names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from propagate.errors import PropagateError
from propagate.paths import display_name, is_address, is_on_the_web, protocol_of
from propagate.storage.settings import Settings, Trust, configured, current_settings

_WITHOUT_WEB_CREDENTIALS = {
    **dict.fromkeys(("GDAL_HTTP_BEARER", "GDAL_HTTP_USERPWD", "GDAL_HTTP_COOKIE"), ""),
    **dict.fromkeys(("GDAL_HTTP_HEADERS", "VSICURL_QUERY_STRING"), ""),
    "GDAL_HTTP_HEADER_FILE": os.devnull,
}
"""Settings that go to any web server. Each is overridden, since GDAL reads the environment too."""
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
"""An address of these names a bucket. The user's own settings say which host has it."""


@contextmanager
def trusting(hosts: Iterable[str], named: str) -> Iterator[None]:
    """Within the block, credentials go only to these hosts, and to that of the path `named`."""
    named_hosts = [_host_of(one if "://" in one else f"//{one}") for one in hosts]
    if address := _first_address_in(named):
        named_hosts.append(_host_of(address))
    own = current_settings()
    held_back = {key: own.gdal[key] for key in _WITHOUT_WEB_CREDENTIALS if own.text(key)}
    storage = dict(own.storage)
    for_the_web = {"https": storage.pop("https")} if "https" in storage else {}
    trust = Trust(set(named_hosts), Settings(held_back, for_the_web))
    blanks = {key: _WITHOUT_WEB_CREDENTIALS[key] for key in held_back}
    try:
        with configured(Settings({**own.gdal, **blanks}, storage, trust)):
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
        gdal, storage = (
            {**settings.gdal, **held_back.gdal},
            {**settings.storage, **held_back.storage},
        )
        return Settings(gdal, storage, trust)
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
    found = re.match(r"(?:/vsi\w+/\{?|\w+:\"?)*/vsicurl/(https?://.*)", name)
    return found[1] if found else ""


def _host_of(address: str) -> str:
    """The host and port, by the parser that the request itself will use."""
    from urllib3.util import parse_url

    try:
        parts = parse_url(address)
    except ValueError:
        raise PropagateError(f"{display_name(address).lstrip('/')} names no valid host.") from None
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme or "")
    return (parts.host or "").lower() + (f":{port}" if port else "")
