"""The transformers adapter, through real models and the checkpoint's own image processor."""

import dataclasses
import io
import json
import subprocess
import sys
from itertools import islice

import pytest
import torch
import transformers
from PIL import Image, PngImagePlugin
from torch.utils.data import DataLoader

from tests.adapters.models import llama, qwen3_vl
from tests.batch.drafting import PAD, drafted, image, talk, varied
from tests.batch.test_pairs import WORDED
from tests.making import build, cell, picture, write_parquet
from wds_build import trajectory
from wds_load import Dataset, DatasetError, Loader, Mixture, Sample, collate
from wds_load.adapters import transformers_inputs
from wds_load.batch.batch import shape_batch
from wds_load.format.manifest import CodeSpec, Geometry
from wds_load.sampling.batching import Limits

SHAPES = {
    "padded": Limits(),
    "bucketed": Limits(token_budget=2048, buckets=True),
    "packed": Limits(token_budget=512, pack=True),
}
MARKER = {"type": "image"}


def saved(mode, form, size=(70, 45), **options):
    buffer = io.BytesIO()
    Image.open(io.BytesIO(picture(*size))).convert(mode).save(buffer, form, **options)
    return buffer.getvalue()


def text(words):
    return {"type": "text", "text": words}


CONVERSATIONS = [
    (
        [("user", [MARKER, text("What is it?")]), ("assistant", [text("A blur.")])],
        [picture(96, 64)],
    ),
    (
        [
            ("system", [text("Be brief.\n\nVery brief.")]),
            ("user", [text("Compare "), MARKER, text(" with\n"), MARKER]),
            ("assistant", [text("左边更亮 🙂")]),
            ("user", [MARKER, MARKER, text("\nAnd these?")]),
            ("assistant", [text("Alike:\n\n1.  both are  small")]),
        ],
        [saved("RGB", "JPEG", (150, 81)), saved("L", "JPEG"), saved("P", "PNG"), picture(9, 20)],
    ),
    ([("user", [text("Two and two?")]), ("assistant", [text("4")])], []),
]


def build_conversations(folder, model):
    rows = [
        {
            "messages": [{"role": role, "content": content} for role, content in turns],
            "images": [cell(data) for data in images],
        }
        for turns, images in CONVERSATIONS
    ]
    source = write_parquet(folder / "rows.parquet", rows)
    return build(source, folder / "out", "--vision", "pixels", model=model)


@pytest.fixture(scope="module")
def conversations(checkpoint, tmp_path_factory):
    return build_conversations(tmp_path_factory.mktemp("conversations"), checkpoint)


def processed(checkpoint, images):
    if transformers.__version__ >= "5":
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint)
    else:
        # The one that needs no torchvision forgets a checkpoint's `size` there.
        settings = json.loads((checkpoint / "preprocessor_config.json").read_text())
        least = settings.get("min_pixels", settings["size"]["shortest_edge"])
        processor = transformers.Qwen2VLImageProcessor.from_pretrained(checkpoint, min_pixels=least)
    return processor(images=[Image.open(io.BytesIO(data)) for data in images], return_tensors="pt")


def texts():
    return drafted(*(talk([f"question {'?' * 9 * n}"], ["answer" * (4 - n)]) for n in range(4)))


def cases(attention="sdpa"):
    return {
        "llama": lambda: (llama(attention), texts()),
        "qwen3-vl": lambda: (qwen3_vl(attention), varied(vision="pixels")),
        "qwen3-vl without images": lambda: (qwen3_vl(attention), texts()),
    }


every_model = pytest.mark.parametrize("case", cases())


def alone(model, sample):
    """The inputs that the model's own processor would make: no positions, no padding."""
    ids = torch.from_numpy(sample.input_ids)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if sample.images:
        inputs["pixel_values"] = transformers_inputs(collate([sample]))["pixel_values"]
        inputs["image_grid_thw"] = torch.from_numpy(sample.image_grid_thw)
        if transformers.__version__ >= "5":
            inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).long()
    return inputs


@pytest.mark.slow
def test_ids_equal_the_chat_templates(checkpoint, conversations):
    tokenizer = transformers.Qwen2TokenizerFast.from_pretrained(checkpoint)
    samples = sorted(Dataset(conversations, split=None), key=lambda sample: sample.source["row"])
    for sample, (turns, images) in zip(samples, CONVERSATIONS, strict=True):
        messages = [{"role": role, "content": content} for role, content in turns]
        first, *rest = tokenizer.apply_chat_template(messages, tokenize=False).split(
            "<|image_pad|>"
        )
        counts = processed(checkpoint, images)["image_grid_thw"].prod(1) // 4 if images else []
        whole = first + "".join("<|image_pad|>" * n + s for n, s in zip(counts, rest, strict=True))
        assert sample.input_ids.tolist() == tokenizer.encode(whole)


