"""A sample as plain JSON, the same in `show --json` and in `export`."""

from collections.abc import Iterable

from wds_load.format.sample import Sample
from wds_load.format.spans import Span
from wds_load.inspect.output import Answer


def identity_fields(sample: Sample) -> Answer:
    return {
        "sample_id": sample.sample_id,
        "task": sample.task,
        "split": sample.split,
        "kind": sample.kind,
        "source": dict(sample.source),
        "columns": sample.columns,
    }


def sequence_fields(sample: Sample) -> Answer:
    """What differs between the two sequences of a preference pair. A span is `[start, end]`."""
    return {
        "prefix_length": sample.prefix_length,
        "truncated_tokens": sample.truncated_tokens,
        "input_ids": sample.input_ids.tolist(),
        "labels": sample.labels.tolist(),
        "loss_spans": _pairs(sample.loss_spans),
        "image_grid_thw": sample.image_grid_thw.tolist(),
        "images": image_fields(sample),
        "parts": [
            {"turn": p.turn, "role": p.role, "kind": p.kind, "span": _pair(p.span), "text": p.text}
            for p in sample.parts
        ],
        "transitions": [
            {
                "index": event.index,
                "direction": event.direction,
                "source_sequence_spans": _pairs(event.source_sequence_spans),
                "target_sequence_spans": _pairs(event.target_sequence_spans),
                "target_visual_spans": _pairs(event.target_visual_spans),
                "target_steps": event.target_steps,
            }
            for event in sample.transitions
        ],
    }


def image_fields(sample: Sample) -> list[Answer]:
    return [
        {
            "generated": image.generated,
            "width": image.grid.size[0],
            "height": image.grid.size[1],
            "positions": image.positions,
            "span": _pair(image.span),
            "spans": _pairs(image.spans),
            "code_span": _pair(image.code_span),
        }
        for image in sample.images
    ]


def _pair(span: Span) -> list[int]:
    return [span.start, span.end]


def _pairs(spans: Iterable[Span]) -> list[list[int]]:
    return [_pair(span) for span in spans]
