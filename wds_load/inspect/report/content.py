"""What the page shows. Every list and text has a limit, and so the page has."""

import base64
import json
import os
from collections.abc import Iterator
from itertools import islice

import numpy as np

from wds_load.format.manifest import SPLITS
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.inspect.output import Answer
from wds_load.inspect.segments import Segment, segments_of, within
from wds_load.inspect.summary import summarise
from wds_load.inspect.target import Inspected
from wds_load.inspect.thumbnails import thumbnail
from wds_load.order.epoch import generator
from wds_load.order.pools import shuffled
from wds_load.terminal import printable

GALLERY_BYTES = 9_000_000
MAX_GALLERY = 1000
MAX_TASKS = 12
MAX_ENTRIES = 40
MAX_NAME = 200
# Of one sequence.
MAX_SEGMENTS = 400
MAX_CHARACTERS = 20_000
MAX_SEGMENT_CHARACTERS = 4000
MAX_PICTURES = 12
THUMBNAIL_SIDE = 384

_FIGURES = ("state", "units", "samples", "shards", "tokens", "images", "bytes", "lengths", "splits")
_SUMS = ("samples", "tokens", "text_targets", "visual_targets")


def page_content(target: Inspected, rows: Ints, count: int) -> Answer:
    summary = summarise(target, rows, bins=48)
    vision = summary["vision"]
    about = {"model": summary["model"], "images": vision["encoder"]} if vision else {}
    rejects = sorted(summary["rejects"].items(), key=lambda item: -item[1])
    settings = (*summary["layout"].items(), *summary["settings"].items())
    # The last name alone: the page is for sending, and the rest of a path is nobody's business.
    place = target.url if "://" in target.url else os.path.abspath(target.url)
    return {
        "name": _name(place.rstrip("/").rpartition("/")[2]),
        **{key: summary[key] for key in (*_FIGURES, "text_loss_share", "visual_loss_share")},
        "about": {key: _name(value) for key, value in about.items()},
        "decoded": target.manifest is not None,
        "inline_codes": summary["layout"].get("code_offset") is not None,
        "tasks": _tasks(summary),
        "settings": [
            (_name(key), _name(json.dumps(value, ensure_ascii=False)))
            for key, value in settings[: 2 * MAX_ENTRIES]
        ],
        "rejected_rows": sum(summary["rejects"].values()),
        "rejects": [(_name(cause), number) for cause, number in rejects[:MAX_ENTRIES]],
        "gallery": list(_gallery(target, _spread(target.catalog, rows, min(count, MAX_GALLERY)))),
    }


def _tasks(summary: Answer) -> list[Answer]:
    """The largest, and all the others as one."""
    names = sorted(summary["tasks"], key=lambda task: -summary["tasks"][task])
    shown = names if len(names) <= MAX_TASKS else names[: MAX_TASKS - 1]
    places = {task: place for place, task in enumerate(shown)}
    labels = [*map(_name, shown), f"{len(names) - len(shown):,} other tasks"][: len(names)]
    tasks: list[Answer] = [{"name": n, **dict.fromkeys((*_SUMS, *SPLITS), 0)} for n in labels]
    for group in summary["groups"]:
        task = tasks[places.get(group["task"], -1)]
        task[group["split"]] += group["samples"]
        for key in _SUMS:
            task[key] += group[key]
    return tasks


def _spread(catalog: Catalog, rows: Ints, count: int) -> Ints:
    """A fixed random choice that takes from each split of each task in turn."""
    splits = np.array([SPLITS.index(shard.split) for shard in catalog.shards])
    groups = (splits * len(catalog.tasks) + catalog.shard_tasks)[catalog.shard_of(rows)]
    order = shuffled(len(rows), generator("gallery"))
    order = order[np.argsort(groups[order], kind="stable")]
    turns = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return rows[order[np.argsort(turns, kind="stable")[:count]]]


def _gallery(target: Inspected, rows: Ints) -> Iterator[Answer]:
    room = GALLERY_BYTES
    for sample in target.samples(rows):
        captions = (part.text for part in sample.parts if part.kind == "caption")
        card = {
            "id": sample.sample_id,
            "task": _name(sample.task),
            "split": sample.split,
            "kind": sample.kind,
            "source": _name(f"{sample.source['file']}, row {sample.source['row']}"),
            "captions": [_name(caption) for caption in islice(captions, 10)],
            "sequences": [_sequence(target, side) for side in sample.sequences],
        }
        text = json.dumps(card)
        # A `<` takes six bytes once it is escaped.
        if (room := room - len(text) - 5 * text.count("<")) < 0:
            return
        yield card


def _sequence(target: Inspected, sample: Sample) -> Answer:
    segments: list[Segment] = []
    shown: list[Answer] = []
    characters = pictures = 0
    for segment in islice(segments_of(sample, target.vocabulary), MAX_SEGMENTS):
        entry: Answer = {"kind": segment.kind, "loss": segment.loss}
        entry["span"] = segment.start, segment.end
        if segment.image is None:
            entry["text"] = _shortened(segment.text, MAX_SEGMENT_CHARACTERS, "\n\t")
            characters += len(entry["text"])
        else:
            image = sample.images[segment.image]
            entry |= {"generated": image.generated, "size": image.grid.size}
            if (pictures := pictures + 1) <= MAX_PICTURES:
                data = thumbnail(sample, segment.image, target.manifest, THUMBNAIL_SIDE)
                entry["picture"] = data and base64.b64encode(data).decode()
                entry["from_codes"] = not sample.image_bytes
        segments.append(segment)
        shown.append(entry)
        if characters > MAX_CHARACTERS:
            break
    end = segments[-1].end if segments else 0
    transitions = []
    for event in sample.transitions[:MAX_ENTRIES]:
        source, goal = (
            sorted({place for span in spans[:MAX_SEGMENTS] for place in within(segments, span)})
            for spans in (event.source_sequence_spans, event.target_sequence_spans)
        )
        if goal:
            transitions.append({"direction": event.direction, "source": source, "target": goal})
    return {
        "tokens": len(sample),
        "not_shown": len(sample) - end,
        "segments": shown,
        "transitions": transitions,
    }


def _name(text: str) -> str:
    return _shortened(text, MAX_NAME)


def _shortened(text: str, limit: int, keep: str = "") -> str:
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"
    return printable(text, keep)
