"""What the report shows. Every list and text has a limit, and so the page has."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from wds_load.format.manifest import SPLITS, Manifest
from wds_load.index.selection import Selection
from wds_load.inspect.columns import column_text
from wds_load.inspect.output import Answer
from wds_load.inspect.report.cards import cards_of
from wds_load.inspect.report.choice import gallery_rows
from wds_load.inspect.report.document import embedded, shortened
from wds_load.inspect.report.refusals import notices_of, rejects_of
from wds_load.inspect.summary import summarise
from wds_load.inspect.target import Inspected
from wds_load.terminal import counted

# The rest of 10 MB is for the page's own code, and each card's task number.
CONTENT_BYTES = 9_800_000
USUAL_GALLERY = 48
MAX_GALLERY = 1000
MAX_TASKS = 300
MAX_PAIRS = 100
MAX_TEMPLATE_CHARACTERS = 50_000

_FIGURES = ("samples", "shards", "tokens", "images", "bytes", "lengths", "splits")
_SUMS = ("samples", "tokens", "text_targets", "visual_targets")


def page_content(target: Inspected, selection: Selection, flags: str, count: int | None) -> Answer:
    """`flags` made the selection. With no `count`, the gallery has each split of each task."""
    summary: Answer = summarise(target, selection, bins=32) | {"selection": flags}
    vision, layout = summary["vision"], summary["layout"]
    about = {"model": summary["model"], "images": vision["encoder"]} if vision else {}
    about |= {"template": str(layout["template"])} if "template" in layout else {}
    # The last name alone: the page is for sending, and the rest of a path is nobody's business.
    place = target.url if "://" in target.url else os.path.abspath(target.url)
    content = {
        "name": shortened(place.rstrip("/").rpartition("/")[2]),
        **{key: summary[key] for key in (*_FIGURES, "text_loss_share", "visual_loss_share")},
        "about": {key: shortened(value) for key, value in about.items()},
        "selected": bool(summary["selection"]),
        "caveats": [*_caveats(target, summary)],
        "tasks": _tasks(summary),
        "task_count": len(summary["tasks"]),
        "columns": [
            (shortened(name), shortened(column_text(column)))
            for name, column in islice(summary["columns"].items(), MAX_PAIRS)
        ],
        "left_out": _pairs(summary["left_out"]),
        "layout": _pairs(layout),
        "templates": _templates(target.manifest),
        "settings": _pairs(summary["settings"]),
        "rejects": rejects_of(target, summary["rejects"]),
        "notices": notices_of(summary),
    }
    count = min(count or max(USUAL_GALLERY, len(summary["groups"])), MAX_GALLERY)
    chosen, catalog = gallery_rows(selection, count), target.catalog
    room = CONTENT_BYTES - len(embedded(content))
    cards = cards_of(target.samples(chosen), len(chosen), room, target.manifest, target.vocabulary)
    # Names that are too long may be shortened alike, so the filter goes by number.
    numbers = catalog.shard_tasks[catalog.shard_of(chosen)].tolist()
    gallery = [card | {"task_number": n} for card, n in zip(cards, numbers, strict=False)]
    return content | {"gallery": gallery}


def _caveats(target: Inspected, summary: Answer) -> Iterator[str]:
    if selection := summary["selection"]:
        total = counted(len(target.catalog), "sample")
        yield f"This is a selection of {summary['samples']:,} of {total}: {shortened(selection)}"
    if units := target.units:
        yield f"This build is unfinished: {units[0]:,} of {units[1]:,} units are done."
    if target.manifest is None:
        yield (
            "This shard came with no tokenizer: the text is the source row's, and the rest is "
            "shown as ids."
        )
    elif target.state == "tar":
        yield "This is one shard, and not its whole dataset."


def _tasks(summary: Answer) -> list[Answer]:
    """The largest, and all the others as one."""
    names = sorted(summary["tasks"], key=lambda task: -summary["tasks"][task])
    shown = names if len(names) <= MAX_TASKS else names[: MAX_TASKS - 1]
    places = {task: place for place, task in enumerate(shown)}
    labels = [*map(shortened, shown), f"{len(names) - len(shown):,} other tasks"][: len(names)]
    tasks: list[Answer] = [{"name": n, **dict.fromkeys((*_SUMS, *SPLITS), 0)} for n in labels]
    for group in summary["groups"]:
        task = tasks[places.get(group["task"], -1)]
        task[group["split"]] += group["samples"]
        for key in _SUMS:
            task[key] += group[key]
    return tasks


def _pairs(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (shortened(key), shortened(json.dumps(value, ensure_ascii=False)))
        for key, value in islice(values.items(), MAX_PAIRS)
    ]


def _templates(manifest: Manifest | None) -> list[tuple[str, str]]:
    if manifest is None or (template := manifest.chat_template) is None:
        return []
    sources = {
        f"Jinja source ({template.digest})": template.source,
        "Jinja source for chats with tools": template.source_with_tools,
    }
    limit = MAX_TEMPLATE_CHARACTERS
    return [(name, shortened(text, limit, "\n\t")) for name, text in sources.items() if text]
