"""`plain.add_norm` and `plain.attention` in Triton, for CUDA, on contiguous tensors.

They pass through memory fewer times, and serve images of every size with one compiled kernel.
Nothing is tuned at run time, so the same input gives the same bits.
"""

import math
from collections.abc import Callable
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from wds_build.encoders.kernels.plain import EPSILON, Layer

# With no more registers than this, two tiles share a multiprocessor.
_TILES = {"QUERIES": 128, "KEYS": 64, "num_warps": 8, "num_stages": 3, "maxnreg": 128}
_ROTATED = 256
# Of a matrix product's sides.
_SMALLEST = 16


def add_norm(x: Tensor, change: Tensor, layer: Layer) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    _add_norm[(rows,)](x, change, *layer, out, EPSILON, width, triton.next_power_of_2(width))
    return out


def attention(turns: Tensor, lengths: list[int]) -> Callable[[Tensor], Tensor]:
    edges = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, pin_memory=turns.is_cuda)
    edges, turns = edges.to(turns.device, non_blocking=True), torch.view_as_real(turns)
    tiles = triton.cdiv(max(lengths), _TILES["QUERIES"])

    def attend(mixed: Tensor) -> Tensor:
        patches, _, heads, head = mixed.shape
        width, out = heads * head, mixed.new_empty(patches, heads * head)
        pieces = triton.cdiv(2 * width, _ROTATED)
        _rotate[patches, pieces](mixed, turns, width, head, _ROTATED, num_warps=1)
        # A tile's sides are powers of two, so a head of 72 is taken as 64 and 16, not as 128.
        low = max(_SMALLEST, triton.next_power_of_2(head) // 2)
        high = max(_SMALLEST, triton.next_power_of_2(max(1, head - low)))
        scale = math.log2(math.e) / math.sqrt(head)
        grid = tiles, heads, len(lengths)
        _attend[grid](mixed, edges, out, scale, width, head, low, high, **_TILES)
        return out

    return attend


@triton.jit
def _add_norm(
    x: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    real, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, real, 0).to(tl.float32) + tl.load(change + at, real, 0).to(tl.float32)
    centred = tl.where(real, row - tl.sum(row) / WIDTH, 0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPSILON)
    tl.store(x + at, row, real)
    tl.store(out + at, unit * tl.load(weight + columns, real) + tl.load(bias + columns, real), real)


@triton.jit
def _rotate(
    mixed: tl.tensor, turns: tl.tensor, WIDTH: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    patch, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, at = columns < 2 * WIDTH, mixed + patch * 3 * WIDTH + columns
    a, b = tl.split(tl.load(at, real).to(tl.float32).reshape(BLOCK // 2, 2))
    cos, sin = tl.split(tl.load(turns + patch * HEAD + columns % HEAD).reshape(BLOCK // 2, 2))
    tl.store(at, tl.join(a * cos - b * sin, a * sin + b * cos).reshape(BLOCK), real)


@triton.jit
def _attend(
    mixed: tl.tensor,
    edges: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A tile of one head's queries in one image, with a softmax that runs along the keys."""
    start = tl.load(edges + tl.program_id(2))
    length = tl.load(edges + tl.program_id(2) + 1) - start
    if tl.program_id(0) * QUERIES >= length:
        return
    start, head = start.to(tl.int64), tl.program_id(1) * HEAD
    image = mixed + start * 3 * WIDTH + head
    rows = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None]
    low, high = tl.arange(0, LOW)[None, :], LOW + tl.arange(0, HIGH)[None, :]
    at = image + tl.minimum(rows, length - 1) * (3 * WIDTH)
    query = tl.load(at + low, low < HEAD, 0), tl.load(at + high, high < HEAD, 0)

    sums = tl.zeros((QUERIES, LOW), tl.float32), tl.zeros((QUERIES, HIGH), tl.float32)
    top, total = tl.full((QUERIES,), float("-inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    for first in range(0, length // KEYS * KEYS, KEYS):
        keys = image + WIDTH + (first + tl.arange(0, KEYS))[:, None] * (3 * WIDTH)
        sums, top, total = _take(query, sums, top, total, keys, None, low, high, SCALE, WIDTH, HEAD)
    if length % KEYS:
        last = length // KEYS * KEYS + tl.arange(0, KEYS)
        keys = image + WIDTH + tl.minimum(last, length - 1)[:, None] * (3 * WIDTH)
        real = (last < length)[None, :]
        sums, top, total = _take(query, sums, top, total, keys, real, low, high, SCALE, WIDTH, HEAD)

    at = out + start * WIDTH + head + rows * WIDTH
    tl.store(at + low, sums[0] / total[:, None], (rows < length) & (low < HEAD))
    tl.store(at + high, sums[1] / total[:, None], (rows < length) & (high < HEAD))


@triton.jit
def _take(
    query: tl.tuple,
    sums: tl.tuple,
    top: tl.tensor,
    total: tl.tensor,
    keys: tl.tensor,
    real: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """One more tile of keys, of which `real` picks some or is `None`.

    `sums` of values and the `total` of weights are relative to the `top` score so far.
    """
    scores = tl.dot(query[0], tl.load(keys + low, low < HEAD, 0).T)
    scores = tl.dot(query[1], tl.load(keys + high, high < HEAD, 0).T, scores)
    if real is not None:
        scores = tl.where(real, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    weights, shrink = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
    total = total * shrink + tl.sum(weights, 1)
    weights, values = weights.to(query[0].dtype), keys + WIDTH
    low_sum = tl.dot(weights, tl.load(values + low, low < HEAD, 0), sums[0] * shrink[:, None])
    high_sum = tl.dot(weights, tl.load(values + high, high < HEAD, 0), sums[1] * shrink[:, None])
    return (low_sum, high_sum), new_top, total