def assert_pixels_are_the_processors(dataset, checkpoint):
    (batch,) = Loader(dataset)
    images = [data for sample in batch.samples for data in CONVERSATIONS[sample.source["row"]][1]]
    ours, theirs = transformers_inputs(batch), processed(checkpoint, images)
    assert torch.equal(ours["image_grid_thw"], theirs["image_grid_thw"])
    torch.testing.assert_close(ours["pixel_values"], theirs["pixel_values"], atol=1e-6, rtol=0)


@pytest.mark.slow
def test_pixel_values_equal_the_image_processors(checkpoint, conversations):
    assert_pixels_are_the_processors(conversations, checkpoint)


@pytest.mark.slow
def test_pixel_values_follow_another_processors_settings(checkpoint, tmp_path):
    other = tmp_path / "model"
    other.mkdir()
    for name in ("config.json", "merges.txt", "vocab.json", "tokenizer_config.json"):
        (other / name).write_bytes((checkpoint / name).read_bytes())
    settings = json.loads((checkpoint / "preprocessor_config.json").read_text()) | {
        "patch_size": 14,
        "image_mean": [0.48, 0.46, 0.41],
        "image_std": [0.27, 0.26, 0.28],
        "min_pixels": 3136,
        "max_pixels": 9000,
    }
    (other / "preprocessor_config.json").write_text(json.dumps(settings))
    dataset = build_conversations(tmp_path, other)
    assert_pixels_are_the_processors(dataset, other)
    with pytest.raises(DatasetError, match="from a Loader"):
        transformers_inputs(collate(Sample(sample.record) for sample in Dataset(dataset)))


@pytest.mark.slow
def test_qwen3_vl_has_a_finite_loss_and_gradients_in_its_vision_tower(conversations):
    model = qwen3_vl(real_tokens=True).train()
    loader = DataLoader(
        Loader(conversations), batch_size=None, num_workers=1, collate_fn=transformers_inputs
    )
    (inputs,) = loader
    loss = model(**inputs).loss
    loss.backward()
    assert loss.isfinite() and loss > 1
    for name, parameter in model.model.visual.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


@every_model
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("limits", SHAPES.values(), ids=SHAPES)
@pytest.mark.slow
def test_each_sample_has_the_logits_and_the_loss_that_it_has_alone(case, attention, limits):
    model, samples = cases(attention)[case]()
    batch = shape_batch(samples, limits)
    output, losses = model(**transformers_inputs(batch, model=model)), []
    for sample, (row, column) in zip(samples, batch.places, strict=True):
        expected = model(**alone(model, sample)).logits[0]
        logits = output.logits[row, column : column + len(sample)]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        labels = torch.from_numpy(sample.labels[1:])
        each = torch.nn.functional.cross_entropy(expected[:-1], labels, reduction="none")
        losses.append(each[labels != -100])
    torch.testing.assert_close(output.loss, torch.cat(losses).mean())
    output.loss.backward()
    assert output.logits.isfinite().all()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@every_model
def test_the_models_do_show_a_leak_between_packed_samples(case):
    model, samples = cases()[case]()
    batch = shape_batch(samples, SHAPES["packed"])
    inputs = transformers_inputs(batch, model=model)
    leaking = model(**inputs, attention_mask=batch.token_mask).logits
    assert (leaking - model(**inputs).logits)[batch.token_mask.bool()].abs().max() > 0.1
    with pytest.raises(ValueError, match="packed batch has no attention_mask"):
        model(input_ids=batch.input_ids, attention_mask=batch.attention_mask)


def test_filler_rows_attend_to_something_and_the_batch_is_left_as_it_was():
    batch = shape_batch(texts(), SHAPES["bucketed"])
    assert transformers_inputs(batch)["attention_mask"].any(1).all()
    assert not batch.attention_mask[4:].any()


@pytest.mark.parametrize("limits", SHAPES.values(), ids=SHAPES)
def test_the_rejected_side_of_a_pair_has_its_own_images(limits):
    model = qwen3_vl()
    rejected = shape_batch(
        drafted(*(talk(*row) for row in WORDED), vision="pixels"), limits
    ).rejected
    logits = model(**transformers_inputs(rejected, model=model)).logits
    samples = drafted(*(talk(prompt, worse) for prompt, _, worse in WORDED), vision="pixels")
    for sample, (row, column) in zip(samples, rejected.places, strict=True):
        expected = model(**alone(model, sample)).logits[0]
        torch.testing.assert_close(logits[row, column:][: len(sample)], expected, atol=2e-4, rtol=0)


