"""The samples of some batches, as the arrays that those are made of.

A stored sample ends with its codes, and its *head* is its member up to there. A loader finds the
other arrays in many heads at once, and decodes a record only if its sample is asked for.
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
from wds_load.format.codes import CodeSpec
from wds_load.format.encoding import LEADS, decode_record
from wds_load.format.sample import Sample
from wds_load.format.spans import INT32, Ints
from wds_load.format.tar import BLOCK

_ID_DIGITS = 24
_TOKENS, _LOSS, _CODES = LEADS["input_ids"], LEADS["loss_spans"], LEADS["codes"]
# What msgpack puts before the number of a map's keys, and round the record's version.
_MAP, _VERSION, _ID = b"\xde", msgpack.packb("version"), msgpack.packb("id") + b"\xb8"
_NO_PAIR = msgpack.packb("rejected") + msgpack.packb([])
_OPENING = np.dtype(
    [
        ("map", "V1"),
        ("keys", ">u2"),
        ("before_version", f"V{len(_VERSION)}"),
        ("version", "u1"),
        ("before_id", f"V{len(_ID)}"),
        ("id", f"V{_ID_DIGITS}"),
        ("lead", f"V{len(_TOKENS)}"),
        ("size", ">u4"),
    ]
)
_ID_START = 4 + len(_VERSION) + len(_ID)
_EXPECTED = {"map": _MAP, "before_version": _VERSION, "before_id": _ID, "lead": _TOKENS}
_LOSS_LEAD, _CODES_LEAD = (
    np.dtype([("lead", f"V{len(lead)}"), ("size", ">u4")]) for lead in (_LOSS, _CODES)
)
_PAIR_LEAD = np.dtype([("lead", f"V{len(_NO_PAIR)}")])
# Unsigned, so that a damaged number is too large and never an index from the end.
_EDGE, _SPAN = np.dtype("<u4"), np.dtype("V8")
# The keys that lie in fixed places: four at a record's start, and `codes` at its end.
_FIXED_KEYS = 5


class Tables(NamedTuple):
    """Three of each sample's tables as they are stored, and the positions that it has codes for."""

    images: list[bytes]
    image_spans: list[bytes]
    transitions: list[bytes]
    positions: Ints


class _Middle(msgspec.Struct, gc=False):
    """What is needed of a record's other keys. msgspec passes over the rest, and makes nothing."""

    images: bytes
    transitions: bytes
    image_spans: bytes = b""


_MIDDLES = msgspec.msgpack.Decoder(list[_Middle])


@dataclass(frozen=True)
class Bundle:
    """Batch `b` is the samples `bounds[b]` to `bounds[b + 1]`.

    `tokens` and `loss_spans` are all of theirs end to end, `lengths` and `span_counts` of each.
    Nothing of a batch may be used until `codes(b)` has returned, which may be what checks it.
    """

    bounds: list[int]
    ids: list[str]
    lengths: Ints
    tokens: NDArray[np.int32]
    span_counts: Ints
    loss_spans: NDArray[np.uint32]
    codes: Callable[[int], NDArray[Any]]
    code_spec: CodeSpec
    pad_id: int
    #: Decodes a batch's samples, given its number and its codes.
    samples: Callable[[int, NDArray[Any]], list[Sample]]
    #: May give a `ValueError`, for damage in a batch that `codes` has not checked yet.
    tables: Callable[[], Tables]


