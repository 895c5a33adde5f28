"""Damaged samples and those in `skip=`: named, or left out with nothing else changed."""

import json
import math
import re
import shutil
import warnings
from itertools import islice

import numpy as np
import pytest

from tests.loader import launching
from tests.loader.damaging import flip
from tests.loader.looking import ranks, summary, targets
from tests.making import build, picture, thinkmorph_source
from tests.synthetic import random_sample, write_dataset
from wds_load import Dataset, DatasetError, Loader, Mixture, collate
from wds_load.errors import MissingFileError, StoreError, UsageError
from wds_load.storage.local import LocalStore

pytestmark = pytest.mark.filterwarnings("ignore:.*It is left out")
IDS = [f"{number:024x}" for number in range(24)]


def written(folder, positions=3):
    rng = np.random.default_rng(0)
    samples = [random_sample(n, rng, 9 + 3 * n, [positions + n, 2]) for n in range(len(IDS))]
    return write_dataset(folder, samples, 8 * 128 * positions + 40_000)


@pytest.fixture
def small(tmp_path):
    return written(tmp_path / "data")


@pytest.fixture(params=[3, 400], ids=["small", "large"])
def folder(request, tmp_path):
    """Small samples are checked a group at a time, and large ones a batch at a time."""
    return written(tmp_path / "data", request.param)


def test_the_error_names_the_sample_and_comes_after_every_batch_before_it(folder):
    flip(folder, IDS[13], 0.001)
    loader, taken = Loader(folder, batch_size=1, shuffle=False), []
    named = f"checksum. That is sample {IDS[13]}, from row 13 of random.parquet"
    with pytest.raises(DatasetError, match=named):
        taken.extend(batch.sample_ids[0] for batch in loader)
    assert taken == IDS[:13]
    for read in (lambda: list(Dataset(folder)), lambda: Dataset(folder, on_damage="skip")[13]):
        with pytest.raises(DatasetError, match=named):
            read()

    # The remedy that it gives works from the very state at which the run stopped.
    resumed = Loader(Dataset(folder, skip=[IDS[13]]), batch_size=1, shuffle=False)
    resumed.load_state_dict(loader.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [b.sample_ids[0] for b in resumed if not b.repeated] == IDS[14:]


@pytest.mark.parametrize("way", ["damage", "skip"])
@pytest.mark.parametrize(
    "options",
    [{"batch_size": 3}, {"batch_size": 3, "pack": True}, {"token_budget": 1024, "buckets": True}],
    ids=str,
)
def test_nothing_changes_but_the_batches_that_lose_a_sample(folder, way, options):
    options = options | {"world_size": 2, "accumulate": 2}
    before, sound = [list(loader) for loader in ranks(folder, **options)], list(Dataset(folder))
    # All of one batch, one of another, and the first choice for a stand-in.
    lost = {*before[0][1].sample_ids, before[1][-1].sample_ids[0], IDS[0]}
    if way == "damage":
        for place, sample_id in enumerate(sorted(lost)):
            flip(folder, sample_id, place % 2)
    dataset = Dataset(folder, **({"on_damage": "skip"} if way == "damage" else {"skip": lost}))
    assert list(dataset) == [sample for sample in sound if sample.sample_id not in lost]

    for whole, loader in zip(before, ranks(dataset, **options), strict=True):
        for planned, batch in zip(whole, loader, strict=True):
            assert batch.skipped_ids == tuple(i for i in planned.sample_ids if i in lost)
            assert summary([batch])[0][1] == summary([planned])[0][1], "the totals changed"
            kept = [sample for sample in planned.samples if sample.sample_id not in lost]
            assert batch.repeated == (planned.repeated or not kept)
            if kept:
                assert batch.samples == kept and targets(batch) == targets(collate(kept))
                assert batch.visual_codes_packed.equal(collate(kept).visual_codes_packed)
            else:
                assert len(batch) == 1 and batch.sample_ids[0] not in lost
        skipped = sum(i in lost for planned in whole for i in planned.sample_ids)
        assert loader.stats()["skipped_samples"] == skipped


@pytest.mark.parametrize("seed", range(6))
def test_a_damaged_head_spoils_no_field_of_the_batches_beside_it(tmp_path, seed):
    """A group's tables are decoded together, before the heads of its later batches are checked."""
    folder, rng = written(tmp_path, 400), np.random.default_rng(seed)
    sound = {sample.sample_id: sample for sample in Dataset(folder)}
    (shard,) = [s for s in folder.rglob("*.tar") if f"{IDS[11]}.msg".encode() in s.read_bytes()]
    data = bytearray(shard.read_bytes())
    key = (b"\xa6images", b"\xabtransitions")[seed % 2]
    data[data.index(key, data.index(IDS[11].encode())) + len(key) + rng.integers(-2, 24)] ^= 0x10
    shard.write_bytes(data)
    for batch in Loader(Dataset(folder, on_damage="skip"), batch_size=1, shuffle=False):
        expected = collate([sound[batch.sample_ids[0]]])
        expected.repeated = batch.repeated
        for name in ("generated_sequence_mask", "image_grid_thw", "transition_spans"):
            assert getattr(batch, name).equal(getattr(expected, name))
        assert batch.repeated == (batch.step == 11)


def test_each_damaged_sample_warns_once_up_to_the_limit(small):
    for number in (3, 9):
        flip(small, IDS[number])
    loader = Loader(Dataset(small, on_damage="skip", max_damaged=2))
    with pytest.warns(UserWarning) as warned:
        assert [sum(map(len, loader)) for _ in range(3)] == [22] * 3
    assert sorted(re.search(r"from row (\d+)", str(w.message))[1] for w in warned) == ["3", "9"]
    flip(small, IDS[20])
    with pytest.raises(DatasetError, match=f"{IDS[20]}.*more than max_damaged=2"):
        list(loader)


def test_a_lost_shard_and_a_failing_store_still_raise(small, monkeypatch, uncached):
    dataset, shard = Dataset(small, on_damage="skip"), flip(small, IDS[5])

    def failing(*_):
        raise StoreError("the network is down")

    for name in ("read_into", "read"):
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="network is down"):
            patch.setattr(LocalStore, name, failing)
            list(Loader(dataset))
    shard.write_bytes(shard.read_bytes()[:-512])
    with pytest.raises(DatasetError, match="is cut"):
        list(Loader(dataset))
    shard.unlink()
    with pytest.raises(MissingFileError, match=shard.name):
        list(Loader(dataset))


