import shutil
from collections import Counter

import pytest

from tests.loader.looking import ranks, seen, summary, targets
from tests.making import build, thinkmorph_source
from wds_load import Dataset, DatasetError, Loader

SHAPES = [
    {"batch_size": 4},
    {"token_budget": 900},
    {"token_budget": 1024, "pack": True},
    {"token_budget": 1024, "buckets": True},
    {"batch_size": 3, "token_budget": 700, "pool_bytes": 30_000, "lanes": 2},
    {"batch_size": 5, "shuffle": False},
]


@pytest.mark.slow
def test_two_ranks_load_each_photograph_once(photo_dataset):
    first, second = (list(loader) for loader in ranks(photo_dataset, 2))
    assert len(first) == len(second)
    assert len(set(seen(first, second))) == len(seen(first, second)) == 44
    assert seen(first, second) == sorted(sample.sample_id for sample in Dataset(photo_dataset))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("world_size", "accumulate"), [(1, 1), (3, 1), (2, 3), (70, 1)])
@pytest.mark.slow
def test_equal_steps_and_each_sample_once(cot, train_ids, shape, world_size, accumulate):
    loaders = ranks(Dataset(cot), world_size, accumulate=accumulate, **shape)
    steps = len(loaders[0])
    assert steps % accumulate == 0
    for epoch in range(2):
        assert {len(loader) for loader in loaders} == {steps}
        runs = [list(loader) for loader in loaders]
        assert seen(*runs) == train_ids
        for run in runs:
            places = [(b.epoch, b.step, b.micro_step) for b in run]
            assert places == [(epoch, step, step % accumulate) for step in range(steps)]
            assert all(len(b) <= shape.get("batch_size", 99) for b in run)
            assert all(b.input_ids.numel() <= shape.get("token_budget", 1e9) for b in run)


@pytest.mark.slow
def test_batches_hold_the_stored_samples(cot):
    stored = {sample.sample_id: sample for sample in Dataset(cot)}
    batches = list(Loader(cot))
    assert max(map(len, batches)) == 8
    for batch in batches:
        for row, sample_id in enumerate(batch.sample_ids):
            real = batch.attention_mask[row] == 1
            assert batch.input_ids[row][real].tolist() == stored[sample_id].input_ids.tolist()
            assert batch.labels[row][real].tolist() == stored[sample_id].labels.tolist()


def test_even_splits_batches_and_repeats_only_if_it_must(cot, train_ids):
    assert not any(b.repeated for loader in ranks(cot, 7, batch_size=8) for b in loader)
    world_size = len(train_ids) - 2
    runs = [list(loader) for loader in ranks(Dataset(cot), world_size, batch_size=1)]
    assert sum(b.repeated for run in runs for b in run) == world_size - 2
    assert seen(*runs) == train_ids


def test_repeat_fills_the_last_update_with_marked_copies(cot, train_ids):
    natural = len(Loader(cot, batch_size=4))
    runs = [list(loader) for loader in ranks(cot, natural - 1, batch_size=4, tail="repeat")]
    copies = [b.sample_ids for run in runs for b in run if b.repeated]
    assert len(copies) == natural - 2
    assert all(c in [b.sample_ids for run in runs for b in run if not b.repeated] for c in copies)
    assert seen(*runs) == train_ids


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.slow
def test_drop_drops_another_remainder_each_epoch(cot, train_ids, shuffle):
    loaders = ranks(Dataset(cot), len(train_ids) - 5, batch_size=1, tail="drop", shuffle=shuffle)
    kept = [seen(*loaders) for _ in range(3)]
    assert [len(set(ids)) for ids in kept] == [len(train_ids) - 5] * 3
    assert len({tuple(ids) for ids in kept}) == 3


def test_dropping_everything_is_refused(cot):
    with pytest.raises(DatasetError, match=r"drop every batch.*world_size=4, accumulate=3"):
        Loader(cot, batch_size=8, tail="drop", rank=0, world_size=4, accumulate=3)


