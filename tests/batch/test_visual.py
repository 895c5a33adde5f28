"""The fields that are made for many batches at once, against each sample's own."""

import pickle

import msgpack
import numpy as np
import pytest

from tests.batch.drafting import varied
from tests.making import build, thinkmorph_row, write_parquet
from tests.synthetic import random_sample, write_dataset
from wds_build.run import shards
from wds_load import Dataset, DatasetError, Loader, Sample, collate
from wds_load.batch.batch import shape_batch
from wds_load.format.spans import pack_rows
from wds_load.reading import prefetch
from wds_load.sampling.batching import Limits

SHAPES = [
    {"batch_size": 3},
    {"batch_size": 3, "pack": True},
    {"token_budget": 2048, "pack": True},
    {"token_budget": 2048, "buckets": True},
]


def in_runs(sample):
    """Its first image in two runs with a token between them, as tiles are."""
    first = sample.images[0]
    start, end = first.span.start, first.span.end
    runs = [(0, start - 1, start), (0, start + 1, end)]
    return Sample(sample.record | {"image_spans": pack_rows(runs)})


@pytest.fixture(scope="module", params=[4, 400], ids=["small", "large"])
def folder(request, tmp_path_factory):
    rng = np.random.default_rng(0)
    samples = [
        random_sample(n, rng, 9 + n, rng.integers(2, request.param, n % 4).tolist())
        for n in range(4, 64)
    ]
    samples = [in_runs(s) if s.images and n % 3 == 0 else s for n, s in enumerate(samples)]
    return write_dataset(tmp_path_factory.mktemp("visual"), samples + varied())


def assert_as_its_samples_say(batch):
    generated, images = np.zeros((2, *batch.input_ids.shape), bool)
    flat, spans = np.concatenate([s.generated_flat_mask for s in batch.samples]), []
    first = 0
    for i, (sample, (row, column)) in enumerate(zip(batch.samples, batch.places, strict=True)):
        generated[row, column : column + len(sample)] = sample.generated_sequence_mask
        for span in (span for image in sample.images for span in image.spans):
            images[row, column + span.start : column + span.end] = True
        for event in sample.transitions:
            own = [i, row, event.index, int(event.direction == "visual_to_text")]
            for part, name in enumerate(("source_sequence_spans", "target_sequence_spans")):
                spans += [[*own, part, s.start + column, s.end + column] for s in vars(event)[name]]
            for span in event.target_visual_spans:
                edges = first + span.start, first + span.end
                spans += [[*own, 2, *edges], [*own, 3, *(flat[:edge].sum() for edge in edges)]]
        first += sample.positions
    grids = np.concatenate([sample.image_grid_thw for sample in batch.samples])
    for name, expected in {
        "generated_sequence_mask": generated,
        "image_sequence_mask": images,
        "generated_flat_mask": flat,
        "image_grid_thw": grids,
        "transition_spans": np.array(spans, np.int64).reshape(-1, 7),
    }.items():
        found = getattr(batch, name).numpy()
        assert found.dtype == expected.dtype and np.array_equal(found, expected), name
        assert found.flags.c_contiguous, name


@pytest.mark.parametrize("options", SHAPES, ids=str)
def test_a_loaders_fields_are_those_of_its_samples(folder, options):
    for batch in Loader(folder, **options):
        assert_as_its_samples_say(batch)
        assert_as_its_samples_say(pickle.loads(pickle.dumps(batch)))
        assert_as_its_samples_say(pickle.loads(pickle.dumps(batch.prompts())))


def test_moving_a_batch_decodes_no_record(folder, monkeypatch):
    monkeypatch.setattr(prefetch, "SLOW_STEP_SECONDS", 60)
    monkeypatch.setattr(Sample, "__init__", None)
    moved = [batch.to("meta") for batch in Loader(folder)]
    assert all(vars(batch)["transition_spans"].is_meta for batch in moved)
    assert sum(len(batch.transition_spans) for batch in moved) > 100


