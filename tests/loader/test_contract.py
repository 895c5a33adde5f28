"""What every kind of loader promises: its position, its state, its totals and its limits."""

import copy
import json
import pickle
import shutil
from itertools import chain, islice
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.format.freeze import partitions_of
from tests.loader.kinds import KINDS, first
from tests.loader.looking import seen, summary, targets
from tests.making import build, thinkmorph_row, write_parquet
from wds_load import Dataset, DatasetError, Loader, Mixture, collate
from wds_load.adapters import BagelDataset


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(params=[None, 12], ids=["whole", "in partitions"])
def partitions(request):
    with partitions_of(request.param):
        yield


@pytest.fixture(scope="module")
def unbroken_runs(cot):
    return {name: first(kind.open(cot), 50) for name, kind in KINDS.items()}


@pytest.fixture
def whole(kind, unbroken_runs):
    return next(unbroken_runs[name] for name in KINDS if KINDS[name] is kind)


def through_json(state):
    return json.loads(json.dumps(state))


def all_ranks(kind, dataset, world_size, state=None, **options):
    loaders = [
        kind.once(dataset, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(through_json(state))
    return loaders


# The position


@pytest.mark.parametrize("taken", [0, 5])
def test_a_look_at_one_batch_moves_nothing(kind, cot, whole, taken):
    stopped, loader = kind.open(cot), kind.open(cot)
    first(stopped, taken)
    loader.load_state_dict(state := stopped.state_dict())
    for _ in range(3):
        assert summary([next(iter(loader))]) == [whole[taken]]
        assert loader.state_dict() == state
    kept_alive = iter(loader)
    next(kept_alive)
    assert first(loader, 40) == whole[taken : taken + 40]


def test_a_look_inside_a_loop_leaves_the_loop_and_its_state(kind, cot, whole):
    loader = kind.open(cot)
    for step, batch in enumerate(islice(loader, 6)):
        next(iter(loader))
        assert summary([batch]) == [whole[step]]
        assert loader.state_dict() == loader.state_dict(after=batch)


def test_a_loop_that_is_left_and_entered_again_goes_on(kind, cot, whole):
    loader = kind.open(cot)
    assert [batch for _ in range(6) for batch in first(loader, 8)] == whole[:48]


def test_iterators_share_one_position(kind, cot, whole):
    loader = kind.open(cot)
    running = iter(loader)
    assert first(running, 4) + first(loader, 4) + first(running, 4) == whole[:12]


def test_a_first_batch_that_was_trained_on_is_no_look(kind, cot, whole):
    loader, trained = kind.open(cot), []
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for _ in range(5):
        next(iter(loader))
        optimizer.step()
        for batch in loader:
            optimizer.step()
            trained.append(batch)
            break
        assert loader.state_dict() == loader.state_dict(after=batch)
    assert summary(trained) == whole[:5]


def test_an_iterator_for_each_step_is_refused(kind, cot, whole):
    loader = kind.open(cot)
    with mock.patch("wds_load.sampling.cursor.MOST_LOOKS", 5):
        with pytest.raises(ValueError, match=r"batches = iter\(loader\)"):
            for _ in range(6):
                next(iter(loader))
        assert first(loader, 3) == whole[:3]


def test_a_state_loaded_inside_a_loop_takes_effect_at_the_next_batch(kind, cot, whole):
    loader = kind.open(cot)
    running = iter(loader)
    batches = list(islice(running, 9))
    loader.load_state_dict(loader.state_dict(after=batches[2]))
    assert first(running, 9) == whole[3:12]


def test_a_loop_over_held_out_samples_starts_afresh_unless_it_was_restored(cot):
    def held_out():
        return Loader(cot, split="validation", batch_size=2)

    loader, epoch = held_out(), summary(held_out())
    assert first(loader, 3) == first(loader, 3) == epoch[:3]
    resumed = held_out()
    resumed.load_state_dict(loader.state_dict())
    assert summary(resumed) == epoch[3:] and summary(loader) == epoch


def test_a_frameworks_seed_is_taken_unless_it_contradicts(kind, cot, whole):
    loader = kind.open(cot)
    next(iter(loader))
    loader.reseed(7)
    assert first(loader, 20) == first(kind.open(cot, seed=7), 20) != whole[:20]
    for other in (loader, kind.open(cot, seed=0)):
        with pytest.raises(ValueError, match="data_seed is 8"):
            other.reseed(8)


# The state


@pytest.mark.slow
@pytest.mark.usefixtures("partitions")
def test_a_state_or_a_copy_goes_on_with_the_next_batch_from_any_step(kind, cot):
    def fresh(rank=1):
        return kind.open(dataset, rank=rank, world_size=3)

    dataset = Dataset(cot)
    whole = first(fresh(), 40)
    loader, other, taken = fresh(), fresh(0), 0
    while taken < 24:
        for batch, _ in zip(loader, islice(other, 24 - taken), strict=False):
            taken += 1
            state = loader.state_dict()
            assert state == other.state_dict() == loader.state_dict(after=batch)
            resumed = fresh()
            resumed.load_state_dict(through_json(state))
            assert resumed.state_dict() == state
            copies = pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)
            for going_on in (resumed, copies[taken % 2]):
                assert first(going_on, 5) == whole[taken : taken + 5]


@pytest.mark.usefixtures("partitions")
def test_each_sample_comes_once_through_changes_of_the_world_size(kind, cot, train_ids):
    state, runs = None, []
    for world_size, updates in [(2, 2), (3, 1), (1, 2), (2, None)]:
        loaders = all_ranks(kind, cot, world_size, state)
        running = [iter(loader) for loader in loaders]
        taken = [list(islice(own, updates and updates * loaders[0].accumulate)) for own in running]
        assert len(set(map(len, taken))) == 1
        runs += taken
        state = loaders[0].state_dict()
    assert seen(*runs) == train_ids


@pytest.mark.slow
@pytest.mark.usefixtures("partitions")
def test_an_epoch_ends_on_the_samples_that_it_began_with(kind, source, tmp_path):
    rows = shutil.copytree(source, tmp_path / "rows")
    out = build(rows, tmp_path / "out", "--shard-size", "20KB")
    loader, old = kind.once(out), sorted(Dataset(out).sample_ids)
    before = list(islice(loader, 6))
    more = [thinkmorph_row(number) for number in range(100, 110)]
    write_parquet(rows / "Mazes/data/train-more.parquet", more)
    build(rows, out, "--shard-size", "20KB", "--append")
    (resumed,) = all_ranks(kind, out, 1, loader.state_dict())
    assert seen(before, resumed) == old
    going_on = kind.open(out)
    going_on.load_state_dict(loader.state_dict(), **({"reweight": True} if kind.weights else {}))
    later = islice(chain(going_on, going_on), 150)
    assert len({i for b in later if b.epoch == 1 for i in b.sample_ids}) == len(old) + 10


def test_a_state_of_other_settings_is_refused_and_moves_nothing(kind, cot, whole):
    loader = kind.open(cot)
    with pytest.raises(DatasetError, match="seed was 7 and is now 0"):
        loader.load_state_dict(kind.open(cot, seed=7).state_dict())
    for damaged in ([], {"version": 99}, loader.state_dict() | {"plan": "{"}):
        with pytest.raises(DatasetError, match="state"):
            loader.load_state_dict(damaged)
    with pytest.raises(ValueError, match="did not come from this"):
        loader.state_dict(after=next(iter(kind.open(cot, seed=7))))
    assert first(loader, 5) == whole[:5]


def test_a_mixture_holds_the_index_of_few_partitions(cot):
    with partitions_of(12):
        mixture = Mixture({"cot": cot}, {"cot": 1}, batch_size=2)
        assert all(islice(mixture, 40))
        assert f"{len(Dataset(cot, split='train'))}" in mixture.report().split()
        state = mixture.state_dict()
        with mock.patch("wds_load.index.selection.Selection.rows", property()):
            mixture.load_state_dict(state)
            assert len(list(islice(mixture, 40))) == 40


def test_a_mixtures_epoch_that_began_whole_ends_whole(cot):
    def fresh():
        return Mixture({"cot": cot}, {"cot": 1}, batch_size=2)

    stopped = fresh()
    first(stopped, 4)
    with partitions_of(12):
        resumed = fresh()
        resumed.load_state_dict(stopped.state_dict())
        found = first(resumed, 20)
    assert found == first(stopped, 20)


# The totals


def counted(batches):
    return tuple(map(sum, zip(*(targets(batch) for batch in batches), strict=True)))


@pytest.mark.usefixtures("partitions")
def test_every_batch_has_its_updates_totals_on_all_ranks(kind, cot):
    accumulate = 1 if kind.options else 2
    runs = [list(loader) for loader in all_ranks(kind, cot, 3, accumulate=accumulate)]
    for start in range(0, len(runs[0]), 2):
        update = [batch for run in runs for batch in run[start : start + 2]]
        found = {(batch.update_text_targets, batch.update_visual_targets) for batch in update}
        assert found == {counted(update)}
        assert {batch.loss_scale for batch in update} == {3}


def drop_odd_labels(batch):
    batch.labels[:, 1::2] = -100
    return batch


def test_the_totals_follow_a_transform_also_when_an_update_is_entered_midway(kind, cot):
    loader = kind.open(cot, transform=drop_odd_labels, accumulate=6)
    batches = [batch for _ in range(3) for batch in list(islice(loader, 4))]
    for update in (batches[:6], batches[6:]):
        assert {batch.update_text_targets for batch in update} == {counted(update)[0]}
    assert batches[0].update_text_targets < next(iter(kind.open(cot, accumulate=6))).totals.text


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda batch: (batch, "more"), lambda result: result[0]),
        (lambda batch: {"more": [copy.copy(batch)]}, lambda result: result["more"][0]),
        (lambda batch: SimpleNamespace(batch=batch), lambda result: result.batch),
    ],
)
def test_the_totals_follow_a_batch_inside_a_transforms_result(kind, cot, wrap, unwrap):
    loader = kind.open(cot, transform=lambda batch: wrap(drop_odd_labels(batch)), accumulate=6)
    update = [unwrap(result) for result in islice(loader, 6)]
    assert sum(batch.loss(batch.count_labels()) for batch in update) == pytest.approx(1)


