"""Keep credentials out of all text that leaves the program, as a message or in a report."""

import re
from typing import Any

# What precedes the @ of an abfs:// address is a container.
_LOGIN = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)[^/\s]*@")
_REST_OF_WORD = r"[^\s'\"]*?(?=:?(?:[\s'\"]|$))"
_WEB_QUERY = re.compile(r"((?:(?:https?|ftp)://|/vsi)[^\s?'\"]*)\?" + _REST_OF_WORD, re.IGNORECASE)
# In a bucket, any other ? is a wildcard.
_OTHER_QUERY = re.compile(r"(://.*?)\?[\w.-]+=" + _REST_OF_WORD)


def redact(text: str) -> str:
    """The text without the logins and queries of its URLs, where credentials travel."""
    return _OTHER_QUERY.sub(r"\1", _WEB_QUERY.sub(r"\1", _LOGIN.sub("", text)))


def redacted(value: Any) -> Any:
    """A report's dicts, lists and texts, with `redact` applied to each text."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(redacted, value))
    return redact(value) if isinstance(value, str) else value
