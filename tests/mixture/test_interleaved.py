"""Documents with images among their texts, and the windows that the text view cuts them into."""

import random

import numpy as np
import pytest

from tests.making import build, cell, picture, write_parquet
from wds_load import Dataset, DatasetError, Mixture
from wds_load.inspect.cli import main as inspect

END, START, CLOSE, PAD = 256, 259, 260, 261


def documents(folder, *flags):
    rng, rows = random.Random(0), []
    for number in range(12):
        kinds = [True, *(rng.random() < 0.5 for _ in range(rng.randint(1, 14)))]
        texts = [f"<{number}.{n}>" * rng.randint(1, 9) if t else None for n, t in enumerate(kinds)]
        sizes = [(32 * rng.randint(1, 4), 32 * rng.randint(1, 3)) for _ in kinds]
        images = [
            None if t else cell(picture(*size, rng.randrange(99)))
            for t, size in zip(kinds, sizes, strict=True)
        ]
        rows.append({"texts": texts, "images": images})
    source = write_parquet(folder / "rows.parquet", rows)
    return build(source, folder / "out", "--keep-images", "--scaffold", "[]", *flags)


def test_text_has_loss_and_given_images_have_none(tmp_path):
    row = {"texts": ["a", None, "b"], "images": [None, cell(picture(64, 32)), None]}
    source = write_parquet(tmp_path / "rows.parquet", [row])
    (given,) = Dataset(build(source, tmp_path / "given"))
    assert given.input_ids.tolist() == [97, START, PAD, PAD, CLOSE, 98, END]
    assert given.labels.tolist() == [97, -100, -100, -100, -100, 98, END]
    assert not given.generated_sequence_mask.any()
    (drawn,) = Dataset(build(source, tmp_path / "drawn", "--generate-images", "--scaffold", "!"))
    assert drawn.labels.tolist() == [97, 33, START, -100, -100, -100, 98, END]
    assert drawn.generated_sequence_mask.nonzero()[0].tolist() == [3, 4]
    assert [event.direction for event in drawn.transitions] == ["text_to_visual", "visual_to_text"]


@pytest.mark.parametrize("flags", [(), ("--generate-images",)])
@pytest.mark.parametrize("window", [34, 47, 100])
@pytest.mark.slow
def test_windows_hold_every_image_once_and_whole(tmp_path, flags, window):
    out = documents(tmp_path, *flags)
    assert inspect(["verify", str(out)]) == 0
    found = {}
    for batch in Mixture({"d": out}, {"d/text": 1}, window=window, batch_size=1):
        if batch.epoch:
            break
        (sample,) = batch.samples
        sample.check()
        ids = sample.input_ids.tolist()
        assert 0 < len(ids) <= window
        assert ids.count(START) == ids.count(CLOSE) == len(sample.images) == len(sample.image_bytes)
        assert ids.count(PAD) == len(batch.visual_codes)
        assert batch.generated_flat_mask.tolist() == [bool(flags)] * ids.count(PAD)
        found.setdefault(sample.sample_id, []).append(sample)

    def images(sample):
        codes, spans = sample.visual_codes_packed, (image.code_span for image in sample.images)
        return list(
            zip(sample.image_bytes, (codes[s.start : s.end].tobytes() for s in spans), strict=True)
        )

    def letters(sample):
        """The text that is predicted. Nothing predicts a first token."""
        labels = sample.labels[1:]
        return labels[(labels >= 0) & ~np.isin(labels, [*b"[]", START])].tolist()

    for whole in Dataset(out):
        windows = found[whole.sample_id]
        assert sorted(image for each in windows for image in images(each)) == sorted(images(whole))
        assert sorted(i for each in windows for i in letters(each)) == sorted(letters(whole))
    assert max(map(len, found.values())) > 2


def test_a_window_too_short_for_an_image_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="needs a window of 30"):
        Mixture({"d": documents(tmp_path)}, {"d/text": 1}, window=20, batch_size=1)
