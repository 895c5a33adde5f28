"""A loader slices its batches out of records that it has not decoded."""

import pickle
import tarfile
import tracemalloc

import msgpack
import numpy as np
import pytest

from tests.synthetic import random_sample, write_dataset
from wds_build.run import shards
from wds_load import DatasetError, Loader, collate
from wds_load.batch import grids
from wds_load.format import batch_arrays
from wds_load.format.sample import Sample
from wds_load.reading import prefetch, records


@pytest.fixture(params=["small", "filled ahead", "large"])
def positions(request, any_cache, monkeypatch):
    """Small samples are copied whole, and large ones in pieces, from a pool or the page cache."""
    if request.param == "filled ahead":
        fill_ahead(monkeypatch)
    return 400 if request.param == "large" else 3


def fill_ahead(monkeypatch):
    """As in a large dataset, a thread fills each group's grids while the one before is used."""
    monkeypatch.setattr(records, "FILLED_AHEAD_BYTES", 0)
    monkeypatch.setattr(records, "MAX_GROUP_BATCHES", 3)


def made(positions, count=12):
    rng = np.random.default_rng(0)
    return [
        random_sample(n, rng, 9 + 7 * n, [positions + n, positions][: (n + 1) % 3], vocabulary=999)
        for n in range(count)
    ]


def with_random_loss(sample, rng):
    """None to three spans, which may be empty, touch each other, or reach either end."""
    edges = np.sort(rng.choice([0, 0, 1, 2, 5, len(sample) - 1, len(sample)], 2 * rng.integers(4)))
    return Sample(sample.record | {"loss_spans": edges.astype("<i4").tobytes()})


def records_in(folder):
    records = {}
    for shard in folder.rglob("*.tar"):
        with tarfile.open(shard) as archive:
            found = [msgpack.unpackb(archive.extractfile(member).read()) for member in archive]
        # These two keys are left out where they are empty.
        records |= {each["id"]: {"image_hashes": b"", "code_keys": b""} | each for each in found}
    return records


def assert_as_stored(folder, pool_bytes=30_000, **options):
    records, seen = records_in(folder), []
    # All are kept until the end, when the pools have been written over.
    for batch in list(Loader(folder, pool_bytes=pool_bytes, **options)):
        ids = np.full(batch.input_ids.shape, 256)
        labels, mask = np.full_like(ids, -100), np.zeros_like(ids)
        for name, (row, column) in zip(batch.sample_ids, batch.places, strict=True):
            tokens = np.frombuffer(records[name]["input_ids"], "<i4")
            ids[row, column:][: len(tokens)], mask[row, column:][: len(tokens)] = tokens, 1
            for start, end in np.frombuffer(records[name]["loss_spans"], "<i4").reshape(-1, 2):
                labels[row, column:][start:end] = tokens[start:end]
            if batch.packed:
                labels[row, column] = -100
        assert (batch.input_ids.numpy() == ids).all() and (batch.labels.numpy() == labels).all()
        assert (batch.token_mask.numpy() == mask).all()
        codes = b"".join(records[name]["codes"] for name in batch.sample_ids)
        assert batch.visual_codes_packed.numpy().tobytes() == codes
        assert batch.visual_codes_packed.shape == (len(codes) // 128, 4, 4, 8)
        assert [s.record for s in batch.samples] == [records[name] for name in batch.sample_ids]
        seen += batch.sample_ids
    assert sorted(seen) == sorted(records)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 5},
        {"token_budget": 2048, "pack": True},
        {"token_budget": 2048, "buckets": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_batches_hold_what_tarfile_and_msgpack_read(tmp_path, positions, options):
    rng = np.random.default_rng(1)
    write_dataset(tmp_path, [with_random_loss(s, rng) for s in made(positions, 90)])
    for pool_bytes in (30_000, 1 << 30):
        assert_as_stored(tmp_path, pool_bytes, **options)


@pytest.mark.parametrize(("most_cells", "groups_ahead"), [(1 << 20, 4), (0, 0)])
def test_a_group_is_filled_ahead_unless_it_is_padded_far(
    tmp_path, monkeypatch, most_cells, groups_ahead
):
    fill_ahead(monkeypatch)
    monkeypatch.setattr(grids, "MOST_CELLS_AHEAD", most_cells)
    begun, begin = [], grids._fill_ahead
    monkeypatch.setattr(grids, "_fill_ahead", lambda *a: begun.append(1) or begin(*a))
    assert_as_stored(write_dataset(tmp_path, made(3)), 1 << 30, batch_size=1)
    assert len(begun) >= groups_ahead and bool(begun) == bool(groups_ahead)


def test_a_kept_tensor_holds_no_other_batchs_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "FILLED_AHEAD_BYTES", 0)
    rng = np.random.default_rng(0)
    write_dataset(tmp_path, [random_sample(n, rng, 2000, []) for n in range(100)])
    loader = Loader(tmp_path, batch_size=1)
    tracemalloc.start()
    try:
        kept = [(b.input_ids, b.labels, b.token_mask) for b in loader][-1]
        held, _ = tracemalloc.get_traced_memory()
        size = sum(tensor.nbytes for tensor in kept)
        del kept
        freed = held - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert size <= freed < 2 * size


def test_damage_in_a_group_that_is_begun_early_comes_in_its_turn(tmp_path, monkeypatch):
    fill_ahead(monkeypatch)
    samples = made(3)
    (shard,) = write_dataset(tmp_path, samples, 64 << 20).rglob("*.tar")
    data = bytearray(shard.read_bytes())
    data[data.rindex(samples[7].sample_id.encode()) + 50] ^= 1
    shard.write_bytes(data)
    batches = iter(Loader(tmp_path, batch_size=1, shuffle=False))
    assert [next(batches).samples for _ in range(7)] == [[sample] for sample in samples[:7]]
    with pytest.raises(DatasetError, match=f"checksum.* {samples[7].sample_id}"):
        next(batches)


