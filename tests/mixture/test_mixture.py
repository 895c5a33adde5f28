import copy
import gc
import json
import os
import pickle
import signal
import threading
import time
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.mixture.records import build_rows, content, take, written
from tests.synthetic import random_sample, repeat_shards, write_dataset
from wds_load import Dataset, DatasetError, Loader, Mixture, Sample

WEIGHTS = {"cot": 2, "docs/text": 3, "photos/t2i": 7, "photos/chat_mm": 2, "clips/v2t": 1}
WEIGHTS |= {"edits/i2i": 0.3, "two/t2i": 1.7}
# Small pools, so that every larger key crosses many.
OPTIONS = {"token_budget": 512, "window": 128, "max_sequence_tokens": 512, "pool_bytes": 150_000}


@pytest.fixture
def mix(sources):
    return lambda weights=WEIGHTS, **options: Mixture(sources, weights, **OPTIONS | options)


def contents(mixture, count):
    return [content(batch) for batch in islice(mixture, count)]


def across(ranks, count):
    """Micro-step by micro-step, each rank's batch."""
    return list(zip(*(take(rank, count) for rank in ranks), strict=True))


def uncaptioned(sample):
    return written(sample).startswith("<|im_start|>user\n<image_gen>")


@pytest.fixture(scope="module")
def long_run(sources):
    return take(Mixture(sources, WEIGHTS, **OPTIONS), 5000)


@pytest.mark.slow
def test_over_5000_steps_shares_and_dropout_are_as_asked(long_run):
    keys = Counter(batch.key for batch in long_run)
    for key, weight in WEIGHTS.items():
        assert keys[key] / 5000 == pytest.approx(weight / sum(WEIGHTS.values()), abs=0.001)
    for key in ("photos/t2i", "two/t2i"):
        dropped = [uncaptioned(s) for batch in long_run if batch.key == key for s in batch.samples]
        assert sum(dropped) / len(dropped) == pytest.approx(0.1, abs=0.02)
    assert [(batch.step, batch.micro_step) for batch in long_run] == [(n, 0) for n in range(5000)]
    assert max(batch.input_ids.numel() for batch in long_run) <= 512


@pytest.mark.slow
def test_start_step_gives_the_batches_of_an_unbroken_run(mix, long_run):
    entered = mix(start_step=4000)
    assert contents(entered, 1000) == contents(long_run[4000:], 1000)


@pytest.mark.slow
def test_the_reported_shares_of_tokens_are_those_of_a_run(mix, long_run):
    tokens = Counter()
    for batch in long_run:
        tokens[batch.key] += int(batch.token_mask.sum())
    mixture = mix()
    shares = mixture.token_shares()
    assert shares == pytest.approx({key: n / tokens.total() for key, n in tokens.items()}, rel=0.05)
    line = next(line for line in mixture.report().splitlines() if line.startswith("photos/t2i"))
    assert line.split()[1:4] == ["41.2%", f"{shares['photos/t2i']:.1%}", "200"]


@pytest.mark.parametrize("shape", [{}, {"pack": True}, {"buckets": True}, {"batch_size": 2}])
@pytest.mark.slow
def test_ranks_share_keys_and_use_each_source_up_before_it_repeats(mix, sources, shape):
    weights = {"photos/t2i": 4, "cot": 2, "two/i2t": 1}
    steps = across(
        [mix(weights, rank=r, world_size=8, accumulate=2, **shape) for r in range(8)], 60
    )
    seen = {key: [] for key in weights}
    for number, batches in enumerate(steps):
        assert len({(batch.key, batch.step, batch.micro_step) for batch in batches}) == 1
        assert (batches[0].step, batches[0].micro_step) == divmod(number, 2)
        assert all(len(batch) and not batch.repeated for batch in batches)
        seen[batches[0].key] += [name for batch in batches for name in batch.sample_ids]
    for key, ids in seen.items():
        whole = sorted(Dataset(sources[key.split("/")[0]], split="train").sample_ids)
        epochs = [ids[start : start + len(whole)] for start in range(0, len(ids), len(whole))][:-1]
        assert len(epochs) >= 2
        assert all(sorted(epoch) == whole for epoch in epochs)
        assert key == "two/i2t" or len(set(map(tuple, epochs))) == len(epochs)


@pytest.mark.slow
def test_all_ranks_of_chat_mm_generate_or_all_describe(mix):
    ranks = [mix({"photos/chat_mm": 1, "clips/chat_mm": 1}, rank=r, world_size=3) for r in range(3)]
    kinds = [
        {bool(s.generated_flat_mask.any()) for batch in batches for s in batch.samples}
        for batches in across(ranks, 40)
    ]
    assert {tuple(kind) for kind in kinds} == {(False,), (True,)}


