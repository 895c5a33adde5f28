"""The arrays that batches are made of, sliced from many stored records at once.

Decoding a record takes longer than all the rest of loading a short sample, so a loader does that
only if the sample itself is asked for. `encode_sample` lays every tar member out like this, and a
record's *header* is all of that but the codes and the padding:

    tar header | version, id | input_ids | loss_spans | rejected | other keys | codes | padding

Each of the three arrays follows its *prefix*: its key, a type byte, and four bytes of length.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgpack
import msgspec
import numpy as np
from numpy.typing import NDArray

from wds_load.format import RECORD_VERSION
from wds_load.format.manifest import CodeSpec
from wds_load.format.record import ARRAY_PREFIXES, decode_record
from wds_load.format.sample import Sample
from wds_load.format.spans import INT32, Ints
from wds_load.format.tar import BLOCK


class _Pattern:
    """A run of msgpack bytes as a numpy record: constant `bytes`, and values of a named type."""

    def __init__(self, **fields: bytes | str) -> None:
        self.constants = {name: own for name, own in fields.items() if isinstance(own, bytes)}
        types = fields | {name: f"V{len(own)}" for name, own in self.constants.items()}
        self.dtype = np.dtype(list(types.items()))
        self.size = self.dtype.itemsize


_ID_DIGITS = 24
_LENGTH_BYTES = 4
# msgpack's type bytes: a map whose number of keys follows in 16 bits, and a text of 24 bytes.
_MAP_16 = b"\xde"
_ID_TEXT = b"\xb8"

# A record from its first byte up to its tokens.
_OPENING = _Pattern(
    map=_MAP_16,
    keys=">u2",
    version_key=msgpack.packb("version"),
    version="u1",
    id_key=msgpack.packb("id") + _ID_TEXT,
    id=f"V{_ID_DIGITS}",
    tokens_key=ARRAY_PREFIXES["input_ids"],
    token_bytes=">u4",
)
_ID_START = _OPENING.size - _LENGTH_BYTES - len(ARRAY_PREFIXES["input_ids"]) - _ID_DIGITS
_LOSS_PREFIX = _Pattern(key=ARRAY_PREFIXES["loss_spans"], loss_bytes=">u4")
_NOT_A_PAIR = _Pattern(entry=msgpack.packb("rejected") + msgpack.packb([]))
_CODES_PREFIX = _Pattern(key=ARRAY_PREFIXES["codes"], code_bytes=">u4")
_SPAN = _Pattern(span="V8")
# Unsigned, so that a damaged number is too large and never an index from the end.
_SPAN_EDGE = np.dtype("<u4")
_MAP_HEADER = np.dtype([("map", "V1"), ("keys", ">u2")])
# `version`, `id`, `input_ids` and `loss_spans` at a record's start, and `codes` at its end.
_SLICED_KEYS = 5


class ImageTables(NamedTuple):
    """For each sample, three of its tables as they are stored, and its number of codes."""

    images: list[bytes]
    image_spans: list[bytes]
    transitions: list[bytes]
    positions: Ints


class _TableFields(msgspec.Struct, gc=False):
    """Those tables in a record. msgspec passes over its other keys, and allocates nothing."""

    images: bytes
    transitions: bytes
    image_spans: bytes = b""


_TABLE_DECODER = msgspec.msgpack.Decoder(list[_TableFields])


@dataclass(frozen=True)
class BatchArrays:
    """The samples of some consecutive batches, as flat arrays.

    Nothing of batch `b` may be used until `codes(b)` has returned: that may be what checks it.
    """

    #: `[batches + 1]`. Batch `b` is the samples from `bounds[b]` up to `bounds[b + 1]`.
    bounds: list[int]
    ids: list[str]
    #: `[samples]`: each one's number of tokens.
    lengths: Ints
    #: Holds the tokens as int32, and `[samples]`: the byte at which each one's begin. Those are in
    #: order, and a whole number of tokens apart.
    data: memoryview
    token_starts: Ints
    #: `[samples]`: each one's number of loss spans.
    span_counts: Ints
    #: `[span_counts.sum(), 2]`: start and end, counted within the sample.
    loss_spans: NDArray[np.uint32]
    #: Gives a batch's packed codes, `[positions, *code_spec.packed_shape]`, from its number.
    codes: Callable[[int], NDArray[Any]]
    code_spec: CodeSpec
    pad_id: int
    #: Decodes a batch's samples, given its number and its codes.
    samples: Callable[[int, NDArray[Any]], list[Sample]]
    #: May raise `ValueError`, for damage in a batch that `codes` has not checked yet.
    tables: Callable[[], ImageTables]


@dataclass(frozen=True)
class RecordHeaders:
    """Records without their codes, in one buffer. Header `i` is `data[starts[i]:ends[i]]`."""

    data: memoryview
    starts: Ints
    ends: Ints
    #: As in `BatchArrays`.
    bounds: list[int]
    #: `[samples]`: each one's number of codes, from the index.
    positions: Ints

    def arrays(
        self, codes: Callable[[int], NDArray[Any]], code_spec: CodeSpec, pad_id: int
    ) -> BatchArrays | None:
        """Their arrays, or `None` if one is a pair or is not laid out as `encode_sample` does."""
        try:
            openings = self._read(self.starts + BLOCK, _OPENING)
            ids = list(map(bytes.decode, openings["id"].tolist()))
            token_bytes = openings["token_bytes"].astype(np.int64)
            token_starts = self.starts + (BLOCK + _OPENING.size)
            token_ends = token_starts + token_bytes
            loss_bytes = self._read(token_ends, _LOSS_PREFIX)["loss_bytes"].astype(np.int64)
            loss_ends = token_ends + _LOSS_PREFIX.size + loss_bytes
            self._read(loss_ends, _NOT_A_PAIR)
            self._read(self.ends - _CODES_PREFIX.size, _CODES_PREFIX)
        except (ValueError, IndexError):
            return None
        versions = openings["version"]
        if versions.min() < 1 or versions.max() > RECORD_VERSION:
            return None
        lengths, stray_token_bytes = np.divmod(token_bytes, INT32.itemsize)
        span_counts, stray_loss_bytes = np.divmod(loss_bytes, _SPAN.size)
        if np.count_nonzero(stray_token_bytes | stray_loss_bytes | (loss_ends > self.ends)):
            return None

        # Where each span would start if all lay end to end, moved to where its record's do.
        span_starts = (loss_ends - loss_bytes.cumsum()).repeat(span_counts)
        span_starts += np.arange(0, _SPAN.size * len(span_starts), _SPAN.size)
        loss_spans = self._read(span_starts, _SPAN).view(_SPAN_EDGE).reshape(-1, 2)
        return BatchArrays(
            bounds=self.bounds,
            ids=ids,
            lengths=lengths,
            data=self.data,
            token_starts=token_starts,
            span_counts=span_counts,
            loss_spans=loss_spans,
            codes=codes,
            code_spec=code_spec,
            pad_id=pad_id,
            samples=self._decode_samples,
            tables=partial(self._decode_tables, loss_ends, openings["keys"]),
        )

    def _read(self, offsets: Ints, pattern: _Pattern) -> NDArray[Any]:
        """The pattern's fields at each of those bytes. A `ValueError` if a constant differs."""
        # An item starts at every byte of this view, so one indexing gathers them all.
        count = len(self.data) - pattern.size + 1
        windows = np.ndarray(count, (np.void, pattern.size), self.data, strides=(1,))
        found = windows[offsets].view(pattern.dtype)
        for name, constant in pattern.constants.items():
            if found[name].tobytes() != constant * len(offsets):
                raise ValueError(name)
        return found

    def _decode_tables(self, loss_ends: Ints, key_counts: Ints) -> ImageTables:
        """Decode what lies between each record's loss spans and its codes, all in one call.

        For that, each such stretch gets a map's header, and all are joined into a msgpack list.
        """
        count = len(key_counts)
        headers = np.empty(count, _MAP_HEADER)
        headers["map"] = _MAP_16
        headers["keys"] = key_counts - _SLICED_KEYS
        pieces: list[Any] = [None] * (1 + 2 * count)
        pieces[0] = msgpack.Packer().pack_array_header(count)
        pieces[1::2] = headers.view("V3").tolist()
        pieces[2::2] = slices_of(self.data, loss_ends, self.ends - _CODES_PREFIX.size)
        try:
            records = _TABLE_DECODER.decode(b"".join(pieces))
        except (RecursionError, msgspec.DecodeError) as error:
            raise ValueError(error) from None
        return ImageTables(
            images=[record.images for record in records],
            image_spans=[record.image_spans for record in records],
            transitions=[record.transitions for record in records],
            positions=self.positions,
        )

    def _decode_samples(self, batch: int, batch_codes: NDArray[Any]) -> list[Sample]:
        """Decode a batch's samples. Their codes, most of their bytes, are views of the batch's."""
        own = slice(self.bounds[batch], self.bounds[batch + 1])
        data = self.data
        codes = batch_codes.reshape(-1).view(np.uint8).data.toreadonly()
        samples = []
        for start, end in zip(self.starts[own].tolist(), self.ends[own].tolist(), strict=True):
            # A header ends with the length of its codes. With 0 there, it is a whole map.
            length_start = end - _LENGTH_BYTES
            without_codes = b"".join((data[start + BLOCK : length_start], bytes(_LENGTH_BYTES)))
            sample_id = without_codes[_ID_START : _ID_START + _ID_DIGITS].decode()
            record = decode_record(without_codes, f"sample {sample_id}")
            code_bytes = int.from_bytes(data[length_start:end], "big")
            record["codes"] = codes[:code_bytes]
            codes = codes[code_bytes:]
            samples.append(Sample(record))
        return samples