@every_model
def test_prompts_padded_on_the_left_generate_what_each_does_alone(case):
    model, samples = cases()[case]()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": PAD}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    prompts = shape_batch(samples, SHAPES["packed"]).prompts()
    together = torch.stack(model.generate(**transformers_inputs(prompts), **options).logits, 1)
    for sample, logits in zip(samples, together, strict=True):
        expected = torch.cat(model.generate(**alone(model, sample.prompt()), **options).logits)
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@every_model
def test_a_repeated_batch_teaches_nothing_and_still_reaches_the_parameters(case):
    model, samples = cases()[case]()
    batch = collate(samples)
    model(**transformers_inputs(batch)).loss.backward()
    reached = [parameter for parameter in model.parameters() if parameter.grad is not None]
    model.zero_grad()
    batch.mark_repeated()
    loss = model(**transformers_inputs(batch)).loss
    loss.backward()
    assert not any(parameter.grad.any() for parameter in reached)
    assert loss == 0 or (transformers.__version__ < "5" and case != "llama" and loss.isnan())
    assert (batch.labels == -100).all()


def test_a_mixtures_views_keep_their_pixels(tmp_path):
    rows = [{"image": cell(picture(64, 32 * n, n)), "caption": f"blur {n}"} for n in (1, 2, 3)]
    source = write_parquet(tmp_path / "rows.parquet", rows)
    photos = build(source, tmp_path / "out", "--vision", "pixels")
    weights = {"photos/i2t": 1, "photos/chat_i2t": 1}
    model, keys = qwen3_vl(), set()
    for batch in islice(Mixture({"photos": photos}, weights, token_budget=256, pack=True), 4):
        assert model(**transformers_inputs(batch, model=model)).loss.isfinite()
        keys.add(batch.key)
    assert keys == set(weights)


@pytest.mark.slow
def test_real_preference_rows_reach_a_text_model_packed(shared, tmp_path):
    rows = shared / "data" / "chat" / "llamafactory" / "data" / "v1_dpo_demo.jsonl"
    flags = ["--max-sequence-length", 1500, "--overflow", "truncate", "--on-error", "skip"]
    dataset = build(rows, tmp_path / "out", *flags)
    model, batch = llama(), next(iter(Loader(dataset, token_budget=8192, pack=True)))
    assert len(batch) > 1
    for side in (batch, batch.rejected):
        logits = model(**transformers_inputs(side, model=model)).logits[0]
        sample, (_, column) = side.samples[-1], side.places[-1]
        expected = model(**alone(model, sample)).logits[0]
        torch.testing.assert_close(logits[column:][: len(sample)], expected, atol=2e-4, rtol=0)


def test_codes_without_pixels_name_the_flags():
    with pytest.raises(DatasetError, match=r"--vision pixels.*--keep-images.*text_only=True"):
        transformers_inputs(collate(varied()))


def test_codes_in_the_vocabulary_go_to_a_text_model():
    samples = varied(codes=CodeSpec("uint8", ()), code_offset=264)
    batch, model = shape_batch(samples, SHAPES["packed"]), llama(vocabulary=520)
    inputs = transformers_inputs(batch, text_only=True, model=model)
    assert (inputs["labels"] >= 264).sum() == 17
    assert model(**inputs).loss.isfinite()


def test_inputs_are_on_the_batchs_device():
    batch = collate(varied(vision="pixels")).to("meta")
    for inputs in (transformers_inputs(batch), transformers_inputs(batch.prompts())):
        assert all(value.is_meta for name, value in inputs.items() if name != "use_cache")


@pytest.mark.parametrize("frames", [1, 3])
def test_a_patch_is_repeated_as_often_as_the_model_asks(frames):
    batch = collate(drafted(talk([image(1, 1)], ["a"]), vision="pixels"))
    batch.geometry = dataclasses.replace(Geometry(), temporal_patch=frames)
    assert transformers_inputs(batch)["pixel_values"].shape == (4, 3 * frames * 256)


@pytest.mark.slow
def test_any_stored_png_loads_where_neither_the_builder_nor_a_trainer_is_imported(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("workflow", "node " * 1_000_000, zip=True)
    data = saved("RGB", "PNG", pnginfo=notes)
    (sample,) = drafted(talk([trajectory.Image(data)], ["a"]), vision="pixels")
    assert sample.image_bytes == (data,)
    torch.save(sample, tmp_path / "sample")
    script = """
import sys, torch, PIL.Image, wds_load, wds_load.adapters
PIL.Image.MAX_IMAGE_PIXELS = 100
batch = wds_load.collate([torch.load(sys.argv[1], weights_only=False)])
print(len(wds_load.adapters.transformers_inputs(batch)["pixel_values"]))
print({"wds_build", "transformers", "tinker"} & set(sys.modules))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "sample"], text=True
    )
    assert printed.split() == ["8", "set()"]