@pytest.mark.slow
def test_two_samples_beside_a_million_at_a_late_step(sources, tmp_path):
    rng = np.random.default_rng(0)
    many = write_dataset(tmp_path, (random_sample(n, rng, 20 + n % 50) for n in range(1000)))
    both = {"many": Dataset(repeat_shards(many, 1000)), "two": sources["two"]}
    options = {"batch_size": 4, "pool_bytes": 1 << 20, "start_step": 10**9, "world_size": 8}
    batches = take(Mixture(both, {"many": 1, "two/t2i": 1}, rank=7, **options), 20)
    assert Counter((batch.key, len(batch)) for batch in batches) == {
        ("many", 4): 10,
        ("two/t2i", 2): 10,
    }


@pytest.mark.slow
def test_batches_depend_on_the_seed_and_not_on_the_scale_or_order_of_weights(mix):
    scaled = {key: weight / 7 for key, weight in reversed(WEIGHTS.items())} | {"two/i2t": 0}
    assert contents(mix(), 30) == contents(mix(scaled), 30) != contents(mix(seed=1), 30)


@pytest.mark.parametrize("taken", [0, 1, 4, 77])
@pytest.mark.parametrize("shape", [{}, {"pack": True}])
@pytest.mark.slow
def test_a_state_or_a_pickle_goes_on_with_the_next_batch(mix, taken, shape):
    options = {"accumulate": 3, "world_size": 2, "start_step": 5, **shape}
    whole = contents(mix(rank=1, **options), taken + 30)
    first, other, resumed = (mix(rank=rank, **options) for rank in (1, 0, 1))
    running = iter(first)
    others = iter(other)
    take(running, taken), take(others, taken)
    assert first.state_dict() == other.state_dict()
    resumed.load_state_dict(json.loads(json.dumps(other.state_dict())))
    for mixture in (resumed, pickle.loads(pickle.dumps(first)), copy.deepcopy(first), running):
        assert contents(mixture, 30) == whole[taken:]
    assert whole[0][1:3] == (5, 0)


@pytest.mark.slow
def test_on_other_world_sizes_no_sample_is_lost_or_repeated(mix, sources):
    state, seen, numbers = None, [], []
    for world_size, accumulate, count in [(3, 1, 5), (2, 2, 3), (5, 1, 4), (1, 1, 200)]:
        options = {"world_size": world_size, "accumulate": accumulate}
        ranks = [mix({"photos/t2i": 3, "cot": 1}, rank=r, **options) for r in range(world_size)]
        for rank in ranks if state else []:
            rank.load_state_dict(state)
        for batches in across(ranks, count):
            numbers.append((batches[0].step, batches[0].micro_step))
            seen += [name for batch in batches if batch.key != "cot" for name in batch.sample_ids]
        state = ranks[0].state_dict()
    whole = sorted(Dataset(sources["photos"], split="train").sample_ids)
    assert sorted(seen[:200]) == sorted(seen[200:400]) == whole
    assert numbers[4:10] == [(4, 0), (5, 0), (5, 1), (6, 0), (7, 0), (8, 0)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"weights": WEIGHTS | {"cot": 3}}, "weights was .* reweight=True"),
        ({"weigh": "tokens"}, "weigh was None .* reweight=True"),
        ({"max_epochs": 2}, "max_epochs was None .* reweight=True"),
        ({"balance": True}, "balance was None"),
        ({"global_batches": 2}, "global_batches was None"),
        ({"caption_dropout": 0.2}, "caption_dropout was 0.1"),
        ({"wordings": {"i2t": ["Well?"]}}, "wordings was"),
        ({"split": None}, "takes from its datasets was"),
    ],
)
def test_a_state_of_other_settings_is_refused(mix, change, named):
    with pytest.raises(DatasetError, match=named):
        mix(**change).load_state_dict(mix().state_dict())


def test_a_loaders_state_is_refused(mix, sources):
    with pytest.raises(DatasetError, match="weights was None"):
        mix().load_state_dict(Loader(sources["cot"]).state_dict())


@pytest.mark.slow
def test_packed_and_bucketed_batches_have_their_few_shapes(mix):
    packed = take(mix(pack=True), 150)
    assert {batch.input_ids.shape for batch in packed} == {(1, 512)}
    assert all(batch.cu_seqlens[1] == len(batch.samples[0]) for batch in packed)
    shapes = {tuple(batch.input_ids.shape) for batch in take(mix(buckets=True), 150)}
    assert shapes == {(4, 128), (2, 256), (1, 512)}
    listed = {tuple(batch.input_ids.shape) for batch in take(mix(buckets=[100, 170]), 150)}
    assert listed == {(5, 100), (3, 170), (1, 512)}