def slices_of(data: memoryview, starts: Ints, ends: Ints) -> list[memoryview]:
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def arrays_of(samples: Sequence[Sample]) -> BatchArrays:
    """The arrays of one batch of samples that are already decoded."""
    spans = [sample.loss_spans for sample in samples]
    edges = [(span.start, span.end) for own in spans for span in own]
    lengths = np.array([len(sample) for sample in samples], np.int64)
    return BatchArrays(
        bounds=[0, len(samples)],
        ids=[sample.record["id"] for sample in samples],
        lengths=lengths,
        data=memoryview(b"".join(sample.stored_ids.data for sample in samples)),
        token_starts=(lengths.cumsum() - lengths) * INT32.itemsize,
        span_counts=np.array([len(own) for own in spans], np.int64),
        loss_spans=np.array(edges, _SPAN_EDGE).reshape(-1, 2),
        codes=lambda _: np.concatenate([sample.visual_codes_packed for sample in samples]),
        code_spec=samples[0].code_spec,
        pad_id=samples[0].record["pad_id"],
        samples=lambda *_: list(samples),
        tables=partial(tables_of, list(samples)),
    )


def tables_of(samples: Sequence[Sample]) -> ImageTables:
    return ImageTables(
        images=[sample.record["images"] for sample in samples],
        image_spans=[sample.record["image_spans"] for sample in samples],
        transitions=[sample.record["transitions"] for sample in samples],
        positions=np.array([sample.positions for sample in samples], np.int64),
    )