def test_a_transform_gives_no_loss_across_a_packed_boundary(kind, cot):
    def all_tokens(batch):
        batch.labels = batch.input_ids
        return batch

    batch = next(iter(kind.open(cot, pack=True, transform=all_tokens, global_batches=1)))
    _, (_, second) = batch.places
    assert batch.labels[0, second] == -100 and batch.input_ids.min() >= 0
    assert batch.update_text_targets == batch.input_ids.shape[1] - 2


@pytest.mark.parametrize("transform", [None, copy.copy])
def test_labels_changed_in_the_loop_are_counted_or_refused(kind, cot, transform):
    alone = drop_odd_labels(next(iter(kind.open(cot, transform=transform, global_batches=1))))
    assert alone.loss(alone.count_labels()) == pytest.approx(1)
    assert alone.to("meta").loss_divisor().is_meta

    one_of_six = drop_odd_labels(next(iter(kind.open(cot, transform=transform, accumulate=6))))
    for batch in (one_of_six, one_of_six.to("meta")):
        with pytest.raises(ValueError, match="change the labels in the loader's transform"):
            batch.loss_divisor()
    one_of_six.update_text_targets = 7
    assert one_of_six.loss_divisor() == 7


def test_a_look_on_one_rank_asks_no_other_for_totals(kind, cot):
    loader = kind.open(cot, transform=drop_odd_labels, rank=0, world_size=2)
    batch = next(iter(loader))
    with mock.patch("wds_load.frameworks.totals.can_sum_over_ranks", return_value=True):
        assert batch.update_text_targets >= 2 * batch.count_labels()


