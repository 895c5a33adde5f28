"""Write one HTML page, with plots and a gallery, to send to a colleague.

The page needs no network, and stays under 10 MB whatever the dataset's size.
"""

import argparse
import base64
import hashlib
import html
import json
from collections.abc import Iterator
from importlib.resources import files
from string import Template

from wds_load.inspect.output import Answer, emit
from wds_load.inspect.report.content import page_content
from wds_load.inspect.target import add_selection_flags, open_target
from wds_load.storage import open_parent
from wds_load.terminal import counted, format_size, positive

EXAMPLES = ("report cot -o report.html", "report cot -o mazes.html --task Mazes --samples 200")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", "-o", required=True, metavar="FILE", help="a path or URL")
    add(
        "--samples",
        type=positive,
        default=48,
        metavar="N",
        help="how many the gallery shows, if they fit (default 48)",
    )
    add_selection_flags(parser)


def run(flags: argparse.Namespace) -> None:
    target = open_target(flags.dataset)
    content = page_content(target, target.select(flags), flags.samples)
    page = _render(content).encode()
    store, name = open_parent(flags.output)
    store.write(name, page)
    answer = {"file": store.describe(name), "bytes": len(page), "samples": len(content["gallery"])}
    emit(flags, answer, _lines)


def _render(content: Answer) -> str:
    page, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    return Template(page).substitute(
        title=html.escape(content["name"]),
        style=style,
        script=script,
        style_hash=_policy_hash(style),
        script_hash=_policy_hash(script),
        # Within a script element, `</script` and `<!--` are markup even inside a JSON string.
        data=json.dumps(content).replace("<", "\\u003c"),
    )


def _policy_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _lines(answer: Answer) -> Iterator[str]:
    shown = counted(answer["samples"], "sample")
    yield f"wrote {answer['file']}: {format_size(answer['bytes'])}, with {shown} in its gallery"