@pytest.mark.parametrize("limits", [Limits(), Limits(pack=True)], ids=["padded", "packed"])
def test_a_transition_knows_its_row_and_its_target_among_the_generated_codes(limits):
    batch = shape_batch(varied(), limits)
    events = [event for own in batch.transitions for event in own]
    assert [event.row for event in events] == [0] * 2 + [0 if limits.pack else 2] * 5
    edges = [[(span.start, span.end) for span in e.target_generated_spans] for e in events]
    assert [edge for own in edges for edge in own] == [(0, 6), (6, 7), (13, 17)]
    generated = batch.visual_codes[batch.generated_flat_mask]
    for event in events:
        for a, b in zip(event.target_visual_spans, event.target_generated_spans, strict=True):
            assert a != b and batch.visual_codes[a.start : a.end].equal(generated[b.start : b.end])


def test_a_row_of_some_samples_has_no_padding():
    samples = varied()
    batch = shape_batch(samples, Limits.of(4, None, pack=True))
    assert batch.input_ids.tolist() == [np.concatenate([s.input_ids for s in samples]).tolist()]
    assert batch.token_mask.all()
    assert batch.cu_seqlens.diff().tolist() == [len(sample) for sample in samples]


@pytest.mark.parametrize(
    ("key", "rows"),
    [
        ("images", [(9999, 1, 1, 2, 2, 16)]),
        ("images", [(4, 1, 1, 3, 2, 16)]),
        ("images", [(4, 1, -1, -2, 2, 16)]),
        ("images", [(4, 1, 1, 2, 0, 16)]),
        ("images", [(4, 1, 1, 2, 2)]),
        ("image_spans", [(1, 4, 6)]),
        ("image_spans", [(0, 5, 6), (0, 4, 5)]),
        ("transitions", [(0, 2, 0, 0, 1)]),
        ("transitions", [(0, 0, 3, 0, 1)]),
        ("transitions", [(0, 0, 2, 0, 3)]),
        ("transitions", [(0, 0, 0, 0, 99)]),
    ],
    ids=str,
)
def test_a_table_that_was_written_wrong_is_named_in_its_own_batch(tmp_path, monkeypatch, key, rows):
    rng, encode = np.random.default_rng(0), shards.encode_sample
    samples = [random_sample(number, rng, 8, [2]) for number in range(8)]
    wrong = Sample(samples[5].record | {key: pack_rows(rows)})
    monkeypatch.setattr(shards, "encode_sample", lambda s: encode(wrong if s is samples[5] else s))
    for batch in Loader(write_dataset(tmp_path, samples), batch_size=1, shuffle=False):
        if batch.step == 5:
            with pytest.raises(DatasetError, match=f"{wrong.sample_id} is damaged"):
                batch.to("meta")
        else:
            assert_as_its_samples_say(batch)


def test_columns_come_by_name_with_none_for_a_sample_that_lacks_one():
    given = [{"score": 0.5, "tags": ["a", "b"]}, {}, {"score": 2, "hard": True}]
    samples = [
        Sample(sample.record | {"columns": msgpack.packb(own)})
        for sample, own in zip(varied(), given, strict=False)
    ]
    assert collate(samples).to("meta").columns == {
        "score": [0.5, None, 2],
        "tags": [["a", "b"], None, None],
        "hard": [None, None, True],
    }


def test_a_samples_group_and_score_are_those_that_chose_its_split(tmp_path):
    rows = [thinkmorph_row(number, pid=f"p{number % 10}") for number in range(20)]
    write_parquet(tmp_path / "rows" / "train.parquet", rows)
    build(tmp_path / "rows", tmp_path / "data", "--group-by", "pid", "--validation-fraction", 0.5)
    samples = list(Dataset(tmp_path / "data", split=None))
    assert {(s.split, s.split_score < 0.5) for s in samples} == {
        ("train", False),
        ("validation", True),
    }
    assert (
        len({s.group for s in samples}) == len({(s.group, s.source["pid"]) for s in samples}) == 10
    )
