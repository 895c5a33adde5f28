"""Pixels are the processor's, are cut ahead of the loop, and reach a GPU without blocking."""

import io
import multiprocessing
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, PngImagePlugin

from tests.adapters.models import qwen3_vl
from tests.gpu import needs_cuda
from tests.making import build, cell, picture, write_parquet
from tests.models.chats import about, write_chats
from wds_load import Loader, Mixture
from wds_load.adapters import transformers_inputs
from wds_load.reading import prefetch

COUNT = 24


def detailed(width, height):
    """A JPEG with sharp edges and grain, on which two resamplers would differ."""
    rng = np.random.default_rng(width)
    blocks = Image.fromarray(rng.integers(0, 256, (23, 31, 3), np.uint8))
    pixels = np.asarray(blocks.resize((width, height), Image.Resampling.NEAREST))
    grainy = (pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(grainy).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def captions(folder, images, *flags, model="builtin"):
    rows = [{"image": cell(data), "caption": f"number {n}"} for n, data in enumerate(images)]
    return build(write_parquet(folder / "rows.parquet", rows), folder / "out", *flags, model=model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture", "name"), [("smolvlm", "Idefics3"), ("checkpoint", "Qwen2VL")], ids=str
)
def test_photographs_are_within_two_levels_of_the_processors(request, tmp_path, fixture, name):
    model = request.getfixturevalue(fixture)
    on_pillow = getattr(transformers, f"{name}ImageProcessorPil", None)
    make = on_pillow or getattr(transformers, f"{name}ImageProcessor")
    processor = make.from_pretrained(model)
    images = [detailed(*size) for size in [(640, 427), (750, 1000), (2500, 700), (1280, 960)]]
    dataset = captions(tmp_path, images, "--vision", "pixels", model=model)
    for batch in Loader(dataset, batch_size=1):
        original = Image.open(io.BytesIO(images[batch.samples[0].source["row"]]))
        theirs = processor(images=[original], return_tensors="pt")["pixel_values"]
        levels = (transformers_inputs(batch)["pixel_values"] - theirs).abs() * 127.5
        assert levels.max() < 2.01 and levels.mean() < 0.05


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    images = [picture(64, 64, seed) for seed in range(COUNT)]
    return captions(tmp_path_factory.mktemp("photos"), images, "--vision", "pixels")


@pytest.fixture
def decoders(photos, monkeypatch):
    """The thread that opened each image so far."""
    threads, opened = [], PngImagePlugin.PngImageFile.__init__

    def watched(*arguments):
        threads.append(threading.current_thread())
        opened(*arguments)

    monkeypatch.setattr(PngImagePlugin.PngImageFile, "__init__", watched)
    return threads


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def pixels(batches):
    return [transformers_inputs(batch)["pixel_values"] for batch in batches]


def test_a_loop_that_wants_no_pixels_decodes_none(photos, decoders):
    for batch in Loader(photos, batch_size=4):
        assert "pixel_values" not in transformers_inputs(batch, text_only=True)
        time.sleep(0.01)
    assert not decoders


@pytest.mark.parametrize("transform", [None, lambda batch: batch], ids=["plain", "transformed"])
@pytest.mark.parametrize("mixed", [False, True], ids=["loader", "mixture"])
def test_images_are_cut_ahead_and_once(photos, decoders, transform, mixed):
    def make():
        if mixed:
            return Mixture({"a": photos}, {"a": 1}, batch_size=1, transform=transform)
        return Loader(photos, batch_size=1, transform=transform)

    found = []
    for step, batch in enumerate(islice(make(), 12)):
        # Images of later batches are cut with no call for them.
        wait_for(lambda step=step: step < 3 or len(decoders) > step + 1)
        found += pixels([batch])
        if step >= 3:
            assert torch.equal(pixels([batch.prompts() if not mixed else batch])[0], found[-1])
    assert len(decoders) <= 12 + prefetch.PREFETCH_DEPTH
    assert threading.current_thread() not in decoders
    for thread in set(decoders):
        thread.join(30)
        assert not thread.is_alive()
    expected = [pixels([batch])[0] for batch in list(islice(make(), 12))]
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_next_epoch_is_cut_ahead_for_a_trainer_that_takes_it_at_once(photos, decoders):
    loader = Loader(photos, batch_size=1, accumulate=COUNT)
    pixels(list(loader))
    decoders.clear()
    update = list(loader)
    wait_for(lambda: len(decoders) == COUNT)
    assert len(pixels(update)) == len(decoders) == COUNT


def test_what_is_cut_ahead_has_a_bound_in_bytes(photos, decoders, monkeypatch):
    monkeypatch.setattr(prefetch, "LOOKAHEAD_BYTES", 3 * 64 * 64 * 3)
    loader = Loader(photos, batch_size=1)
    pixels(list(loader))
    decoders.clear()
    batches = iter(loader)
    update = list(islice(batches, 10))
    for taken, batch in enumerate(update):
        wait_for(lambda taken=taken: len(decoders) >= taken + 3)
        time.sleep(0.02)
        assert len(decoders) == taken + 3
        pixels([batch])


def test_fewer_large_batches_are_made_ahead(photos, monkeypatch):
    monkeypatch.setattr(prefetch, "PREFETCH_BYTES", 1)
    made = []
    batches = iter(Loader(photos, batch_size=1, transform=made.append))
    list(islice(batches, 5))
    time.sleep(0.1)
    assert len(made) <= 6


def test_an_image_that_cannot_be_decoded_fails_in_its_own_turn(photos, monkeypatch):
    bad = list(Loader(photos, batch_size=1))[5].samples[0].image_bytes[0]
    opened = PngImagePlugin.PngImageFile.__init__

    def failing(self, file):
        opened(self, io.BytesIO(b"") if file.getvalue() == bad else file)

    monkeypatch.setattr(PngImagePlugin.PngImageFile, "__init__", failing)
    done = []
    with pytest.raises(Exception, match="a stored image is not"):
        for batch in Loader(photos, batch_size=1):
            done += pixels([batch])
    assert len(done) == 5


@pytest.mark.slow
def test_a_forked_child_cuts_its_own(photos):
    expected = pixels(list(Loader(photos, batch_size=1)))
    batches = iter(Loader(photos, batch_size=1))
    first = pixels(islice(batches, 3))
    waiting = list(islice(batches, 3))

    def finish():
        found = first + pixels(waiting) + pixels(batches)
        assert all(np.array_equal(*both) for both in zip(found, expected, strict=True))

    child = multiprocessing.get_context("fork").Process(target=finish, daemon=True)
    child.start()
    finish()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("name", ["builtin", pytest.param("internvl", marks=pytest.mark.slow)])
@pytest.mark.parametrize("pack", [False, True])
def test_a_gpu_gets_the_same_inputs_and_is_never_waited_for(tiny, tmp_path, device, name, pack):
    model = name if name == "builtin" else tiny(name).folder
    source = write_chats(tmp_path, [about((64 + n, 300)) for n in range(12)] + [about()] * 2)
    dataset = build(source, tmp_path / "out", "--vision", "pixels", model=model)
    network = qwen3_vl() if name == "builtin" else tiny(name).model
    settings = {"batch_size": 2, "pack": pack}
    expected = [transformers_inputs(batch, model=network) for batch in Loader(dataset, **settings)]
    found, is_pinned = [], []
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in Loader(dataset, **settings):
            found.append(transformers_inputs(batch.to(device), model=network))
            is_pinned.append(batch.input_ids.is_pinned())
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert is_pinned == [False] + [device == "cuda"] * 6
    assert all(v.device.type == device for own in found for v in own.values() if torch.is_tensor(v))
    torch.testing.assert_close(found, expected, check_device=False)
