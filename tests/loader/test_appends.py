"""A dataset that grows while it is trained on."""

import json
import shutil
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.format.test_stored import FLAGS, STORED, expected, small_following, small_readers
from tests.loader.looking import ranks, seen, summary
from tests.making import build, thinkmorph_row, write_parquet
from wds_build.run import finish, report
from wds_load import Dataset, DatasetError, Loader
from wds_load.index import dataset_files
from wds_load.inspect.cli import main as inspect


def add(folder, task, count=20, *flags):
    """Build or append a file of that task's rows."""
    rows = [{"question": f"{task} {n}" + " ?" * (n % 9), "answer": "yes"} for n in range(count)]
    write_parquet(folder / "rows" / task / "train.parquet", rows)
    more = ["--append"] * (folder / "out").exists()
    return build(folder / "rows", folder / "out", "--shard-size", "8KB", *more, *flags)


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_state_finishes_its_epoch_on_what_it_knew(tmp_path, world_size):
    sources, settings = (
        [add(tmp_path / "a", "Middle"), add(tmp_path / "b", "Other")],
        {"batch_size": 3},
    )
    old, loaders = sorted(Dataset(sources).sample_ids), ranks(sources, 2, **settings)
    before = [list(islice(loader, 2)) for loader in loaders]
    state = loaders[0].state_dict()
    rest = [summary(loader) for loader in ranks(sources, world_size, state, **settings)]
    add(tmp_path / "a", "Added")
    loaders = ranks(sources, world_size, state, **settings)
    runs = [[next(iter(loader))] for loader in loaders]
    # A state that is saved in that epoch survives a further append.
    add(tmp_path / "b", "Later")
    loaders = ranks(sources, world_size, loaders[0].state_dict(after=runs[0][0]), **settings)
    assert len(loaders[0]) == 2 + len(rest[0])
    runs = [run + list(loader) for run, loader in zip(runs, loaders, strict=True)]
    assert [*map(summary, runs)] == rest and seen(*before, *runs) == old
    assert seen(*loaders) == sorted(Dataset(sources).sample_ids) and len(Dataset(sources)) == 80


def delivered(*runs):
    """The ids of each step of those ranks' next iteration, by epoch and step."""
    return {(step[0].epoch, step[0].step): seen(step) for step in zip(*runs, strict=True)}


def named(loader, updates):
    return {place: sorted(loader.samples_at(*place)) for place in updates}


@pytest.mark.parametrize("taken", [0, 2, 7])
def test_samples_at_names_what_was_delivered_on_either_side_of_an_append(tmp_path, taken):
    loader = Loader(add(tmp_path, "Middle"), batch_size=3)
    old = delivered(loader)
    loader.set_epoch(1)
    old |= delivered(islice(loader, taken))
    (resumed,) = ranks(add(tmp_path, "Added"), 1, loader.state_dict(), batch_size=3)
    assert named(resumed, old) == old
    # A state that is saved before that epoch's end knows as much.
    (resumed,) = ranks(tmp_path / "out", 1, resumed.state_dict(), batch_size=3)
    if taken:
        assert named(resumed, old) == old
        old |= delivered(islice(resumed, 7 - taken))
    new = delivered(resumed) | delivered(resumed)
    assert len(new) == 28 and named(resumed, new) == new
    assert not taken or named(resumed, old) == old

    # Later states do not hold the dataset's earlier extents, so they refuse its earlier epochs.
    add(tmp_path, "Later")
    for _ in range(2):
        (resumed,) = ranks(tmp_path / "out", 1, resumed.state_dict(), batch_size=3)
        assert named(resumed, new) == new
        with pytest.raises(ValueError, match=f"epoch {max(old)[0]} came before an append"):
            resumed.samples_at(*max(old))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
def test_samples_at_knows_an_epoch_whose_state_the_workers_have_loaded(tmp_path):
    def stateful(loader):
        return StatefulDataLoader(loader, batch_size=None, num_workers=2)

    batches = stateful(Loader(add(tmp_path, "Middle"), batch_size=3))
    old, state = delivered(islice(batches, 2)), batches.state_dict()
    loader = Loader(add(tmp_path, "Added"), batch_size=3)
    batches = stateful(loader)
    batches.load_state_dict(state)
    for batch in batches:
        old |= delivered([batch])
        assert sorted(loader.samples_at(0, batch.step)) == seen([batch])
    (asked,) = ranks(tmp_path / "out", 1, loader.state_dict(after=batch), batch_size=3)
    assert len(old) == 7 and named(asked, old) == old

    later = list(batches)
    new = delivered(later)
    (asked,) = ranks(tmp_path / "out", 1, loader.state_dict(after=later[0]), batch_size=3)
    assert len(new) == 14 and named(loader, new) == named(asked, new) == new
    with pytest.raises(ValueError, match="epoch 0 came before an append"):
        asked.samples_at(0, 0)
    loader.load_state_dict(loader.state_dict(after=batch))
    assert named(loader, old) == old