def test_a_cache_does_not_keep_damage_that_its_store_has_lost(small, tmp_path, s3, s3_server):
    def ids(**options):
        s3_server.put_folder(small, s3)
        dataset = Dataset(s3, cache_dir=tmp_path / "cache", cache_bytes=1 << 26, **options)
        return sorted(i for batch in Loader(dataset) for i in batch.sample_ids)

    flip(small, IDS[5])
    assert ids(on_damage="skip") == IDS[:5] + IDS[6:]
    flip(small, IDS[5])
    assert ids() == IDS


def test_a_narrowed_dataset_keeps_the_policy_and_adds_to_skip(small):
    flip(small, IDS[2])
    first = Dataset(small, on_damage="skip", skip=[IDS[10].upper(), IDS[10]])
    second = Dataset(first, subset=IDS[:12], skip=IDS[0])
    assert [sample.sample_id for sample in second] == [IDS[1], *IDS[3:10], IDS[11]]
    with pytest.raises(DatasetError, match=f"{IDS[0]} is in skip="):
        second[IDS[0]]
    with pytest.raises(DatasetError, match="checksum"):
        list(Dataset(first, on_damage="raise"))
    with pytest.raises(DatasetError, match="every sample is damaged or in skip="):
        list(Loader(Dataset(first, subset=[IDS[2], IDS[10]])))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"on_damage": "ignore"}, UsageError, "'ignore': choose from raise, skip"),
        ({"max_damaged": 3}, UsageError, "no effect without"),
        ({"on_damage": "skip", "max_damaged": -1}, UsageError, "max_damaged is -1"),
        ({"skip": [3]}, UsageError, "skip holds 3"),
        ({"skip": [IDS[0], "f" * 24]}, DatasetError, f"skip lists '{'f' * 24}'"),
    ],
)
def test_wrong_arguments_are_refused(small, options, error, message):
    with pytest.raises(error, match=message):
        Dataset(small, **options)


@pytest.mark.parametrize("key", ["a", "a/t2i"])
def test_a_mixture_keeps_its_order_past_damage(tmp_path, key):
    rows = tmp_path / "rows"
    rows.mkdir()
    for number in range(8):
        (rows / f"{number}.png").write_bytes(picture(seed=number))
        (rows / f"{number}.txt").write_text(f"picture {number}")
    folder = written(tmp_path / "data") if key == "a" else build(rows, tmp_path / "data")

    def run(**options):
        return list(islice(Mixture({"a": Dataset(folder, **options)}, {key: 1}, batch_size=2), 30))

    before = run()
    lost = {*before[1].sample_ids, before[2].sample_ids[0]}
    damaged, *skipped = sorted(lost)
    flip(folder, damaged)
    for planned, batch in zip(before, run(on_damage="skip", skip=skipped), strict=True):
        kept = [sample for sample in planned.samples if sample.sample_id not in lost]
        assert ([] if batch.repeated else batch.samples) == kept
        assert len(batch) and lost.isdisjoint(batch.sample_ids) and batch.key == key


@pytest.mark.slow
def test_two_ranks_train_through_a_flipped_bit_an_append_and_a_resume(tmp_path, s3, s3_server):
    source = thinkmorph_source(tmp_path / "source", Mazes=14)
    folder = build(source, tmp_path / "data", "--validation-fraction", 0, "--shard-size", "20KB")
    old = Dataset(folder).sample_ids
    # It is read before the stop, and in the next epoch. Its batch has no other sample.
    (damaged,) = list(Loader(folder, batch_size=1, rank=1, world_size=2))[1].sample_ids
    shutil.copytree(folder, tmp_path / "stored")
    flip(tmp_path / "stored", damaged)
    s3_server.put_folder(tmp_path / "stored", s3)

    def run(steps):
        launching.run("-m", "tests.loader.damaging", s3, tmp_path, steps, ranks=2)
        reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
        assert len(reports[0]["log"]) == len(reports[1]["log"])
        assert reports[0]["weights"] == reports[1]["weights"]
        assert math.isfinite(reports[0]["weights"])
        (warning,) = reports[0]["warnings"] + reports[1]["warnings"]
        assert damaged in warning
        assert sum(report["stats"]["skipped_samples"] for report in reports) == 1
        return reports[0]["log"] + reports[1]["log"]

    log = run(3)
    thinkmorph_source(source, Charts=6)
    build(source, s3, "--validation-fraction", 0, "--shard-size", "20KB", "--append")
    every = Dataset(s3).sample_ids
    log += run(99)
    assert (len(old), len(every)) == (14, 20)
    for epoch, ids in enumerate((old, every)):
        seen = [i for own, batch in log if own == epoch for i in batch]
        assert sorted(seen) == sorted(set(ids) - {damaged})
