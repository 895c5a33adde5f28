"""The encoder's kernels against their formulas in float64.

The fused ones run on a GPU where there is one, and everywhere in Triton's interpreter.
"""

import os
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import torch

from tests.encoders.reference import OTHER_SIZES, ReferenceEncoder, save_checkpoint
from tests.gpu import needs_cuda
from wds_build.encoders import uniar_network
from wds_build.encoders.checkpoint import Checkpoint
from wds_build.encoders.protocol import finished
from wds_build.encoders.uniar import uniar_vision

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter has no bfloat16.
WAYS = [("fused", "cpu", torch.float32, 1e-5)] * INTERPRETED or [
    ("plain", "cpu", torch.float32, 1e-5),
    pytest.param(("plain", "cuda", torch.bfloat16, 0.02), marks=needs_cuda),
    pytest.param(("fused", "cuda", torch.bfloat16, 0.02), marks=needs_cuda),
]


@pytest.fixture(params=WAYS, ids=lambda way: f"{way[0]}-{way[1]}")
def way(request):
    """The kernels, a maker of random tensors for them, and a check of each row of a result."""
    name, device, dtype, tolerance = request.param
    torch.manual_seed(0)

    def check(found, expected):
        assert found.shape == expected.shape
        assert ((found - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all()

    kernels = import_module(f"wds_build.encoders.kernels.{name}")
    return kernels, lambda *shape: torch.randn(shape).to(device, dtype), check


@pytest.mark.parametrize("width", [64, 72, 1152])
def test_a_sum_is_kept_and_its_norm_returned(way, width):
    kernels, random, check = way
    x, change, weight, bias = random(7, width) + 2, random(7, width), random(width), random(width)
    total = x.double() + change
    unit = (total - total.mean(1, True)) / (total.var(1, False, True) + 1e-6).sqrt()
    check(kernels.add_norm(x, change, (weight, bias)), unit * weight + bias)
    check(x, total)


@pytest.mark.parametrize(("heads", "head"), [(2, 72), (3, 24), (1, 64), (5, 8)])
def test_attention_stays_within_each_image(way, heads, head):
    kernels, random, check = way
    # Less than a tile, whole tiles, and one patch to either side of those.
    lengths = [4, 128, 127, 1, 257, 64, 64]
    mixed = random(sum(lengths), 3, heads, head)
    angles = 3 * random(sum(lengths), head // 2).float()
    cos, sin = angles.cos()[:, None].double(), angles.sin()[:, None].double()
    query, key, value = mixed.double().unbind(1)
    query, key = (
        torch.cat((even * cos - odd * sin, even * sin + odd * cos), -1)
        for even, odd in ((v[..., ::2], v[..., 1::2]) for v in (query, key))
    )
    image = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(mixed.device)
    scores = torch.einsum("qhd,khd->hqk", query, key) / head**0.5
    weights = scores.masked_fill(image[:, None] != image, -torch.inf).softmax(-1)
    attend = kernels.attention(torch.complex(angles.cos(), angles.sin()), lengths)
    check(attend(mixed), torch.einsum("hqk,khd->qhd", weights, value).flatten(1))


def test_the_network_on_them_equals_transformers_blocks(way, monkeypatch, tmp_path):
    kernels, random, _ = way
    like, reference = random(1), ReferenceEncoder(OTHER_SIZES)
    save_checkpoint(reference, tmp_path)
    monkeypatch.setattr(uniar_network, "choose_kernels", lambda *_: kernels)
    vision, rng = uniar_vision(Checkpoint(str(tmp_path))), np.random.default_rng(0)
    encode = vision.load(like.device.type, str(like.dtype).removeprefix("torch."))
    images = [rng.integers(0, 256, (24 * r, 24 * c, 3), np.uint8) for r, c in ((2, 4), (1, 1))]
    for some in (images, images[1:]):
        expected = torch.cat([reference(image) for image in some]).numpy()
        bits = vision.codes.unpack(finished(encode(some)))
        assert (bits == expected).mean() >= (0.97 if like.is_cuda else 0.999)


@pytest.mark.skipif(INTERPRETED or sys.platform != "linux", reason="Triton is for Linux")
def test_tritons_kernels_pass_in_its_interpreter():
    """In another process, since Triton reads the variable when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "fused-cpu"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@needs_cuda
@pytest.mark.parametrize("fault", ["none", "no rotation", "no compiler"])
def test_the_fused_kernels_are_chosen_only_if_they_work(monkeypatch, capsys, fault):
    from wds_build.encoders.kernels import choose_kernels, fused, plain

    def attention(turns, lengths):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler.\nPlease specify one.")
        return sound(turns if fault == "none" else torch.ones_like(turns), lengths)

    sound = fused.attention
    monkeypatch.setattr(fused, "attention", attention)
    chosen = choose_kernels(torch.device("cuda"), torch.bfloat16, 1152, 16)
    assert chosen is (fused if fault == "none" else plain)
    assert capsys.readouterr().err.count("\n") == (fault != "none")
