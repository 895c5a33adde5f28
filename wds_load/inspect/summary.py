"""What is this? Counts, lengths, loss, settings, rejects and notices.

It reads the index, a few chunks at a time, and no shard.
"""

import argparse
import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from wds_load.format.manifest import SPLITS
from wds_load.format.sample import SAMPLE_KINDS
from wds_load.index.selection import Selection
from wds_load.index.statistics import (
    MAX_VALUES,
    PERCENTILES,
    Tally,
    describe_columns,
    distribution,
    notice_line,
    stored_notices,
    totals_by,
)
from wds_load.inspect.target import Inspected, add_selection_flags, open_target, selection_text
from wds_load.terminal import Answer, counted, emit, format_size, table

EXAMPLES = (
    "summary s3://bucket/cot",
    "summary cot --split validation --json",
    "summary cot --where 'difficulty>=3' --by source",
)

_BAR_WIDTH = 40


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", metavar="COLUMN", help="also count by this kept column's values")
    add_selection_flags(parser)


def run(flags: argparse.Namespace) -> None:
    target = open_target(flags.dataset)
    if target.manifest and not target.manifest.shards:
        answer = describe(target)
    else:
        selection = target.select(flags)
        answer = summarise(target, selection)
        if flags.by is not None:
            answer["by"] = totals_by(selection, flags.by, answer["columns"])
    emit(flags, answer | {"selection": selection_text(flags)}, _lines)


def describe(target: Inspected) -> Answer:
    """The part of the summary that comes from the manifest alone."""
    manifest = target.manifest
    progress = target.progress
    statistics = manifest.statistics if manifest else {}
    return {
        "url": target.url,
        "state": target.state,
        "units": progress and {"done": len(progress.markers), "total": len(progress.plan.units)},
        "package_version": (manifest.package_version or None) if manifest else None,
        "model": manifest and manifest.model,
        "vocab_size": manifest and manifest.tokenizer.vocab_size,
        "vision": manifest and dataclasses.asdict(manifest.vision),
        "layout": manifest.layout if manifest else {},
        "settings": manifest.settings if manifest else {},
        "rejects": _counts(statistics.get("rejects")),
        "left_out": _counts(statistics.get("left_out")),
        # Of the whole build, and known only once it has finished.
        "truncated": _counts(statistics).get("truncated"),
        "notices": [*map(dataclasses.asdict, stored_notices(statistics))],
        "samples": 0,
        "columns": {},
        "by": None,
    }


def _counts(stored: object) -> dict[str, int]:
    """The valid counts in an entry of a manifest's statistics, which nothing else checks."""
    items = stored.items() if isinstance(stored, dict) else ()
    return {cause: count for cause, count in items if type(count) is int}


def summarise(target: Inspected, selection: Selection, bins: int = 12) -> Answer:
    """The whole summary of a selection, with about `bins` bins in each histogram."""
    catalog = target.catalog
    group_numbers = catalog.shard_groups
    tally = Tally(histograms=("length", "positions", "kind"))
    for chunk in selection.read_chunks("counts"):
        tally.add(chunk.column, group_numbers[catalog.shard_of(chunk.rows)])
    kinds = sorted(tally.histograms["kind"].items())
    shards = np.bincount(group_numbers[selection.sizes > 0]).tolist()
    groups = []
    splits: Counter[str] = Counter()
    tasks: Counter[str] = Counter()
    for number in np.flatnonzero(shards).tolist():
        task = catalog.tasks[number // len(SPLITS)]
        split = SPLITS[number % len(SPLITS)]
        figures = tally.figures(number)
        groups.append({"task": task, "split": split, **figures, "shards": shards[number]})
        splits[split] += figures["samples"]
        tasks[task] += figures["samples"]
    # Only a finished dataset's manifest says whether any columns were kept.
    has_columns = target.state != "finished" or "columns" in catalog.manifest.statistics
    return describe(target) | {
        **tally.figures(),
        "shards": sum(shards),
        "kinds": {SAMPLE_KINDS[kind]: count for kind, count in kinds},
        "splits": splits,
        "tasks": tasks,
        "groups": groups,
        "lengths": distribution(tally.histograms["length"], bins),
        "image_positions": distribution(tally.histograms["positions"], bins),
        "columns": describe_columns(selection) if has_columns else {},
    }


def _lines(answer: Answer) -> Iterator[str]:
    state = {"finished": "a dataset", "tar": "one shard", "unfinished": "an UNFINISHED build"}
    units = answer["units"]
    progress = f", {units['done']:,} of {counted(units['total'], 'unit')} done" if units else ""
    yield f"{answer['url']}: {state[answer['state']]}{progress}"
    if answer["selection"]:
        yield f"selected by {answer['selection']}"
    if answer["samples"]:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in answer["kinds"].items())
        shards = counted(answer["shards"], "shard")
        yield f"{counted(answer['samples'], 'sample')} in {shards}: {kinds}"
    if vision := answer["vision"]:
        codes = vision["codes"]
        stored = "" if codes["type"] == "none" else f", {codes['type']} {list(codes['shape'])}"
        yield (
            f"model {answer['model']}, {answer['vocab_size']:,} token ids; "
            f"images: {vision['encoder']}{stored}"
        )
    if answer["package_version"]:
        yield f"built by wds-interleaved {answer['package_version']}"
    if answer["samples"]:
        yield from _count_lines(answer)
    yield from _build_lines(answer)