@dataclass(frozen=True)
class Heads:
    """Head `i` is `data[starts[i]:ends[i]]`. `bounds` are as a bundle's."""

    data: bytes | bytearray
    starts: Ints
    ends: Ints
    bounds: list[int]
    positions: Ints

    def bundle(
        self, codes: Callable[[int], NDArray[Any]], code_spec: CodeSpec, pad_id: int
    ) -> Bundle | None:
        """Their arrays, or `None` if one is a pair or is not laid out as `encode_sample` does."""
        try:
            openings = self._read(self.starts + BLOCK, _OPENING, **_EXPECTED)
            ids = list(map(bytes.decode, openings["id"].tolist()))
            tokens, sizes = (
                self.starts + (BLOCK + _OPENING.itemsize),
                openings["size"].astype(np.int64),
            )
            tokens_end = tokens + sizes
            loss_sizes = self._read(tokens_end, _LOSS_LEAD, lead=_LOSS)["size"].astype(np.int64)
            loss = tokens_end + _LOSS_LEAD.itemsize
            self._read(loss + loss_sizes, _PAIR_LEAD, lead=_NO_PAIR)
            self._read(self.ends - _CODES_LEAD.itemsize, _CODES_LEAD, lead=_CODES)
        except (ValueError, IndexError):
            return None
        if not 1 <= openings["version"].min() <= openings["version"].max() <= RECORD_VERSION:
            return None
        # A token takes 4 bytes, and a span 8.
        if np.count_nonzero(sizes & 3 | loss_sizes & 7 | (loss + loss_sizes > self.ends)):
            return None
        view, counts = memoryview(self.data), loss_sizes >> 3
        pieces = [view[a:b] for a, b in zip(tokens.tolist(), tokens_end.tolist(), strict=True)]
        joined = np.frombuffer(b"".join(pieces), INT32)
        places = (loss + loss_sizes - loss_sizes.cumsum()).repeat(counts)
        places += np.arange(0, 8 * len(places), 8)
        spans = self._read(places, _SPAN).view(_EDGE).reshape(-1, 2)
        arrays = sizes >> 2, joined, counts, spans, codes
        tables = partial(self._tables, loss + loss_sizes, openings["keys"])
        return Bundle(self.bounds, ids, *arrays, code_spec, pad_id, self._samples, tables)

    def _tables(self, starts: Ints, keys: Ints) -> Tables:
        """Decode, as one list of maps, what lies between each record's loss spans and its codes."""
        view, ends = memoryview(self.data), self.ends - _CODES_LEAD.itemsize
        openings = np.empty(len(keys), "V1, >u2")
        openings["f0"], openings["f1"] = _MAP, keys - _FIXED_KEYS
        pieces: list[Any] = [msgpack.Packer().pack_array_header(len(keys))] * (2 * len(keys) + 1)
        pieces[1::2] = openings.view("V3").tolist()
        pieces[2::2] = [view[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        try:
            maps = _MIDDLES.decode(b"".join(pieces))
        except (RecursionError, msgspec.DecodeError) as error:
            raise ValueError(error) from None
        images, runs = [own.images for own in maps], [own.image_spans for own in maps]
        return Tables(images, runs, [own.transitions for own in maps], self.positions)

    def _read(self, places: Ints, kind: np.dtype[Any], **expected: bytes) -> NDArray[Any]:
        """One value from each of those bytes on. A `ValueError` if a field is not as expected."""
        count, plain = len(self.data) - kind.itemsize + 1, (np.void, kind.itemsize)
        found = np.ndarray(count, plain, self.data, strides=(1,))[places].view(kind)
        for name, value in expected.items():
            if found[name].tobytes() != value * len(places):
                raise ValueError(name)
        return found

    def _samples(self, batch: int, joined: NDArray[Any]) -> list[Sample]:
        """Decode a batch's samples. Their codes, most of their bytes, are views of the batch's."""
        own, data, samples = slice(*self.bounds[batch : batch + 2]), memoryview(self.data), []
        codes = joined.reshape(-1).view(np.uint8).data.toreadonly()
        for start, end in zip(self.starts[own].tolist(), self.ends[own].tolist(), strict=True):
            # With a length of 0 for its codes, a head holds a whole map.
            whole = b"".join((data[start + BLOCK : end - 4], bytes(4)))
            name = whole[_ID_START : _ID_START + _ID_DIGITS].decode()
            record = decode_record(whole, f"sample {name}")
            size = int.from_bytes(data[end - 4 : end], "big")
            record["codes"], codes = codes[:size], codes[size:]
            samples.append(Sample(record))
        return samples


def bundle_samples(samples: Sequence[Sample]) -> Bundle:
    """Decoded samples as a bundle of one batch."""
    records, spans = [sample.record for sample in samples], [s.loss_spans for s in samples]
    edges = [(span.start, span.end) for own in spans for span in own]
    return Bundle(
        [0, len(samples)],
        [record["id"] for record in records],
        np.array([len(sample) for sample in samples], np.int64),
        np.concatenate([sample.stored_ids for sample in samples]),
        np.array([len(own) for own in spans], np.int64),
        np.array(edges, _EDGE).reshape(-1, 2),
        lambda _: np.concatenate([sample.visual_codes_packed for sample in samples]),
        samples[0].code_spec,
        records[0]["pad_id"],
        lambda *_: list(samples),
        partial(tables_of, list(samples)),
    )


def tables_of(samples: Sequence[Sample]) -> Tables:
    images, runs, transitions = (
        [sample.record[key] for sample in samples] for key in Tables._fields[:3]
    )
    return Tables(images, runs, transitions, np.array([s.positions for s in samples], np.int64))
