"""Telling a URL from a path, and showing one without its secrets."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from wds_load.errors import UsageError

_SCHEME = re.compile(r"((?:[a-z][\w+.-]+::)*[a-z][\w+.-]+)://", re.ASCII | re.IGNORECASE)
# A colon that starts no port starts a password, which people paste with its `/` or `?` unescaped.
_USER = re.compile(r"(?<=://)(?:[^/@:\[]*:(?!\d+(?:[/?#]|$)|:\w+://)[^@]*@)?(?:[^/?#]*@)?")


def scheme_of(location: str) -> str:
    """A URL's scheme in lower case. Empty for a local path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else ""


def redact(location: str) -> str:
    """A URL without its user, password, query and fragment. A local path is unchanged."""
    if not scheme_of(location):
        return location
    return re.split(r"[?#]", _USER.sub("", location))[0]


def redact_within(text: str) -> str:
    """Another library's message, with each URL in it redacted."""
    return re.sub(r"[a-z]\w+://\S+", lambda url: redact(url[0]), text)


def as_prefix(folder: str) -> str:
    """A folder as the prefix of its files' keys: empty, or with one slash at its end."""
    return f"{folder.rstrip('/')}/".lstrip("/")


def check_options(url: str, options: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse unknown options: ignoring a misspelt endpoint would send requests to another host."""
    if unknown := sorted(set(options) - set(known)):
        raise UsageError(
            f"{url} takes no storage option {', '.join(unknown)}; it takes {', '.join(known)}. "
            'For stores of several kinds, give options by scheme: {"s3": {...}, "hf": {...}}'
        )
