"""Datums of the real `tinker` package. Qwen's image processor stands for the service's count."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.batch.drafting import IM_END, IM_START, VISION_END, VISION_START, drafted, talk, varied
from tests.batch.test_pairs import ROWS, WORDED
from tests.making import build, cell, picture, thinkmorph_row, thinkmorph_source, write_parquet
from tests.models.conftest import tiny  # noqa: F401
from tests.synthetic import write_dataset
from tests.templates.chats import assistant, built, reference, user
from wds_build import trajectory
from wds_load import Dataset, DatasetError, Loader, collate
from wds_load.adapters import tinker_datum, tinker_datums, tinker_totals

types = pytest.importorskip("tinker.types")


def given(width, height, form="PNG"):
    return trajectory.Image(picture(width, height, form=form))


def arrays(datum):
    targets, weights = (datum.loss_fn_inputs[name] for name in ("target_tokens", "weights"))
    assert (targets.dtype, weights.dtype) == ("int64", "float32")
    assert targets.shape == weights.shape == [datum.model_input.length]
    return targets.data, weights.data


def images(datum):
    return [chunk for chunk in datum.model_input.chunks if isinstance(chunk, types.ImageChunk)]


def counted(chunk, min_pixels):
    """What Qwen3-VL's processor makes of the chunk's bytes."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    sent = Image.open(io.BytesIO(chunk.data))
    assert sent.format.lower() == chunk.format
    height, width = smart_resize(sent.height, sent.width, 32, min_pixels, 16_777_216)
    return height * width // 1024


@pytest.mark.parametrize(
    ("settings", "completion"),
    [
        ({}, [*b"a cat", IM_END]),
        ({"overflow": "truncate", "max_sequence_length": 1049}, [*b"a c"]),
    ],
    ids=["whole", "truncated"],
)
def test_a_datum_written_out(settings, completion):
    photo = given(1024, 1024, "JPEG")
    (sample,) = drafted(talk([photo, "?"], ["a cat"]), vision="pixels", **settings)
    before = [IM_START, *b"user\n", VISION_START]
    after = [VISION_END, *b"?", IM_END, *b"\n", IM_START, *b"assistant\n"]
    datum = tinker_datum(sample)
    assert isinstance(datum, types.Datum)
    assert datum.model_input.chunks == [
        types.EncodedTextChunk(tokens=before),
        types.ImageChunk(data=photo.data, format="jpeg", expected_tokens=1024),
        types.EncodedTextChunk(tokens=after + completion[:-1]),
    ]
    targets, weights = arrays(datum)
    assert targets == before[1:] + [0] * 1024 + after + completion
    assert weights == [0] * (6 + 1024 + len(after)) + [1] * len(completion)


def test_a_datum_goes_into_the_sdks_request():
    from tinker.proto.request_conv import forward_backward_request_to_proto

    data = tinker_datums(collate(varied(vision="pixels")))
    given_data = types.ForwardBackwardInput(data=data, loss_fn="cross_entropy")
    request = types.ForwardBackwardRequest(
        forward_backward_input=given_data, model_id="m", seq_id=1
    )
    assert len(forward_backward_request_to_proto(request).data) == 4


def test_every_weighted_target_is_the_next_token_and_no_image_is_one(tmp_path):
    (batch,) = Loader(write_dataset(tmp_path, varied(keep_images=True)))
    for sample, datum in zip(batch.samples, tinker_datums(batch), strict=True):
        targets, weights = arrays(datum)
        chunks = datum.model_input.chunks
        flat = [token for c in chunks for token in getattr(c, "tokens", [0] * c.length)]
        assert flat[1:] == targets[:-1] and len(flat) == len(sample) - 1
        taught = [
            target if weight else -100 for target, weight in zip(targets, weights, strict=True)
        ]
        assert taught == sample.labels[1:].tolist()


def test_weights_by_example_sum_to_one_over_the_same_targets():
    batch = collate(varied(vision="pixels"))
    for sample, datum in zip(batch.samples, tinker_datums(batch, weights="example"), strict=True):
        targets, ones = arrays(tinker_datum(sample))
        assert arrays(datum) == (targets, pytest.approx([one / sum(ones) for one in ones]))
        assert arrays(datum) == arrays(tinker_datum(sample, weights="example"))
    batch.repeated = True
    assert not any(any(arrays(datum)[1]) for datum in tinker_datums(batch, weights="example"))
    with pytest.raises(ValueError, match='"token" or "example"'):
        tinker_datums(batch, weights="mean")