@pytest.mark.parametrize("tail", ["even", "drop", "repeat"])
@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.slow
def test_an_update_knows_its_targets_on_all_ranks(cot, shape, tail):
    runs = [list(loader) for loader in ranks(cot, 3, accumulate=2, tail=tail, **shape)]
    for first in range(0, len(runs[0]), 2):
        update = [batch for run in runs for batch in run[first : first + 2]]
        counted = tuple(map(sum, zip(*(targets(b) for b in update if not b.repeated), strict=True)))
        assert {(b.update_text_targets, b.update_visual_targets) for b in update} == {counted}
        assert min(counted) > 0


def test_a_sample_over_the_longest_allowed_is_refused_by_id(cot):
    longest = max(Dataset(cot, split="train"), key=len)
    Loader(cot, max_sequence_tokens=len(longest))
    with pytest.raises(DatasetError, match=rf"{longest.sample_id} \({len(longest)} tokens\)"):
        Loader(cot, max_sequence_tokens=len(longest) - 1)


@pytest.mark.parametrize("split", ["train", "validation", ["validation", "train"]])
@pytest.mark.parametrize("tasks", [None, "Charts", ["Charts", "Mazes"]])
def test_splits_and_tasks(cot, split, tasks):
    every = Dataset(cot, split=None)
    wanted = [s for s in every if s.split in split and (not tasks or s.task in tasks)]
    assert wanted
    assert seen(*ranks(cot, 2, split=split, tasks=tasks)) == sorted(s.sample_id for s in wanted)


@pytest.mark.parametrize(
    ("choice", "offered"), [({"split": "test"}, "validation"), ({"tasks": "Maze"}, "Charts")]
)
def test_an_unknown_split_or_task_is_refused_with_the_known_ones(cot, choice, offered):
    with pytest.raises((DatasetError, ValueError), match=offered):
        Loader(cot, **choice)


def test_a_list_of_datasets_loads_as_one(cot, train_ids, tmp_path):
    other = build(thinkmorph_source(tmp_path / "source", Jigsaws=9), tmp_path / "other")
    both = sorted(train_ids + Dataset(other, split="train").sample_ids)
    assert seen(*ranks([cot, other], 2)) == both
    tasks = Counter(task for batch in Loader([cot, other]) for task in batch.tasks)
    assert set(tasks) == {"Mazes", "Charts", "Jigsaws"}


@pytest.mark.slow
def test_datasets_of_different_models_are_refused_by_name(cot, photo_dataset):
    with pytest.raises(DatasetError, match="tokenizer") as refusal:
        Loader([cot, photo_dataset])
    assert str(cot) in str(refusal.value) and str(photo_dataset) in str(refusal.value)


def test_the_order_follows_from_the_seed_the_epoch_and_the_content(cot, tmp_path):
    loader = Loader(cot)
    epochs = [[batch.sample_ids for batch in loader] for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2] != epochs[0]
    assert [batch.sample_ids for batch in Loader(cot, seed=1)] not in epochs
    moved = Loader(shutil.copytree(cot, tmp_path / "moved"))
    for epoch in (2, 0, 0):
        moved.set_epoch(epoch)
        assert [batch.sample_ids for batch in moved] == epochs[epoch]
    assert [batch.sample_ids for batch in moved] == epochs[1]


def test_without_shuffling_every_epoch_is_in_stored_order(cot):
    loader, stored = Loader(cot, shuffle=False), Dataset(cot, split="train").sample_ids
    for _ in range(2):
        assert [i for batch in loader for i in batch.sample_ids] == stored


def test_an_iterator_that_is_never_advanced_uses_no_epoch(cot):
    loader = Loader(cot)
    iter(loader)
    assert summary(loader) == summary(Loader(cot))
    iter(loader)
    assert loader.epoch == next(iter(loader)).epoch == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"tail": "pad"},
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"accumulate": 0},
        {"seed": "1"},
        {"lanes": -1},
        {"pool_bytes": None},
        {"rank": 2, "world_size": 2},
        {"rank": -1},
        {"world_size": 0},
        {"pack": True},
        {"max_sequence_tokens": 0},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(cot, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Loader(cot, **bad)


@pytest.mark.parametrize("epoch", [-1, 0.5, True, 1 << 70])
def test_a_bad_epoch_is_refused(cot, epoch):
    with pytest.raises(ValueError, match="epoch"):
        Loader(cot).set_epoch(epoch)