def test_samples_at_names_a_released_states_epoch_in_that_order():
    loaders = [
        small_readers(STORED / "v1" / "dataset", rank=r, world_size=2)["budget"] for r in (0, 1)
    ]
    for loader in loaders:
        loader.load_state_dict(expected("v1")["states"]["budget"])
    old, new = delivered(*loaders), delivered(*loaders)
    assert old and named(loader, old | new) == old | new
    loader.load_state_dict(loader.state_dict())
    assert named(loader, new) == new
    with pytest.raises(ValueError, match="a change of the order"):
        loader.samples_at(*min(old))


def test_an_append_of_other_samples_changes_nothing(tmp_path):
    loader = Loader(add(tmp_path, "Middle"), tasks="Middle", batch_size=3)
    batches = iter(loader)
    next(batches)
    resumed = Loader(add(tmp_path, "Added"), tasks="Middle", batch_size=3)
    resumed.load_state_dict(loader.state_dict())
    assert summary([*resumed, *resumed]) == summary([*batches, *loader])
    with pytest.raises(DatasetError, match="samples was"):
        Loader(tmp_path / "out", tasks="Added", batch_size=3).load_state_dict(loader.state_dict())


@pytest.mark.slow
def test_workers_finish_the_old_epoch_too(tmp_path):
    loader = Loader(add(tmp_path, "Middle"), batch_size=3)
    batches = iter(loader)
    next(batches)
    resumed = Loader(add(tmp_path, "Added"), batch_size=3)
    resumed.load_state_dict(loader.state_dict())
    workers = DataLoader(resumed, batch_size=None, num_workers=2, persistent_workers=True)
    assert summary(rest := [*iter(workers)]) == summary(batches)
    assert resumed.state_dict(after=rest[-1]) == loader.state_dict()
    assert len(seen(workers)) == 40


def test_a_released_state_survives_an_append_to_its_dataset(tmp_path):
    out, rows = (
        shutil.copytree(STORED / "v1" / name, tmp_path / name) for name in ("dataset", "rows")
    )
    write_parquet(rows / "Mazes" / "more.parquet", [thinkmorph_row(n) for n in range(50, 58)])
    loader = small_readers(build(rows, out, *FLAGS, "--append"), rank=0, world_size=1)["budget"]
    loader.load_state_dict(expected("v1")["states"]["budget"])
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert small_following(loader)[:-2] == expected("v1")["batches"]["budget"][:-2]
    assert seen(loader) == sorted(Dataset(out, split="train", tasks="Mazes").sample_ids)


@pytest.mark.slow
def test_the_index_grows_in_proportion(tmp_path):
    sizes = []
    for number in range(8):
        out = add(tmp_path, f"Task{number}")
        sizes.append(sum(file.stat().st_size for file in (out / "index").iterdir()))
    assert sizes[-1] < 8.1 * sizes[0]


@pytest.mark.slow
def test_small_pieces_tables_of_shards_and_spilt_hashes_give_the_same_dataset(
    tmp_path, monkeypatch
):
    def made(name):
        for task in ("One", "Two"):
            out = add(tmp_path / name, task, 60, "--validation-fraction", 0.3)
        assert inspect(["verify", str(out)]) == 0
        catalog = Dataset(out).catalog
        found = [*catalog.shards], catalog.manifest.statistics, summary(Loader(out))
        return found, json.loads((out / "dataset.json").read_text())

    usual, plain = made("usual")
    monkeypatch.setattr(finish, "CHUNK_SAMPLES", 20)
    monkeypatch.setattr(report, "HELD_BYTES", 100)
    for module in (finish, dataset_files):
        monkeypatch.setattr(module, "TABLE_SHARDS", 5)
    small, tabled = made("small")
    assert small == usual and len(tabled["index"]) > len(plain["index"]) == 2
    assert len(tabled["shard_tables"]) == len(plain["shards"]) // 5 > 2 and "shards" not in tabled
