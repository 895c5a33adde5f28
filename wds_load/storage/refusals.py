"""A server's own words on why it refuses a request, made fit to show."""

import html
import re
from collections.abc import Mapping

_MAX_LENGTH = 300
# As S3, Google and Azure write it in XML, and most others in JSON.
_IN_BODY = re.compile(r'<Message>([^<]*)|"(?:message|error)"\s*:\s*"((?:[^"\\]|\\.)*)')
# A server may quote the request: its URL's query and password, or its Authorization header.
_SECRETS = re.compile(r"(?<=\?)\S+|(?<==)\S+|(?<=://)[^/\s]*(?=@)|(?:(?<=Bearer )|(?<=Basic ))\S+")


def message_of(headers: Mapping[str, str], body: bytes) -> str:
    """The message in an answer, whose headers are in lower case. Empty if there is none."""
    text = body.decode(errors="replace")
    if found := _IN_BODY.search(text):
        return html.unescape(found[1] or found[2] or "")
    plain = headers.get("content-type", "").startswith("text/plain")
    return headers.get("x-error-message", text if plain else "")


def with_message(answer: str, message: str) -> str:
    """`answer`, such as `HTTP 400`, and then the message on one line and without secrets."""
    shown = "".join(c if c.isprintable() else " " for c in _SECRETS.sub("***", message))
    shown = " ".join(shown.split())[:_MAX_LENGTH].rstrip(".")
    return f"{answer}: {shown}" if shown else answer
