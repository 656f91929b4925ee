"""Keep machine code in the user's cache folder, so that the next command need not compile it.

A file begins with a digest of its code and of all that this was made from, so one that is damaged
or is for anything else is never run. Kernels share a fixed number of names, which bounds the size.
"""

import contextlib
import hashlib
import os
import tempfile

_MOST_FILES = 4096


def cache_folder(name: str) -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    home = cache if os.path.isabs(cache) else os.path.expanduser(os.path.join("~", ".cache"))
    return os.path.join(home, "propagate", name)


def replace_file(path: str, content: bytes, mode: int) -> None:
    """Write a file by renaming a draft, so that machines can share the folder."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    descriptor, draft = tempfile.mkstemp(".partial", ".", os.path.dirname(path))
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.chmod(draft, mode)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def _path_of(made_from: bytes) -> str:
    number = int.from_bytes(hashlib.sha256(made_from).digest()[:4]) % _MOST_FILES
    return os.path.join(cache_folder("compiled"), str(number))


def saved_code(made_from: bytes) -> bytes | None:
    """Only the user's own files are trusted."""
    with contextlib.suppress(OSError), open(_path_of(made_from), "rb") as file:
        if not hasattr(os, "getuid") or os.fstat(file.fileno()).st_uid == os.getuid():
            digest, code = file.read(32), file.read()
            return code if digest == hashlib.sha256(made_from + code).digest() else None
    return None


def save_code(made_from: bytes, code: bytes) -> None:
    """Where nothing can be written, each process compiles for itself."""
    with contextlib.suppress(OSError):
        replace_file(_path_of(made_from), hashlib.sha256(made_from + code).digest() + code, 0o600)
