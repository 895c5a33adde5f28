"""One HTML file with its style, script and data inside, under a policy that allows nothing else."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from wds_load.inspect.output import Answer
from wds_load.terminal import printable

MAX_NAME = 500


def render(
    title: str, body: str, styles: Sequence[str], scripts: Sequence[str], content: Answer
) -> str:
    """The body, styles and scripts are files of this folder. Scripts find `content` as `data`."""
    style, script = ("".join(map(_read, names)) for names in (styles, scripts))
    return Template(_read("document.html")).substitute(
        title=html.escape(title),
        body=_read(body),
        style=style,
        script=script,
        style_hash=_policy_hash(style),
        script_hash=_policy_hash(script),
        data=embedded(content),
    )


def embedded(content: Answer) -> str:
    # Within a script element, `</script` and `<!--` are markup even inside a JSON string.
    return json.dumps(content).replace("<", "\\u003c")


def shortened(text: str, limit: int = MAX_NAME, keep: str = "") -> str:
    """The text with its control characters escaped, and without its middle if it is too long."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"
    return printable(text, keep)


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _policy_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
