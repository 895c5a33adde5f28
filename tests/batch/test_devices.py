"""Codes of every type, and batches that move between devices and processes."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.batch.drafting import drafted, talk, varied
from tests.batch.test_pairs import ROWS
from tests.gpu import needs_cuda
from wds_load import collate
from wds_load.batch.batch import shape_batch
from wds_load.batch.visual import unpack_bits
from wds_load.format.manifest import CodeSpec
from wds_load.sampling.batching import Limits

TENSORS = (
    "input_ids",
    "labels",
    "token_mask",
    "visual_codes_packed",
    "visual_codes",
    "image_grid_thw",
    "generated_flat_mask",
    "generated_sequence_mask",
    "image_sequence_mask",
    "position_ids",
    "text_position_ids",
    "cu_seqlens",
)
SPECS = [
    CodeSpec("bits", (4, 4, 64)),
    CodeSpec("bits", (2, 13)),
    CodeSpec("uint8", ()),
    CodeSpec("uint16", ()),
    CodeSpec("uint32", (3,)),
]
every_code = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.type}{spec.shape}")


def packed_pairs(spec):
    pairs = drafted(*(talk(*row) for row in ROWS), codes=spec)
    batch = shape_batch(pairs, Limits(token_budget=1024, pack=True))
    batch.step = 7
    return batch


def assert_same(batch, expected, device="cpu"):
    for got, wanted in ((batch, expected), (batch.rejected, expected.rejected)):
        for name in TENSORS:
            a, b = getattr(got, name), getattr(wanted, name)
            assert (a.device.type, a.shape, a.dtype) == (device, b.shape, b.dtype), name
            assert device == "meta" or np.array_equal(a.cpu(), b), name
        assert got.transitions == wanted.transitions and got.step == 7


@every_code
def test_codes_are_the_stored_bytes_read_by_hand(spec):
    samples = varied(codes=spec)
    stored = b"".join(sample.record["codes"] for sample in samples)
    if spec.type == "bits":
        width = spec.shape[-1]
        words = [stored[i : i + -(-width // 8)] for i in range(0, len(stored), -(-width // 8))]
        expected = [int(bit) for w in words for bit in "".join(f"{b:08b}" for b in w)[:width]]
    else:
        size = int(spec.type[4:]) // 8
        starts = range(0, len(stored), size)
        expected = [int.from_bytes(stored[i : i + size], "little") for i in starts]
        assert max(expected) >= 1 << (8 * size - 1), "no value would turn negative if signed"
    codes = collate(samples).visual_codes
    assert codes.shape == (21, *spec.shape)
    assert codes.dtype == (torch.uint8 if spec.type == "bits" else torch.int64)
    assert codes.flatten().tolist() == expected


@pytest.mark.parametrize("positions", [0, 5])
@pytest.mark.parametrize("width", [1, 7, 8, 13, 64, 70])
def test_the_unpacking_for_accelerators_undoes_numpys_packing(positions, width):
    bits = np.random.default_rng(width).integers(0, 2, (positions, 3, width), np.uint8)
    unpacked = unpack_bits(torch.from_numpy(np.packbits(bits, axis=-1)), width)
    assert unpacked.dtype == torch.uint8 and unpacked.is_contiguous()
    assert np.array_equal(unpacked, bits)


@every_code
@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.slow
def test_every_tensor_follows_to_a_device_and_the_original_stays(spec, device):
    batch, expected = packed_pairs(spec), packed_pairs(spec)
    assert_same(batch.to(device), expected, device)
    assert_same(batch, expected)
    # Now with the fields that are made on first use already there.
    assert_same(batch.to(device), expected, device)
    assert batch.to(device).prompts().position_ids.device.type == device


@needs_cuda
@every_code
def test_a_pinned_batch_moves_without_blocking(spec):
    pinned = packed_pairs(spec).pin_memory()
    for side in (pinned, pinned.rejected):
        assert all(value.is_pinned() for value in vars(side).values() if torch.is_tensor(value))
    moved = pinned.to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    assert_same(moved, packed_pairs(spec), "cuda")


def test_pinning_reaches_every_tensor_that_a_move_would_copy(monkeypatch):
    """Without an accelerator nothing can be pinned, so `meta` stands for pinned memory."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    pinned, moved = packed_pairs(SPECS[0]).pin_memory(), packed_pairs(SPECS[0]).to("meta")
    assert vars(pinned).keys() == vars(moved).keys()
    assert_same(pinned, packed_pairs(SPECS[0]), "meta")


@every_code
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_batch_survives_pickling_with_what_was_done_to_it(spec, protocol):
    batch = packed_pairs(spec)
    batch.labels[0, :30] = 7
    batch.scores = torch.ones(4, dtype=torch.bfloat16)
    for again in (pickle.loads(pickle.dumps(batch, protocol)), copy.deepcopy(batch)):
        assert_same(again, batch)
        assert torch.equal(again.scores, batch.scores)
        again.labels[0, 0] = 8
        assert batch.labels[0, 0] == 7


@pytest.mark.slow
def test_a_batch_comes_whole_from_a_worker_process():
    batches = [packed_pairs(spec) for spec in SPECS]
    received = DataLoader(batches, batch_size=None, num_workers=1)
    for batch, expected in zip(received, batches, strict=True):
        assert_same(batch, expected)
