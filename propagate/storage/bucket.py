"""The name of an output in a bucket, and the folders in which it is built and replaced."""

from __future__ import annotations

import getpass
import hashlib
import os
import tempfile

from propagate.errors import PropagateError
from propagate.paths import is_address, is_on_the_web, real_path, split_folder, within
from propagate.storage.protocols import service_for
from propagate.storage.service import Listing
from propagate.storage.settings import current_settings


def require_writable_name(path: str) -> None:
    """Raise unless a path that is not local names an object in a bucket. No request is made."""
    if not is_address(path):
        raise PropagateError(
            f"cannot write to {path}: an output is a local file, or an address such as "
            "s3://bucket/name.tif."
        )
    if is_on_the_web(path):
        raise PropagateError(
            f"cannot write to {path}: a web address can only be read. Name a bucket by its own "
            "scheme, as in s3://bucket/name.tif."
        )
    if path.endswith("/") or (path.count("/") < 3 and not path.startswith("memory")):
        raise PropagateError(f"{path} names a bucket or a folder. Add the output's own name.")


def staging_folder(address: str) -> str:
    """The local folder in which an output for this address is built.

    It is always the same for one address, so that a run finds what a killed one has left.
    """
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    root = os.path.join(tempfile.gettempdir(), f"propagate-{user}")
    os.makedirs(root, 0o700, exist_ok=True)
    if hasattr(os, "getuid") and os.lstat(root).st_uid != user:
        raise PropagateError(f"{root} belongs to another user. Set TMPDIR to a folder of your own.")
    settings = current_settings()
    options = settings.options_for(address)
    endpoints = [
        *(one.get("endpoint_url") for one in (options, options.get("client_kwargs") or {})),
        *map(settings.text, ("AWS_S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")),
    ]
    key = repr((real_path(address), next(filter(None, endpoints), None)))
    return os.path.join(root, hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32])


def hidden_folder(address: str) -> str:
    """Where an output's lease, journal and earlier objects lie while it is replaced."""
    folder, name = split_folder(address)
    return within(folder, f".{name}.partial")


def require_listing(address: str, deep: bool = False) -> Listing:
    """What is in a folder. Unlike `lookup.listing`, this raises the server's refusal."""
    return service_for(address).listing(address, "", deep, None) or {}