def test_no_record_is_decoded_until_the_samples_are_asked_for(tmp_path, monkeypatch, positions):
    monkeypatch.setattr(prefetch, "SLOW_STEP_SECONDS", 60)
    decoded, decode = [], batch_arrays.decode_record
    for module in (batch_arrays, records):
        monkeypatch.setattr(module, "decode_record", lambda *a: decoded.append(1) or decode(*a))
    batches = list(Loader(write_dataset(tmp_path, made(positions)), batch_size=4))
    assert not decoded
    assert batches[0].tasks == ["default"] * 4 and len(decoded) == 4


@pytest.mark.parametrize("order", [list, sorted, reversed])
@pytest.mark.slow
def test_another_writers_order_and_widths_give_the_same(tmp_path, monkeypatch, positions, order):
    ours = shards.encode_sample

    def encode(sample):
        record = sample.record
        theirs = msgpack.packb({key: record[key] for key in order(record)})
        return theirs if record["row"] % 5 == 0 else ours(sample)

    monkeypatch.setattr(shards, "encode_sample", encode)
    assert_as_stored(write_dataset(tmp_path, made(positions)), batch_size=3)


@pytest.mark.parametrize("error", [-1, 1, 1 << 30])
@pytest.mark.slow
def test_an_index_that_miscounts_the_codes_shifts_nothing(tmp_path, monkeypatch, positions, error):
    entry = shards.sidecar_entry

    def miscounted(*given):
        right = entry(*given)
        return right | {"positions": max(0, right["positions"] + error * (right["row"] % 4 == 0))}

    monkeypatch.setattr(shards, "sidecar_entry", miscounted)
    assert_as_stored(write_dataset(tmp_path, made(positions)), batch_size=3)


@pytest.mark.parametrize("where", ["header", "tokens", "codes", "padding"])
@pytest.mark.slow
def test_a_changed_bit_anywhere_in_a_member_is_found(tmp_path, positions, where):
    (shard,) = write_dataset(tmp_path, made(positions), 64 << 20).rglob("*.tar")
    with tarfile.open(shard) as archive:
        member = archive.getmembers()[4]
    assert member.size % 512
    start, data = member.offset_data, bytearray(shard.read_bytes())
    places = {"header": -400, "tokens": 70, "codes": member.size - 1, "padding": member.size}
    data[start + places[where]] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DatasetError, match=f"{shard.name}.* at byte {member.offset}, .*checksum"):
        list(Loader(tmp_path))


def test_a_batchs_samples_are_like_any_others(tmp_path, positions):
    samples = made(positions)
    (batch,) = Loader(write_dataset(tmp_path, samples), batch_size=12, shuffle=False)
    assert pickle.loads(pickle.dumps(batch)).samples == samples
    assert batch.samples == pickle.loads(pickle.dumps(batch.samples)) == samples
    assert pickle.loads(pickle.dumps(batch.prompts())).samples == [s.prompt() for s in samples]
    assert collate(batch.samples).visual_codes.equal(batch.visual_codes)
    assert not batch.samples[0].visual_codes_packed.flags.writeable


@pytest.mark.parametrize("remake", [lambda batch: batch, lambda batch: collate(batch.samples)])
def test_a_pickled_batch_carries_its_codes_once(tmp_path, remake):
    samples = made(400)
    (batch,) = map(remake, Loader(write_dataset(tmp_path, samples), batch_size=12, shuffle=False))
    codes, data = batch.visual_codes_packed, pickle.dumps(batch)
    assert data.count(samples[1].record["codes"][:64]) == 1
    copy = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert copy.samples == samples and copy.visual_codes_packed.equal(codes)

    batch.visual_codes_packed = ~codes
    copy = pickle.loads(pickle.dumps(batch))
    assert copy.samples == samples and copy.visual_codes_packed.equal(~codes)


@pytest.mark.parametrize("edges", [[0, 9999], [-4, 2], [5, 7, 1, 2], [3, 2], [1]], ids=str)
@pytest.mark.slow
def test_a_stored_span_that_is_wrong_is_named(tmp_path, monkeypatch, positions, edges):
    """The checksum is right: it was written so."""
    samples, ours = made(positions), shards.encode_sample
    wrong = Sample(samples[9].record | {"loss_spans": np.array(edges, "<i4").tobytes()})
    monkeypatch.setattr(shards, "encode_sample", lambda s: ours(wrong if s is samples[9] else s))
    with pytest.raises(DatasetError, match=f"{wrong.sample_id} .* loss_spans"):
        list(Loader(write_dataset(tmp_path, samples), batch_size=1, shuffle=False))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_damage_to_a_head_that_is_not_yet_checked_is_a_checksum_error(tmp_path, positions, seed):
    (shard,) = write_dataset(tmp_path, made(positions), 64 << 20).rglob("*.tar")
    sound, rng = shard.read_bytes(), np.random.default_rng(seed)
    with tarfile.open(shard) as archive:
        start = archive.getmembers()[9].offset_data
    loss = sound.index(b"loss_spans", start)
    for place in (*rng.integers(start, start + 64, 3), *rng.integers(loss, loss + 34, 3)):
        data = bytearray(sound)
        data[place] ^= 1 << int(rng.integers(8))
        shard.write_bytes(data)
        with pytest.raises(DatasetError, match=f"at byte {start - 512}, .*checksum"):
            list(Loader(tmp_path, batch_size=1, shuffle=False))
