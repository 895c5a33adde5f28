"""A sample's card: what `card.js` draws, in the report's gallery and in a notebook.

Every list and text has a limit, and the card says what each limit left out.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from wds_load.format.manifest import Manifest
from wds_load.format.sample import Sample
from wds_load.inspect.output import Answer
from wds_load.inspect.report.document import embedded, shortened
from wds_load.inspect.segments import Segment, segments_of, within
from wds_load.inspect.thumbnails import thumbnail
from wds_load.layout.vocabulary import Vocabulary
from wds_load.terminal import counted

MAX_CAPTIONS = 10
MAX_CAPTION_CHARACTERS = 5000
MAX_COLUMNS = 100
# Of one sequence.
MAX_SEGMENTS = 2000
MAX_CHARACTERS = 100_000
MAX_PICTURES = 12
MAX_TRANSITIONS = 40


def cards_of(
    samples: Iterable[Sample],
    count: int,
    room: int,
    manifest: Manifest | None,
    vocabulary: Vocabulary | None,
) -> Iterator[Answer]:
    """The cards of the first of `count` samples that fit in `room` bytes.

    Pictures are as large as an equal share of the room that is left allows.
    """
    for done, sample in enumerate(samples):
        card = _card(sample, manifest, vocabulary, room // (count - done))
        if (room := room - len(embedded(card)) - len(", ")) < 0:
            return
        yield card


def _card(
    sample: Sample, manifest: Manifest | None, vocabulary: Vocabulary | None, share: int
) -> Answer:
    captions = [part.text for part in sample.parts if part.kind == "caption"]
    columns, sides = sample.columns, sample.sequences
    card: Answer = {
        "id": sample.sample_id,
        "task": shortened(sample.task),
        "split": sample.split,
        "kind": sample.kind,
        "source": {name: shortened(str(value)) for name, value in sample.source.items()},
        "columns": [
            (shortened(name), shortened(json.dumps(value, ensure_ascii=False, default=repr)))
            for name, value in islice(columns.items(), MAX_COLUMNS)
        ],
        "captions": [shortened(text, MAX_CAPTION_CHARACTERS) for text in captions[:MAX_CAPTIONS]],
        "sequences": [_sequence(side, vocabulary) for side in sides],
        "notes": _left_out(caption=len(captions) - MAX_CAPTIONS, column=len(columns) - MAX_COLUMNS),
    }
    pictures = [
        (side, entry)
        for side, sequence in zip(sides, card["sequences"], strict=True)
        for entry in sequence["segments"]
        if "picture" in entry
    ]
    # Base64 takes four bytes for three.
    each = (share - len(embedded(card))) * 3 // 4 // max(1, len(pictures))
    for side, entry in pictures:
        data = thumbnail(side, entry["image"], manifest, each)
        entry["picture"] = data and base64.b64encode(data).decode()
        entry["from_codes"] = not side.image_bytes
    return card


def _sequence(sample: Sample, vocabulary: Vocabulary | None) -> Answer:
    segments: list[Segment] = []
    shown: list[Answer] = []
    begun: set[int] = set()
    room, cut = MAX_CHARACTERS, 0
    for segment in islice(segments_of(sample, vocabulary), MAX_SEGMENTS):
        entry: Answer = {"kind": segment.kind, "loss": segment.loss}
        entry["span"] = segment.start, segment.end
        if segment.image is None:
            entry["text"] = shortened(segment.text[:room], MAX_CHARACTERS, "\n\t")
            cut, room = len(segment.text) - room, room - len(segment.text)
        else:
            entry |= _image_run(sample, segment.image, begun)
        segments.append(segment)
        shown.append(entry)
        if room <= 0:
            break
    transitions = [*islice(_transitions(sample, segments), MAX_TRANSITIONS)]
    notes = _left_out(
        character=cut,
        token=len(sample) - (segments[-1].end if segments else 0),
        picture=len(sample.images) - min(len(begun), MAX_PICTURES),
        transition=len(sample.transitions) - len(transitions),
    )
    if sample.truncated_tokens:
        lost = counted(sample.truncated_tokens, "token")
        notes.append(f"Truncated: the build cut {lost} off the end.")
    return {"tokens": len(sample), "segments": shown, "transitions": transitions, "notes": notes}


def _image_run(sample: Sample, number: int, begun: set[int]) -> Answer:
    """A model may put markers between an image's tiles or rows. The first run has the picture."""
    image = sample.images[number]
    entry: Answer = {"image": number, "generated": image.generated}
    if number in begun:
        return entry | {"kind": "run"}
    begun.add(number)
    entry |= {"size": image.grid.size, "positions": image.positions}
    return entry | ({"picture": None} if len(begun) <= MAX_PICTURES else {})


def _transitions(sample: Sample, segments: Sequence[Segment]) -> Iterator[Answer]:
    """Those whose target is among the segments, with the places of their source and target."""
    for event in sample.transitions:
        source, target = (
            sorted({place for span in spans[:MAX_SEGMENTS] for place in within(segments, span)})
            for spans in (event.source_sequence_spans, event.target_sequence_spans)
        )
        if target:
            ends = {"source": source, "target": target}
            yield {"index": event.index, "direction": event.direction, **ends}


def _left_out(**counts: int) -> list[str]:
    named = [counted(count, f"more {noun}") for noun, count in counts.items() if count > 0]
    return [f"Not shown here: {', '.join(named)}."] if named else []
