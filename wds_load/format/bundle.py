"""The samples of one batch, as the arrays that it is made of.

A stored sample ends with its codes. A loader reads those straight to their place in the batch, and
keeps the *front*: the member up to there. The other arrays are slices of the front, which is
decoded only if the batch's samples are asked for.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from wds_load.format import FORMAT_VERSION
from wds_load.format.codes import CodeSpec
from wds_load.format.encoding import LEADS, decode_record
from wds_load.format.record import FIELDS
from wds_load.format.sample import Sample
from wds_load.format.tar import BLOCK

_ID_DIGITS = 24
_TOKENS, _LOSS, _CODES = LEADS["input_ids"], LEADS["loss_spans"], LEADS["codes"]
_OPENING = (
    msgpack.Packer().pack_map_header(len(FIELDS))
    + b"".join(map(msgpack.packb, ("version", FORMAT_VERSION, "id", "0" * _ID_DIGITS)))
)[:-_ID_DIGITS]
_NO_PAIR = msgpack.packb("rejected") + msgpack.packb([])
_HEAD = struct.Struct(f">{BLOCK}x{len(_OPENING)}s{_ID_DIGITS}s{len(_TOKENS)}sI")
_LOSS_HEAD = struct.Struct(f">{len(_LOSS)}sI")


@dataclass(slots=True)
class Bundle:
    """`tokens` and `loss_spans` are each sample's as stored. `codes` are all of theirs, joined."""

    ids: list[str]
    tokens: list[bytes]
    loss_spans: list[bytes]
    codes: NDArray[Any]
    code_spec: CodeSpec
    pad_id: int
    samples: Callable[[], list[Sample]]


def bundle_samples(samples: Sequence[Sample]) -> Bundle:
    ids, tokens, loss_spans = (
        [sample._record[key] for sample in samples] for key in ("id", "input_ids", "loss_spans")
    )
    codes = np.concatenate([sample.visual_codes_packed for sample in samples])
    spec, pad_id = samples[0]._code_spec, samples[0]._record["pad_id"]
    return Bundle(ids, tokens, loss_spans, codes, spec, pad_id, partial(list, samples))


def bundle_fronts(
    fronts: list[bytes], codes: NDArray[Any], spec: CodeSpec, pad_id: int
) -> Bundle | None:
    """`None` if one is a preference pair, or is not written as `encode_sample` writes."""
    ids, tokens, loss_spans = [], [], []
    head, loss_head = _HEAD.unpack_from, _LOSS_HEAD.unpack_from
    tokens_start, loss_head_size = _HEAD.size, _LOSS_HEAD.size
    try:
        for front in fronts:
            opening, name, tokens_lead, size = head(front)
            tokens_end = tokens_start + size
            loss_lead, size = loss_head(front, tokens_end)
            loss_start = tokens_end + loss_head_size
            if not (
                opening == _OPENING
                and tokens_lead == _TOKENS
                and loss_lead == _LOSS
                and front.startswith(_NO_PAIR, loss_start + size)
                and front.endswith(_CODES, 0, -4)
            ):
                return None
            ids.append(name.decode())
            tokens.append(front[tokens_start:tokens_end])
            loss_spans.append(front[loss_start : loss_start + size])
    except (struct.error, UnicodeDecodeError):
        return None
    samples = partial(_decode, ids, fronts, codes)
    return Bundle(ids, tokens, loss_spans, codes, spec, pad_id, samples)


def _decode(ids: list[str], fronts: list[bytes], codes: NDArray[Any]) -> list[Sample]:
    """Their codes are views of the batch's, which saves a copy of most of a sample's bytes."""
    rest, samples = codes.reshape(-1).view(np.uint8).data.toreadonly(), []
    for name, front in zip(ids, fronts, strict=True):
        size = int.from_bytes(front[-4:], "big")
        record = decode_record(front[BLOCK:-4] + bytes(4), f"sample {name}")
        record["codes"], rest = rest[:size], rest[size:]
        samples.append(Sample(record))
    return samples