@pytest.mark.slow
def test_fixed_batches_are_held_out_whole_and_always_the_same(mix, sources):
    weights = {"photos/t2i": 1, "photos/chat_mm": 1, "docs/text": 1, "cot": 1}
    mixture, unbroken = mix(weights, caption_dropout=1), mix(weights, caption_dropout=1)
    fixed = mixture.fixed_batches(3)
    assert contents(mixture, 20) == contents(unbroken, 20)
    for again in (mixture, mix(weights | {"cot": 9}, seed=5, start_step=70)):
        for key, batches in again.fixed_batches(3).items():
            assert contents(batches, 9) == contents(fixed[key], 9)
    assert {key: [batch.key for batch in fixed[key]] for key in fixed} == {
        key: [key] * 3 for key in weights
    }
    assert {s.split for batches in fixed.values() for b in batches for s in b.samples} == {
        "validation"
    }
    of_train = mixture.fixed_batches(5, split="train")["photos/t2i"]
    assert not any(
        uncaptioned(s) for batch in fixed["photos/t2i"] + of_train for s in batch.samples
    )


def test_ranks_share_the_fixed_batches_and_take_as_many_each(mix, sources):
    weights = {"photos/i2t": 1, "edits/i2i": 1}
    ranks = [mix(weights, rank=rank, world_size=4).fixed_batches(100) for rank in range(4)]
    for key in weights:
        assert len({len(rank[key]) for rank in ranks}) == 1
        ids = [i for rank in ranks for b in rank[key] if not b.repeated for i in b.sample_ids]
        held_out = Dataset(sources[key.split("/")[0]], split="validation")
        assert sorted(ids) == sorted(held_out.sample_ids)


def test_a_key_with_nothing_held_out_is_named(mix):
    with pytest.warns(UserWarning, match="nothing in the split 'validation' for two/t2i"):
        assert list(mix({"two/t2i": 1, "cot": 1}).fixed_batches(1)) == ["cot"]
    with pytest.raises(DatasetError, match="--validation-fraction"):
        mix({"two/t2i": 1}).fixed_batches(1)


@pytest.mark.parametrize("key", ["photos/t2v", "photos/tti", "photo/t2i", "photos/", "cot/t2i", 3])
def test_a_key_that_cannot_be_served_is_refused_with_those_that_can(sources, key):
    two = {name: sources[name] for name in ("cot", "photos")}
    with pytest.raises(DatasetError, match="cannot be served") as refusal:
        Mixture(two, {"cot": 1, key: 1})
    assert repr(key) in str(refusal.value)
    worded = "photos/chat_i2t, photos/chat_mm, photos/chat_t2i"
    assert str(refusal.value).endswith(f"can: cot, photos, {worded}, photos/i2t, photos/t2i")


def test_a_source_may_be_part_of_a_dataset_and_have_a_slash_in_its_name(sources):
    charts = Dataset(sources["cot"], tasks="Charts")
    mixture = Mixture({"a/b": charts, "c/d": sources["two"]}, {"a/b": 1, "c/d/t2i": 1})
    assert {t for b in take(mixture, 8) if b.key == "a/b" for t in b.tasks} == {"Charts"}
    with pytest.raises(DatasetError, match="no sample in the split 'train'"):
        Mixture({"cot": Dataset(sources["cot"], split="validation")}, {"cot": 1}, split="train")


def test_preference_pairs_are_served_as_they_are(tmp_path):
    rows = [{"prompt": f"Say {n}", "chosen": "Yes.", "rejected": "No."} for n in range(9)]
    for batch in take(Mixture({"p": build_rows(tmp_path, rows)}, {"p": 1}, token_budget=200), 5):
        assert batch.input_ids.numel() + batch.rejected.input_ids.numel() <= 200
        assert {sample.answer for sample in batch.rejected.samples} == {"No."}


