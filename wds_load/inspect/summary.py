"""What is this? Counts, lengths, loss, settings, rejects and notices.

It reads the indexes and no shard.
"""

import argparse
import dataclasses
import json
import math
import shlex
from collections.abc import Iterator, Mapping

import numpy as np

from wds_load.format.manifest import SPLITS
from wds_load.format.sample import SAMPLE_KINDS
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.statistics import (
    PERCENTILES,
    measure,
    notice_line,
    occurrences,
    percentiles,
    stored_notices,
)
from wds_load.inspect.output import Answer, emit
from wds_load.inspect.target import Inspected, add_selection_flags, open_target
from wds_load.storage import redact
from wds_load.terminal import counted, format_size, table

EXAMPLES = ("summary s3://bucket/cot", "summary cot --split validation --json")

_TOTALS = ("tokens", "text_targets", "visual_targets", "images", "positions", "bytes")
_BAR = 40


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_selection_flags(parser)


def run(flags: argparse.Namespace) -> None:
    target = open_target(flags.dataset)
    empty = target.manifest and not target.manifest.shards
    emit(flags, describe(target) if empty else summarise(target, flags), _lines)


def describe(target: Inspected) -> Answer:
    """The part of the summary that comes from the manifest alone."""
    manifest, units = target.manifest, target.units
    rejects = manifest.statistics.get("rejects") if manifest else None
    rejects = rejects if isinstance(rejects, dict) else {}
    return {
        "url": target.url,
        "state": target.state,
        "units": units and {"done": units[0], "total": units[1]},
        "model": manifest and manifest.model,
        "vocab_size": manifest and manifest.tokenizer.vocab_size,
        "vision": manifest and dataclasses.asdict(manifest.vision),
        "layout": manifest.layout if manifest else {},
        "settings": manifest.settings if manifest else {},
        "rejects": {cause: count for cause, count in rejects.items() if type(count) is int},
        "notices": [
            *map(dataclasses.asdict, stored_notices(manifest.statistics if manifest else {}))
        ],
        "samples": 0,
    }


def summarise(target: Inspected, flags: argparse.Namespace, bins: int = 12) -> Answer:
    rows = target.select(flags)
    catalog, counts = target.catalog, target.catalog.counts
    groups = _groups(catalog, rows)
    totals = {name: sum(g[name] for g in groups) for name in ("samples", "shards", *_TOTALS)}
    lengths = measure("length", lambda name: counts.column(name, rows))
    kinds = np.bincount(counts.column("kind", rows)).tolist()
    return describe(target) | {
        "selection": selection_of(flags),
        **totals,
        **_shares(totals),
        "kinds": {SAMPLE_KINDS[kind]: count for kind, count in enumerate(kinds) if count},
        "splits": _samples_by(groups, "split"),
        "tasks": _samples_by(groups, "task"),
        "groups": groups,
        "lengths": _distribution(occurrences(lengths), bins),
        "image_positions": _distribution(occurrences(counts.column("positions", rows)), bins),
    }


def selection_of(flags: argparse.Namespace) -> str:
    """The flags that choose samples, as they could be typed. Empty if all samples are meant."""
    subset = [redact(flags.subset).rpartition("/")[2]] if flags.subset else []
    given = {"task": flags.task, "split": flags.split, "subset": subset}
    return " ".join(f"--{name} {shlex.quote(v)}" for name in given for v in given[name] or ())


def _groups(catalog: Catalog, rows: Ints) -> list[Answer]:
    """One entry for each split of each task."""
    edges = np.searchsorted(rows, catalog.shard_starts)
    filled = np.flatnonzero(np.diff(edges))

    def by_shard(name: str) -> Ints:
        values = measure(name, lambda column: catalog.counts.column(column, rows))
        return np.asarray(np.add.reduceat(values, edges[filled]))

    sums = {name: by_shard(name) for name in _TOTALS}
    sums |= {"samples": np.diff(edges)[filled], "shards": np.ones_like(filled)}
    places: dict[tuple[str, int], list[int]] = {}
    for place, number in enumerate(filled.tolist()):
        shard = catalog.shards[number]
        places.setdefault((shard.task, SPLITS.index(shard.split)), []).append(place)
    groups = []
    for (task, split), own in sorted(places.items()):
        totals = {name: int(values[own].sum()) for name, values in sums.items()}
        groups.append({"task": task, "split": SPLITS[split], **totals, **_shares(totals)})
    return groups


