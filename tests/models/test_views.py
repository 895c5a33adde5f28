"""Views, pairs, truncation and the inspector, on tiled images and on videos with merged frames."""

from itertools import islice

import pytest
import torch

from tests.making import build
from tests.models import clips
from tests.models.chats import IMAGE, VIDEO, own_inputs, turn, write_images, write_rows
from wds_load import Dataset, DatasetError, Loader, Mixture
from wds_load.adapters import transformers_inputs
from wds_load.inspect.cli import main as inspect
from wds_load.views.registry import VIEWS
from wds_load.views.view import Draw, ViewContext, ViewSettings

pytestmark = pytest.mark.slow

SIZES = [(70, 45), (30, 90), (200, 200)]
every_form = pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "internvl"])


def assert_within_bounds(folder, view):
    """A view plans its batches by a bound on each example's length, which none may pass."""
    dataset = Dataset(folder, split=None)
    context = ViewContext(dataset.catalog, dataset.catalog, ViewSettings.of(None, 0, None, None))
    planned, records = VIEWS[view].examples(context, dataset.rows), list(dataset)
    requests = [(records[row], n, Draw(*[0.5] * 5)) for n, row in enumerate(planned.rows)]
    assert ([len(sample) for sample in planned.make(requests)] <= planned.lengths).all()


def build_rows(family, folder, rows, *flags):
    dataset = build(write_rows(folder, rows), folder / "out", *flags, model=family.folder)
    assert inspect(["verify", str(dataset)]) == 0
    for sample in Dataset(dataset, split=None):
        assert inspect(["show", str(dataset), sample.sample_id]) == 0
    return dataset


def video(folder, name):
    pytest.importorskip("av")
    return clips.write_file(folder, name)


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3", "smolvlm", "gemma3", "internvl", "llava"])
def test_a_caption_is_described_as_the_processor_would_ask(tiny, name, tmp_path):
    family = tiny(name)
    rows = [{"image": file, "caption": "A blur."} for file in write_images(tmp_path, SIZES)]
    dataset = build_rows(family, tmp_path, rows)
    assert_within_bounds(dataset, "i2t")
    for batch in islice(Mixture({"d": dataset}, {"d/i2t": 1}, batch_size=1), len(SIZES)):
        size = SIZES[batch.samples[0].source["row"]]
        chat = [turn("user", IMAGE), turn("assistant", "A blur.")], [size]
        ours, theirs = transformers_inputs(batch), own_inputs(family.processor, chat)
        assert ours["input_ids"].tolist() == theirs["input_ids"].tolist()
        torch.testing.assert_close(ours["pixel_values"], theirs["pixel_values"])


@every_form
def test_each_view_of_a_video_reaches_the_model(tiny, name, tmp_path):
    family = tiny(name)
    rows = [
        {"video": video(tmp_path, file), "caption": "A ramp."} for file in ("short.mp4", "long.mov")
    ]
    dataset = build_rows(family, tmp_path, rows, "--frames", 7)
    # How many of 3 and of 7 frames the user gives.
    for view, given in {"v2t": (3, 7), "t2v": (0, 0), "vcont": (1, 3), "i2v": (1, 1)}.items():
        assert_within_bounds(dataset, view)
        mixture = Mixture({"d": dataset}, {f"d/{view}": 1}, batch_size=1, caption_dropout=0)
        for batch in islice(mixture, 2):
            (sample,) = batch.samples
            count = given[sample.source["row"]]
            assert sum(not image.generated for image in sample.images) == count
            if view != "v2t":
                with pytest.raises(DatasetError, match="would learn no picture"):
                    transformers_inputs(batch)
                batch = batch.prompts()
            inputs = transformers_inputs(batch)
            merged = inputs["video_grid_thw"][0, 0] if "video_grid_thw" in inputs else 0
            assert merged == ((count + 1) // 2 if "qwen" in name and count > 1 else 0)
            with torch.no_grad():
                assert family.model(**inputs).logits.isfinite().all()
            text = family.processor.tokenizer.decode(sample.input_ids)
            if name == "qwen3_vl" and count == 7:
                assert "<14.1 seconds>" in text


@every_form
def test_both_sides_of_a_pair_have_the_logits_that_they_have_alone(tiny, name, tmp_path):
    family, asked = tiny(name), turn("user", IMAGE, VIDEO, "Which?")
    media = {"images": write_images(tmp_path, SIZES[:1]), "videos": [video(tmp_path, "short.mp4")]}
    answers = {"chosen": [turn("assistant", "This.")], "rejected": [turn("assistant", "No other.")]}
    (batch,) = Loader(build_rows(family, tmp_path, [{"prompt": [asked]} | answers | media]))
    for side, (key, answer) in zip((batch, batch.rejected), answers.items(), strict=True):
        source = write_rows(tmp_path, [{"messages": [asked, *answer]} | media])
        (alone,) = Loader(build(source, tmp_path / key, model=family.folder))
        ours, expected = (family.model(**transformers_inputs(b)).logits for b in (side, alone))
        torch.testing.assert_close(ours[:, : expected.shape[1]], expected, atol=2e-4, rtol=0)


@every_form
@pytest.mark.parametrize("medium", [IMAGE, VIDEO], ids=["image", "video"])
def test_truncation_never_cuts_into_an_image_or_a_video(tiny, name, medium, tmp_path):
    family, said = tiny(name), turn("assistant", "So.")
    row = {"messages": [turn("user", medium, "One."), said, turn("user", medium), said]}
    if medium == IMAGE:
        row["images"] = write_images(tmp_path, SIZES[:2])
    else:
        row["videos"] = [video(tmp_path, "short.mp4")] * 2
    (whole,) = Dataset(
        build(write_rows(tmp_path, [row]), tmp_path / "whole", model=family.folder), split=None
    )
    limit = whole.images[-1].span.end - 1
    flags = "--overflow", "truncate", "--max-sequence-length", limit
    (batch,) = Loader(build_rows(family, tmp_path, [row], *flags))
    (cut,) = batch.samples
    assert len(cut) == whole.loss_spans[0].end and 2 * len(cut.images) == len(whole.images)
    assert family.model(**transformers_inputs(batch)).loss.isfinite()