@pytest.mark.slow
def test_sources_of_different_models_are_refused(sources, photo_dataset):
    with pytest.raises(DatasetError, match="tokenizer"):
        Mixture({"a": sources["cot"], "b": photo_dataset}, {"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {}}, "no key has a weight"),
        ({"weights": ["cot"]}, "weights maps keys"),
        *(({"weights": {"cot": w}}, "weight of 'cot'") for w in (-1, float("nan"), "1", 1e999)),
        ({"weights": {0: {"cot": 1}, "9": {"cot": 1}}}, "a step of the weights is '9'"),
        ({"weights": {0: {"cot": 1}, 9: 2}}, "2 is neither"),
        ({"weights": {0: {"cot": 1}, 9: {"cot": 0}}}, "no key has a weight"),
        ({"ramp": True}, "two steps or more"),
        ({"weigh": "samples"}, "choose from batches, tokens"),
        ({"max_epochs": 1.5}, "max_epochs of 'cot' is 1.5"),
        ({"max_epochs": {"cat": 1}}, "max_epochs names 'cat'"),
        ({"global_batches": 3, "world_size": 2, "rank": 0}, "multiple of the world size"),
        ({"caption_dropout": 10}, "from 0 to 1"),
        ({"start_step": -1}, "start_step is -1"),
        ({"window": 513}, "over token_budget"),
        ({"weights": {"docs/chat_text": 1}, "window": 30}, "leaves no room"),
        ({"wordings": {"t2i": ["Draw"]}}, "needs {caption} or"),
        ({"wordings": {"i2t": ["Is it {caption}?"]}}, "cannot hold {caption}"),
        ({"wordings": {"t2i": []}}, "list of strings"),
        ({"wordings": {"text": ["a"]}}, "choose from t2i"),
    ],
)
def test_bad_arguments_are_named(mix, options, message):
    with pytest.raises(ValueError, match=message):
        mix(**options)


@pytest.mark.slow
def test_a_dataloader_gives_the_same_views_with_workers_or_without(mix):
    assert contents(DataLoader(mix(), batch_size=None), 5) == contents(mix(), 5)
    assert contents(DataLoader(mix(), batch_size=None, num_workers=2), 40) == contents(mix(), 40)
    with pytest.raises(ValueError, match="batch_size=None"):
        next(iter(DataLoader(mix())))


@pytest.mark.slow
def test_a_running_mixture_goes_on_in_a_fork(mix):
    whole, running = contents(mix(), 150), iter(mix())
    take(running, 20)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            torch.set_num_threads(1)
            os._exit(contents(running, 130) != whole[20:])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_leaving_the_loop_ends_the_threads(mix, uncached):
    before, mixture = set(threading.enumerate()), mix()
    for batch in mixture:
        if batch.step == 30:
            started = set(threading.enumerate()) - before
            break
    deadline = time.monotonic() + 30
    for thread in started:
        thread.join(deadline - time.monotonic())
    assert started
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.slow
def test_keys_share_one_buffer_of_memory(sources, requested):
    weights = {f"photos/{view}": 1 for view in ("t2i", "i2t", "chat_mm")}
    take(Mixture(sources, weights, batch_size=2, pool_bytes=120_000), 300)
    assert 40_000 < len(weights) * max(requested) <= 120_000


def test_views_are_made_ahead_of_a_busy_loop(mix, made_here):
    keys = set()
    for batch in islice(mix({"photos/chat_mm": 1, "docs/text": 1}), 6):
        assert batch.to("meta").samples and bool(made_here) == (batch.step == 0)
        keys.add(batch.key)
        made_here.clear()
        time.sleep(0.03)
    assert len(keys) == 2


def test_stored_samples_are_not_decoded_for_a_loop_that_does_not_ask(mix, made_here):
    assert len(next(iter(mix({"cot": 1})))) and Sample not in made_here


@pytest.mark.parametrize("split", ["trian", ["train", "valdiation"]])
def test_a_misspelt_split_is_refused(mix, split):
    with pytest.raises(DatasetError, match=r"no split '(trian|valdiation)': it has"):
        mix(split=split)
    with pytest.raises(DatasetError, match=r"no split '(trian|valdiation)': it has"):
        mix({"cot": 1}).fixed_batches(1, split=split)


def most_held(count, location, counter):
    """The most that `counter` grows by, while a mixture of that many sources goes round them."""
    gc.collect()
    names, before = [f"s{number}" for number in range(count)], counter()
    mixture = Mixture(dict.fromkeys(names, location), dict.fromkeys(names, 1), batch_size=1)
    return max(counter() - before for _ in islice(mixture, 3 * count))


def open_files():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.slow
def test_threads_do_not_grow_with_the_sources(sources, s3, s3_server):
    assert most_held(30, s3_server.put_folder(sources["cot"], s3), threading.active_count) <= 8


@pytest.mark.slow
def test_connections_do_not_grow_with_the_sources(sources, s3, s3_server):
    assert most_held(30, s3_server.put_folder(sources["cot"], s3), open_files) <= 12


@pytest.mark.slow
def test_a_mixture_streams_from_s3(sources, s3, s3_server):
    s3_server.put_folder(sources["photos"], s3)
    remote, local = (Mixture({"p": p}, {"p/t2i": 1}, **OPTIONS) for p in (s3, sources["photos"]))
    assert contents(remote, 60) == contents(local, 60)
