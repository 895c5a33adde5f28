"""What exactly will the model see? One sample, decoded from its ids.

Each line has the place of its stretch's first token, then `loss`, `codes` (a generated image) or
`-` (no loss). After | comes decoded text, with ↵ for a newline; after # an image or bare ids; and
after " text that spells a control token without being one.
"""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints, Span
from wds_load.inspect.rendering import (
    Segment,
    identity_fields,
    segments_of,
    sequence_fields,
    within,
)
from wds_load.inspect.target import Inspected, add_selection_flags, open_target
from wds_load.layout.vocabulary import Vocabulary
from wds_load.reading.samples import read_samples
from wds_load.terminal import Answer, counted, printable, tracked

EXAMPLES = (
    "show cot 5d41402abc4b2a76b9719d91",
    "show cot --file train-00000.parquet --row 17",
    "show cot --split validation --position 3 --json",
)

_STYLES = {"loss": "32", "codes": "35", "-": "2", "title": "1"}
# A transition's spans may each cover the whole sample, so their text is bounded by its length.
_TEXT_PER_TOKEN = 4

# A line's style, and its text before escaping.
Line = tuple[str, str]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sample_id", nargs="?", metavar="SAMPLE_ID", help="default: the first sample")
    add("--row", type=int, metavar="N", help="the sample made from this source row, from 0")
    add(
        "--row-id",
        metavar="ID",
        help="the sample whose source row had this id or pid; samples are read until it is found",
    )
    add("--file", help="only samples from this source file: its path, or the end of its path")
    add(
        "--position",
        type=int,
        metavar="N",
        help="the sample at this place among those chosen, from 0; -1 is the last",
    )
    add("--color", choices=("auto", "always", "never"), default="auto", help="default: auto")
    add_selection_flags(parser)


def run(flags: argparse.Namespace) -> None:
    target = open_target(flags.dataset)
    (sample,) = target.samples(_find(target, flags))
    vocabulary = target.vocabulary
    if flags.json:
        rejected = None if sample.rejected is None else _fields(sample.rejected, vocabulary)
        answer = identity_fields(sample) | _fields(sample, vocabulary)
        print(json.dumps(answer | {"decoded": vocabulary is not None, "rejected": rejected}))
        return
    automatic = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    coloured = flags.color == "always" or (flags.color == "auto" and automatic)
    for style, text in _lines(sample, vocabulary):
        safe = printable(text)
        print(f"\x1b[{_STYLES[style]}m{safe}\x1b[0m" if coloured and style else safe)


def _find(target: Inspected, flags: argparse.Namespace) -> Ints:
    """The row of the sample that the flags name, as an array of one."""
    catalog = target.catalog
    rows = target.select(flags).rows
    asked = []
    if flags.sample_id is not None:
        asked.append(f"with the id {flags.sample_id!r}")
        found, matches = catalog.find([flags.sample_id])
        rows = rows[np.isin(rows, found[matches > 0])]
    if flags.file is not None:
        asked.append(f"from the file {flags.file!r}")
        files = list(enumerate(catalog.keys.files))
        named = [i for i, file in files if file == flags.file]
        named = named or [i for i, file in files if file.endswith(f"/{flags.file}")]
        rows = rows[np.isin(catalog.keys.column("file", rows), named)]
    if flags.row is not None:
        asked.append(f"from row {flags.row}")
        rows = rows[catalog.keys.column("row", rows) == flags.row]
    if flags.row_id is not None:
        asked.append(f"whose row has the id or pid {flags.row_id!r}")
        rows = _with_row_id(target, rows, flags.row_id, flags.position or 0)
    if not len(rows):
        hint = "; to choose by number, use --position" if (flags.sample_id or "").isdigit() else ""
        raise DatasetError(f"{target.url} has no sample {' '.join(asked)}{hint}")
    if flags.row is not None and flags.position is None and len(rows) > 1:
        files_of_rows = np.unique(catalog.keys.column("file", rows))[:5].tolist()
        names = ", ".join(repr(catalog.keys.files[number]) for number in files_of_rows)
        raise DatasetError(
            f"{len(rows)} samples are from row {flags.row} of a file, such as {names}: "
            "choose one with --file, --task or --position"
        )
    position = flags.position or 0
    if not -len(rows) <= position < len(rows):
        raise DatasetError(f"--position is {position}: choose from 0 to {len(rows) - 1}")
    return rows[[position]]


def _with_row_id(target: Inspected, rows: Ints, wanted: str, position: int) -> Ints:
    """The matches, up to the one at `position`. No index has rows' own ids, so samples are read."""
    samples = tracked(read_samples(target.catalog, rows), len(rows), "samples")
    ids = ((sample.source.get("id"), sample.source.get("pid")) for sample in samples)
    matches = (place for place, own in enumerate(ids) if wanted in own)
    return rows[[*islice(matches, position + 1 if position >= 0 else None)]]


def _fields(sample: Sample, vocabulary: Vocabulary | None) -> Answer:
    fields = sequence_fields(sample)
    segments = list(segments_of(sample, vocabulary))
    for event, texts in zip(fields["transitions"], _texts(sample, segments), strict=True):
        event["source_text"], event["target_text"] = texts
    return fields | {"segments": [dataclasses.asdict(segment) for segment in segments]}


