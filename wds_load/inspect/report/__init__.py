"""Write one HTML page, with plots and a gallery, to send to a colleague.

The page needs no network, and stays under 10 MB whatever the dataset's size.
"""

import argparse
from collections.abc import Iterator

from wds_load.inspect.output import Answer, emit
from wds_load.inspect.report.content import USUAL_GALLERY, page_content
from wds_load.inspect.report.document import render
from wds_load.inspect.target import add_selection_flags, open_target, selection_text
from wds_load.storage import open_parent
from wds_load.terminal import counted, format_size, positive

EXAMPLES = ("report cot -o report.html", "report cot -o mazes.html --task Mazes --samples 200")

_STYLES = ("base.css", "card.css", "page.css")
_SCRIPTS = ("base.js", "card.js", "gallery.js", "plots.js", "page.js")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", "-o", required=True, metavar="FILE", help="a path or URL")
    add(
        "--samples",
        type=positive,
        metavar="N",
        help=f"how many the gallery shows, if they fit (default: {USUAL_GALLERY}, or one for each "
        "split of each task if that is more)",
    )
    add_selection_flags(parser)


def run(flags: argparse.Namespace) -> None:
    target = open_target(flags.dataset)
    content = page_content(target, target.select(flags), selection_text(flags), flags.samples)
    title = f"{content['name']}{' (selection)' * content['selected']}: dataset report"
    page = render(title, "page.html", _STYLES, _SCRIPTS, content).encode()
    store, name = open_parent(flags.output)
    store.write(name, page)
    answer = {"file": store.describe(name), "bytes": len(page), "samples": len(content["gallery"])}
    emit(flags, answer, _lines)


def _lines(answer: Answer) -> Iterator[str]:
    shown = counted(answer["samples"], "sample")
    yield f"wrote {answer['file']}: {format_size(answer['bytes'])}, with {shown} in its gallery"