def _shares(totals: dict[str, int]) -> dict[str, float]:
    tokens = max(1, totals["tokens"])
    return {
        "text_loss_share": totals["text_targets"] / tokens,
        "visual_loss_share": totals["visual_targets"] / tokens,
    }


def _samples_by(groups: list[Answer], key: str) -> dict[str, int]:
    found: dict[str, int] = {}
    for group in groups:
        found[group[key]] = found.get(group[key], 0) + group["samples"]
    return found


def _distribution(counts: Mapping[int, int], bins: int) -> Answer:
    """Percentiles, and about that many bins of a round width, of values that occur that often.

    Far outliers would flatten the rest, so they share a last bin that is marked as `beyond`.
    """
    values, weights = np.array(sorted(counts.items())).T
    total = int(weights.sum())
    # Rounded down, so that even among a few samples the longest can be an outlier.
    usual = values[np.searchsorted(np.cumsum(weights), total * 99 // 100)]
    top = int(values[values <= 2 * usual][-1])
    least = max(1, (top - values[0] + 1) / bins)
    power = 10 ** math.floor(math.log10(least))
    width = next(step * power for step in (1, 2, 5, 10) if step * power >= least)
    first, last = int(values[0]) // width, top // width
    filled = np.bincount(np.minimum(values // width, last + 1) - first, weights).tolist()
    histogram: list[Answer] = [
        {"start": bin * width, "end": (bin + 1) * width, "samples": int(count)}
        for bin, count in enumerate(filled, first)
    ]
    if len(far := values[values // width > last]):
        histogram[-1] |= {"start": int(far[0]), "end": int(far[-1]) + 1, "beyond": True}
    mean = int(values @ weights) / total
    return percentiles(counts) | {"mean": mean, "histogram": histogram}


def _lines(answer: Answer) -> Iterator[str]:
    state = {"finished": "a dataset", "tar": "one shard", "unfinished": "an UNFINISHED build"}
    units = answer["units"]
    progress = f", {units['done']:,} of {counted(units['total'], 'unit')} done" if units else ""
    yield f"{answer['url']}: {state[answer['state']]}{progress}"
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
    if answer["samples"]:
        yield ""
        yield from _group_lines(answer)
        yield from _histogram_lines("tokens a sample", answer["lengths"])
        if answer["positions"]:
            yield from _histogram_lines("image positions a sample", answer["image_positions"])
    for title in ("layout", "settings"):
        if answer[title]:
            yield from ("", title)
            items = answer[title].items()
            yield from table(((f"  {k}", json.dumps(v, ensure_ascii=False)) for k, v in items), 2)
    if answer["rejects"]:
        yield from ("", f"{counted(sum(answer['rejects'].values()), 'row')} rejected")
        causes = sorted(answer["rejects"].items(), key=lambda item: -item[1])
        yield from table(((f"  {cause}", f"{count:,}") for cause, count in causes), 1)
    if answer["notices"]:
        yield from ("", "notices")
        yield from (f"  {notice_line(notice)}" for notice in stored_notices(answer))


def _group_lines(answer: Answer) -> Iterator[str]:
    head = ("task", "split", "samples", "tokens", "text loss", "image loss", "images", "size")
    groups: list[Answer] = answer["groups"]
    total: list[Answer] = [answer | {"task": "total", "split": ""}] if len(groups) > 1 else []
    rows = [
        (
            *(group[name] for name in ("task", "split")),
            *(f"{group[name]:,}" for name in ("samples", "tokens")),
            *(f"{group[name]:.1%}" for name in ("text_loss_share", "visual_loss_share")),
            f"{group['images']:,}",
            format_size(group["bytes"]),
        )
        for group in groups + total
    ]
    return table([head, *rows], 2)


def _histogram_lines(title: str, spread: Answer) -> Iterator[str]:
    yield ""
    yield f"{title}: " + ", ".join(f"{name} {spread[name]:,}" for name in PERCENTILES)
    bins = spread["histogram"]
    most = max(entry["samples"] for entry in bins)
    rows = [(f"  {b['start']:,} to {b['end'] - 1:,}", f"{b['samples']:,}") for b in bins]
    for line, entry in zip(table(rows, 0), bins, strict=True):
        yield f"{line}  {'█' * math.ceil(_BAR * entry['samples'] / most)}".rstrip()