def _texts(sample: Sample, segments: Sequence[Segment]) -> Iterator[tuple[list[str], list[str]]]:
    """For each transition, the text of each of its source spans and of each of its targets."""
    left = _TEXT_PER_TOKEN * len(sample)

    def text(span: Span) -> str:
        nonlocal left
        left -= span.length
        if left < 0:
            raise DatasetError(f"sample {sample.sample_id} is damaged: its transitions overlap")
        pieces = (segments[place] for place in within(segments, span))
        return "".join(_note(sample, s) if s.kind in ("image", "ids") else s.text for s in pieces)

    for event in sample.transitions:
        yield [*map(text, event.source_sequence_spans)], [*map(text, event.target_sequence_spans)]


def _note(sample: Sample, segment: Segment) -> str:
    """What stands for a segment that has no text: an image, or bare ids."""
    if segment.image is None:
        return f"[ids {segment.text}]"
    image = sample.images[segment.image]
    width, height = image.grid.size
    # A model may put markers between an image's tiles or rows.
    length = segment.end - segment.start
    part = f"{length:,} of its " if length < image.positions else ""
    return (
        f"[{'generated' if image.generated else 'given'} image {segment.image}: "
        f"{width}x{height}, {part}{counted(image.positions, 'position')}]"
    )


def _lines(sample: Sample, vocabulary: Vocabulary | None) -> Iterator[Line]:
    yield "title", f"sample {sample.sample_id}"
    yield "", f"task {sample.task}, split {sample.split}, kind {sample.kind}"
    yield "", ", ".join(f"{name} {value}" for name, value in sample.source.items())
    for name, value in sample.columns.items():
        yield "", f"column {name}: {json.dumps(value, ensure_ascii=False)}"
    if vocabulary is None:
        yield "", "with no tokenizer: the text is the source row's, and the rest is shown as ids"
    names = [""] if sample.rejected is None else ["chosen: ", "rejected: "]
    for name, side in zip(names, sample.sequences, strict=True):
        yield "", ""
        yield "title", name + _totals(side)
        segments = list(segments_of(side, vocabulary))
        yield from _token_lines(side, segments, vocabulary)
        yield from _transition_lines(side, segments)
    if captions := [part.text for part in sample.parts if part.kind == "caption"]:
        yield from (("", ""), ("title", counted(len(captions), "caption")))
        for number, caption in enumerate(captions):
            yield from _wrapped("", f"{number:>6}", "|", caption)


def _totals(sample: Sample) -> str:
    text = sum(span.length for span in sample.loss_spans)
    drawn = sum(image.positions for image in sample.images if image.generated)
    cut = f"; {sample.truncated_tokens:,} more were cut off" if sample.truncated_tokens else ""
    return (
        f"{counted(len(sample), 'token')}: {sample.prefix_length:,} of prefix, "
        f"{text:,} with text loss, {drawn:,} of generated images{cut}"
    )


def _token_lines(
    sample: Sample, segments: Sequence[Segment], vocabulary: Vocabulary | None
) -> Iterator[Line]:
    tokens = list(vocabulary.added) if vocabulary else []

    def margin(segment: Segment) -> tuple[str, str, int]:
        """A segment's mark and sign, and a number that keeps a note on a line of its own."""
        if segment.loss:
            mark = "loss"
        elif segment.image is not None and sample.images[segment.image].generated:
            mark = "codes"
        else:
            mark = "-"
        if segment.kind in ("image", "ids"):
            return mark, "#", segment.start
        spells_a_token = segment.kind == "text" and any(token in segment.text for token in tokens)
        return mark, '"' if spells_a_token else "|", 0

    signs = set()
    for (mark, sign, _), alike in groupby(segments, margin):
        run = list(alike)
        text = _note(sample, run[0]) if sign == "#" else "".join(s.text for s in run)
        yield from _wrapped(mark, f"{run[0].start:>6} {mark:<5}", sign, text, f"{'':6} {mark:<5}")
        signs.add(sign)
    if '"' in signs:
        yield "", 'A line marked " is ordinary text, though it spells a control token.'


def _transition_lines(sample: Sample, segments: Sequence[Segment]) -> Iterator[Line]:
    for event, texts in zip(sample.transitions, _texts(sample, segments), strict=True):
        steps = counted(event.target_steps, "target step")
        yield from (("", ""), ("title", f"transition {event.index}: {event.direction}, {steps}"))
        ends = (event.source_sequence_spans, event.target_sequence_spans)
        for name, spans, own in zip(("source", "target"), ends, texts, strict=True):
            for span, text in zip(spans, own, strict=True):
                yield from _wrapped("", f"  {name} {f'[{span.start}, {span.end})':<14}", "|", text)


def _wrapped(style: str, first: str, sign: str, text: str, later: str = "") -> Iterator[Line]:
    """A text's lines, the first after the margin `first` and the others after `later`.

    Every line has a margin and the sign, so that no text can pass for a line of ours.
    """
    lines = text.replace("\n", "↵\n").removesuffix("\n").split("\n")
    for number, line in enumerate(lines):
        yield style, f"{later.ljust(len(first)) if number else first} {sign} {line}"