def _count_lines(answer: Answer) -> Iterator[str]:
    yield ""
    names = [(group["task"], group["split"]) for group in answer["groups"]]
    yield from _group_lines(("task", "split"), names, answer["groups"], answer)
    if by := answer["by"]:
        yield ""
        values = [(_value_text(group),) for group in by["groups"]]
        yield from _group_lines((by["column"],), values, by["groups"], answer)
    yield from _histogram_lines("tokens a sample", answer["lengths"])
    if answer["positions"]:
        yield from _histogram_lines("image positions a sample", answer["image_positions"])
    if columns := answer["columns"]:
        yield from ("", "kept columns")
        yield from table(((f"  {name}", column_text(c)) for name, c in columns.items()), 2)


def column_text(column: Answer) -> str:
    """One of `describe_columns`, in words."""
    words = [f"{' and '.join(column['kinds'])} in {counted(column['samples'], 'sample')}"]
    if column["min"] is not None:
        words.append(f"from {column['min']} to {column['max']}")
    distinct = column["distinct"]
    commonest = column["commonest"]
    if distinct is None:
        words.append(f"over {MAX_VALUES:,} values")
    elif distinct > len(commonest):
        words.append(counted(distinct, "value"))
    if commonest and (column["min"] is None or distinct == len(commonest)):
        words.append(", ".join(f"{_value_text(c)} ({c['samples']:,})" for c in commonest))
    return "; ".join(words)


def _value_text(group: Answer) -> str:
    if "start" in group:
        return f"[{group['start']}, {group['end']})"
    return "(none)" if group["value"] is None else json.dumps(group["value"], ensure_ascii=False)


def _build_lines(answer: Answer) -> Iterator[str]:
    """The settings, and what the build truncated, rejected, left out or took notice of."""
    for title in ("layout", "settings"):
        if answer[title]:
            yield from ("", title)
            items = answer[title].items()
            yield from table(((f"  {k}", json.dumps(v, ensure_ascii=False)) for k, v in items), 2)
    whole = " in the whole build" if answer["selection"] else ""
    if answer["truncated"]:
        yield from ("", f"{counted(answer['truncated'], 'sample')} truncated{whole}")
    for key, noun, fate in (("rejects", "row", "rejected"), ("left_out", "sample", "left out")):
        if answer[key]:
            yield from ("", f"{counted(sum(answer[key].values()), noun)} {fate}{whole}")
            causes = sorted(answer[key].items(), key=lambda item: -item[1])
            yield from table(((f"  {cause}", f"{count:,}") for cause, count in causes), 1)
    if answer["notices"]:
        yield from ("", f"notices{whole}")
        yield from (f"  {notice_line(notice)}" for notice in stored_notices(answer))


def _group_lines(
    head: Sequence[str], names: Sequence[Sequence[str]], groups: list[Answer], whole: Answer
) -> Iterator[str]:
    """A table with a row for each group. `head` are the titles of the cells in each of `names`."""
    named = [*zip(names, groups, strict=True)]
    if len(groups) > 1:
        named.append((("total", "")[: len(head)], whole))
    rows = [
        (
            *own,
            *(f"{group[name]:,}" for name in ("samples", "tokens")),
            *(f"{group[name]:.1%}" for name in ("text_loss_share", "visual_loss_share")),
            f"{group['images']:,}",
            format_size(group["bytes"]),
        )
        for own, group in named
    ]
    figures = ("samples", "tokens", "text loss", "image loss", "images", "size")
    return table([(*head, *figures), *rows], len(head))


def _histogram_lines(title: str, spread: Answer) -> Iterator[str]:
    yield ""
    yield f"{title}: " + ", ".join(f"{name} {spread[name]:,}" for name in PERCENTILES)
    bins = spread["histogram"]
    most = max(entry["samples"] for entry in bins)
    rows = [(f"  {b['start']:,} to {b['end'] - 1:,}", f"{b['samples']:,}") for b in bins]
    for line, entry in zip(table(rows, 0), bins, strict=True):
        yield f"{line}  {'█' * math.ceil(_BAR_WIDTH * entry['samples'] / most)}".rstrip()