def test_totals_that_cannot_be_known_are_refused(kind, cot):
    def in_the_transform(batch):
        return {"loss": drop_odd_labels(batch).labels.sum() / batch.update_text_targets}

    ranks = {"rank": 0, "world_size": 2}
    unchanged = next(iter(kind.open(cot, transform=copy.copy, **ranks)))
    assert unchanged.update_text_targets == next(iter(kind.open(cot, **ranks))).update_text_targets
    changed = next(iter(kind.open(cot, transform=drop_odd_labels, **ranks)))
    with pytest.raises(ValueError, match="needs a process group"):
        changed.loss(torch.ones(()))
    with pytest.raises(ValueError, match="counted only afterwards"):
        next(iter(kind.open(cot, transform=in_the_transform)))


def test_the_loss_is_scaled_for_accelerates_accumulation(cot):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    try:
        Accelerator(cpu=True, gradient_accumulation_steps=3)
        assert next(iter(Loader(cot, accumulate=3, rank=0, world_size=2))).loss_scale == 6
    finally:
        GradientState._reset_state()
        AcceleratorState._reset_state(reset_partial_state=True)
    assert next(iter(Loader(cot, accumulate=3, rank=0, world_size=2))).loss_scale == 2


# Ranks, splits and lengths

SRUN = {"SLURM_PROCID": "2", "SLURM_NTASKS": "3", "SLURM_STEP_NUM_TASKS": "3"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, (2, 3)),
        (SRUN | {"WORLD_SIZE": "3"}, (2, 3)),
        (SRUN | {"RANK": "1", "WORLD_SIZE": "6"}, (1, 6)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "3"}, (0, 1)),
    ],
    ids=["srun", "with WORLD_SIZE", "torchrun under srun", "a batch script"],
)
def test_slurms_ranks_are_used(kind, cot, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = kind.open(cot)
    assert (loader.rank, loader.world_size) == expected


def bagel(dataset, **options):
    def to_tensor(image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

    to_tensor.stride = 16
    return BagelDataset(dataset, transform=to_tensor, vit_transform=to_tensor, **options)


@pytest.fixture(scope="module")
def with_pixels(source, tmp_path_factory):
    flags = "--shard-size", "40KB", "--validation-fraction", 0.2, "--keep-images"
    return build(source, tmp_path_factory.mktemp("pixels") / "dataset", *flags)


def ids_from_each_reader(dataset, count, **options):
    """The distinct ids in an epoch of `count` samples, as each kind of reader gives them."""
    mixture = Mixture({"all": dataset}, {"all": 1}, max_epochs=1, **options)
    samples = islice(bagel(dataset, **options), count)
    return [
        seen(Loader(dataset, **options)),
        seen(mixture),
        sorted(sample["data_indexes"]["sample_id"] for sample in samples),
    ]


@pytest.mark.usefixtures("partitions")
@pytest.mark.parametrize(
    ("of_dataset", "of_reader", "splits"),
    [
        ({}, {}, ["train"]),
        ({}, {"split": "validation"}, ["validation"]),
        ({"split": "validation"}, {}, ["validation"]),
        ({"split": ["train", "validation"]}, {}, ["train", "validation"]),
        ({"split": None}, {"split": "train"}, ["train"]),
    ],
    ids=str,
)
def test_held_out_samples_come_only_by_name(with_pixels, of_dataset, of_reader, splits):
    wanted = sorted(s.sample_id for s in Dataset(with_pixels, split=None) if s.split in splits)
    dataset = Dataset(with_pixels, **of_dataset)
    assert ids_from_each_reader(dataset, len(wanted), **of_reader) == [wanted] * 3


def test_a_dataset_gives_held_out_samples_only_by_their_split_or_id(cot, train_ids):
    dataset = Dataset(cot)
    batches = DataLoader(dataset, batch_size=4, shuffle=True, collate_fn=collate)
    assert seen(batches) == sorted(sample.sample_id for sample in dataset) == train_ids
    held_out = dataset.validation_ids(2)
    assert [dataset[sample_id].split for sample_id in held_out] == ["validation"] * 2
    with pytest.raises(DatasetError, match="split='validation'"):
        list(Dataset(cot, subset=held_out))


@pytest.mark.usefixtures("partitions")
def test_a_bagel_worker_resumes_after_any_sample(with_pixels):
    def marks(count, **options):
        samples = islice(bagel(with_pixels, local_rank=1, world_size=3, **options), count)
        return [sample["data_indexes"] for sample in samples]

    whole = marks(45)
    for taken in (1, 7, 30):
        status = through_json({0: whole[taken - 1]["data_indexes"]})
        assert marks(15, data_status=status) == whole[taken : taken + 15]


@pytest.mark.parametrize("shape", [{}, {"pack": True}, {"buckets": True}], ids=str)
def test_no_row_passes_the_budget_unless_that_is_allowed(kind, cot, train_ids, shape):
    longest = max(Dataset(cot, split="train"), key=len)
    options = {"token_budget": len(longest) - 1, **shape}
    with pytest.raises(DatasetError, match=rf"longer than token_budget=.* has {len(longest)}\."):
        kind.open(cot, **options)
    with pytest.raises(DatasetError, match="longer than max_sequence_tokens="):
        kind.open(cot, max_sequence_tokens=len(longest) - 1, **options)
    batches = list(kind.once(cot, max_sequence_tokens=len(longest), **options))
    assert seen(batches) == train_ids
    assert all(len(b) == 1 for b in batches if b.input_ids.numel() > options["token_budget"])


@pytest.mark.slow
def test_no_row_passes_the_models_context_unless_that_is_allowed(smollm2, tmp_path):
    write_parquet(tmp_path / "book.parquet", [{"text": "And so it went on. " * 2000}])
    out = build(tmp_path / "book.parquet", tmp_path / "out", model=smollm2)
    with pytest.raises(DatasetError, match=r"context of .* 8192 tokens.*`text` view"):
        Loader(out)
    (batch,) = Loader(out, max_sequence_tokens=20_000)
    assert batch.input_ids.shape[1] > 8192
    windows = Mixture({"book": out}, {"book/text": 1}, batch_size=1, max_epochs=1)
    assert max(batch.input_ids.shape[1] for batch in windows) == 2048