@pytest.mark.slow
def test_a_datum_follows_the_served_models_template(smollm2, tmp_path):
    """SmolLM2's template adds a system prompt, which this project's ChatML would not."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    chat = [user("Hi."), assistant("Hello."), user("2 + 2?"), assistant("4")]
    (sample,) = built(tmp_path, [chat], smollm2)
    datum = tinker_datum(sample, weights="example")
    targets, weights = arrays(datum)
    assert datum.model_input.to_ints() + targets[-1:] == reference(tokenizer, chat)
    taught = [target for target, weight in zip(targets, weights, strict=True) if weight]
    assert tokenizer.decode(taught) == "Hello.<|im_end|>4<|im_end|>"


def test_pairs_give_chosen_and_rejected_by_turns_and_a_repeat_has_no_weight():
    batch = collate(drafted(*(talk(*row) for row in WORDED), vision="pixels"))
    alone = drafted(*(talk(row[0], side) for row in WORDED for side in row[1:]), vision="pixels")
    for datum, expected in zip(tinker_datums(batch), map(tinker_datum, alone), strict=True):
        assert datum.model_input == expected.model_input and arrays(datum) == arrays(expected)
        assert any(arrays(datum)[1])
    batch.repeated = True
    assert [any(arrays(datum)[1]) for datum in tinker_datums(batch)] == [False] * 8
    with pytest.raises(DatasetError, match="would learn no picture"):
        tinker_datums(collate(drafted(talk(*ROWS[2]), vision="pixels")))


@pytest.mark.parametrize(
    "flags",
    [
        ["--vision", "pixels"],
        ["--vision", "pixels", "--max-long-edge", 128],
        ["--vision", "pixels", "--max-long-edge", 960, "--canvas", 320],
    ],
    ids=["no cap", "a cap under the minimum", "cap and canvas"],
)
@pytest.mark.slow
def test_the_service_would_count_the_expected_tokens(checkpoint, tmp_path, flags):
    model = tmp_path / "model"
    model.mkdir()
    for name in ("config.json", "merges.txt", "vocab.json", "tokenizer_config.json"):
        (model / name).write_bytes((checkpoint / name).read_bytes())
    (model / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 65536}}')
    sizes = [(200, 150), (31, 639), (5000, 9), (1, 1), (336, 368), (1650, 700), (15, 2000)]
    rows = [
        thinkmorph_row(number, problem_image_0=cell(picture(*size, form="JPEG")))
        for number, size in enumerate(sizes)
    ]
    source = write_parquet(tmp_path / "rows.parquet", rows)
    (batch,) = Loader(build(source, tmp_path / "out", *flags, model=model))
    for sample, datum in zip(batch.samples, tinker_datums(batch), strict=True):
        targets, weights = arrays(datum)
        taught = [target for target, weight in zip(targets, weights, strict=True) if weight]
        assert taught == sample.labels[sample.labels != -100].tolist()
        assert datum.model_input == tinker_datum(sample).model_input
        for chunk, placed in zip(images(datum), sample.images, strict=True):
            assert chunk.expected_tokens == counted(chunk, 65536)
            assert chunk.expected_tokens == placed.grid.positions or placed.grid.positions < 64


def test_an_image_is_resampled_only_where_its_file_would_count_otherwise():
    # Within a cap, a side of 10 pixels is one position; the processor would round it to none.
    plain, thin = given(500, 300, "JPEG"), given(10, 2560, "JPEG")
    (sample,) = drafted(talk([plain, thin], ["a"]), vision="pixels", max_long_edge=4096)
    first, second = images(tinker_datum(sample))
    assert first.data == plain.data
    assert Image.open(io.BytesIO(second.data)).size == (32, 2560)
    assert second.expected_tokens == counted(second, 65536) == 80


@pytest.mark.parametrize(
    ("size", "form", "cap"),
    [((1010, 790), "PNG", None), ((1010, 790), "JPEG", None), ((10, 2560), "PNG", 4096)],
)
def test_no_file_is_over_the_services_limit(size, form, cap):
    smooth = np.array(Image.open(io.BytesIO(picture(*size))), float)
    grain = np.random.default_rng(0).normal(0, 12, smooth.shape)
    photo = Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))
    photo.save(file := io.BytesIO(), form, quality=95)
    # Decoders pass over what follows a picture's end.
    stored = file.getvalue().ljust(2_097_153, b"\0")
    chat = talk([trajectory.Image(stored)], ["a"])
    (sample,) = drafted(chat, vision="pixels", max_long_edge=cap)
    assert sample.image_bytes == (stored,)
    (chunk,) = images(tinker_datum(sample))
    assert len(chunk.data) <= 2_097_152
    assert chunk.expected_tokens == counted(chunk, 65536) == sample.positions
    sent = Image.open(io.BytesIO(chunk.data))
    seen_by_model = Image.open(io.BytesIO(stored)).resize(sent.size, Image.Resampling.BICUBIC)
    assert np.abs(np.array(sent, float) - np.array(seen_by_model)).mean() < 4


@pytest.mark.slow
def test_a_resampled_jpeg_that_would_be_too_large_as_a_png():
    noise = np.random.default_rng(0).integers(0, 256, (1500, 1300, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", quality=60)
    chat = talk([trajectory.Image(file.getvalue())], ["a"])
    (sample,) = drafted(chat, keep_images=True, max_long_edge=1400)
    sample.record["pixels"] = [file.getvalue()]
    (chunk,) = images(tinker_datum(sample))
    assert len(file.getvalue()) < 2_097_152 and len(chunk.data) <= 2_097_152
    assert chunk.expected_tokens == counted(chunk, 65536) == sample.positions


@pytest.mark.slow
@pytest.mark.parametrize("words", [3, 20_000], ids=["whole", "cut"])
def test_the_manuals_recipe_for_a_datum_with_no_template(tiny, tmp_path, words):  # noqa: F811
    from transformers import AutoTokenizer

    model = tiny("qwen3_vl").folder
    tokenizer = AutoTokenizer.from_pretrained(model)
    system, question, completion = "Be exact.\n", " What is this?\n", "\n" + " user" * words
    photo = picture(320, 256)
    row = {"system": system, "prompt": question, "completion": completion, "image": cell(photo)}
    flags = ["--template", "raw", "--image-start", "", "--image-end", ""]
    flags += ["--overflow", "truncate", "--max-sequence-length", 16384]
    source = write_parquet(tmp_path / "rows.parquet", [row])
    (batch,) = Loader(build(source, tmp_path / "out", *flags, model=model))
    (datum,) = tinker_datums(batch)

    (chunk,) = images(datum)
    before = tokenizer.encode(f"{system}\n<image>\n")
    after = tokenizer.encode(f"\n{question}\n")
    prompt = before + [0] * chunk.expected_tokens + after
    learnt = [*tokenizer.encode(completion), tokenizer.eos_token_id][: 16384 - len(prompt)]
    assert datum.model_input.chunks == [
        types.EncodedTextChunk(tokens=before),
        chunk,
        types.EncodedTextChunk(tokens=after + learnt[:-1]),
    ]
    assert arrays(datum) == (prompt[1:] + learnt, [0] * (len(prompt) - 1) + [1] * len(learnt))
    assert chunk.data == photo and (words == 3 or datum.model_input.length == 16383)


def test_what_the_service_cannot_take_gets_a_remedy():
    with pytest.raises(DatasetError, match="--vision pixels"):
        tinker_datum(varied()[0])
    (strip,) = drafted(talk([given(8000, 30)], ["a"]), vision="pixels")
    with pytest.raises(DatasetError, match=r"8000x30.*--max-long-edge 6400"):
        tinker_datum(strip)


@pytest.mark.parametrize("kind", ["trajectories", "pairs"])
def test_totals_are_those_of_the_datums_and_need_no_shard(tmp_path, kind):
    out = tmp_path / "out"
    if kind == "pairs":
        write_dataset(out, drafted(*(talk(*row) for row in WORDED), keep_images=True))
        dataset = Dataset(out)
    else:
        build(thinkmorph_source(tmp_path / "rows", Mazes=5, Charts=3), out, "--vision", "pixels")
        dataset = Dataset(out, tasks="Mazes")
    data = [datum for batch in Loader(dataset) for datum in tinker_datums(batch)]
    for shard in out.rglob("*.tar"):
        shard.unlink()
    assert vars(tinker_totals(dataset)) == {
        "datums": 8 if kind == "pairs" else 5,
        "tokens": sum(datum.model_input.length for datum in data),
        "image_tokens": sum(chunk.length for datum in data for chunk in images(datum)),
        "weighted_tokens": sum(sum(arrays(datum)[1]) for datum in data),
    }
