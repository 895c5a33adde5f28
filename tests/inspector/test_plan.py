import numpy as np
import pytest

from tests.inspector.datasets import all_records, packed
from tests.synthetic import random_sample, write_dataset
from wds_build.run import finish
from wds_load import Loader
from wds_load.index import selection

CASES = [
    {},
    {"world_size": 4, "batch_size": 4, "accumulate": 2},
    {"world_size": 3, "token_budget": 900, "seed": 5, "pool_bytes": 50_000, "lanes": 2},
    {"world_size": 4, "token_budget": 900, "batch_size": 3, "tail": "drop"},
    {"world_size": 5, "batch_size": 4, "tail": "repeat"},
    {"world_size": 50, "batch_size": 2},
    {"world_size": 2, "token_budget": 1000, "pack": True, "accumulate": 3},
    {"world_size": 2, "token_budget": 1024, "buckets": True},
    {"world_size": 2, "token_budget": 1024, "buckets": [200, 300], "shuffle": False},
    {"world_size": 2, "token_budget": 200},
    {"world_size": 2, "batch_size": 2, "split": "validation"},
    {"world_size": 3, "batch_size": 2, "balance": True},
    {"world_size": 2, "batch_size": 4, "pack": True},
    {"world_size": 2, "token_budget": 1000, "pack": True, "balance": False},
    {"world_size": 2, "batch_size": 5, "global_batches": 6, "tail": "repeat"},
]


def flags_of(options):
    for name, value in options.items():
        flag = "--" + name.replace("_", "-").replace("tasks", "task")
        if isinstance(value, bool):
            yield flag if value else f"--no-{name}"
        else:
            yield from (flag, ",".join(map(str, value)) if isinstance(value, list) else value)


def useful_share(ranks):
    """By its definition, from the batches' tensors."""

    def cost(length):
        return length + length * length / 24576

    def useful(side):
        return sum(cost(len(sample)) for sample in side.samples)

    def spent(side):
        rows, width = side.input_ids.shape
        padding = width - sum(map(len, side.samples))
        return useful(side) + padding if side.packed else rows * cost(width)

    used = sum(useful(batch) for rank in ranks for batch in rank if not batch.repeated)
    return used / sum(max(map(spent, step)) for step in zip(*ranks, strict=True)) / len(ranks)


def measure(dataset, options):
    """What the loaders of all ranks really hand out."""
    options = {"world_size": 1, "max_sequence_tokens": 10_000} | options
    ranks = [list(Loader(dataset, rank=r, **options)) for r in range(options["world_size"])]
    batches = [batch for rank in ranks for batch in rank]
    sides = [side for batch in batches for side in (batch, batch.rejected) if side is not None]
    sizes = {r["id"]: 512 + -(-len(packed(r)) // 512) * 512 for r in all_records(dataset)}
    (steps,) = set(map(len, ranks))
    return sum(len(batch) for batch in batches if not batch.repeated), {
        "steps": steps,
        "tokens": sum(int(side.token_mask.sum()) for side in sides),
        "padded_tokens": sum(side.input_ids.numel() for side in sides),
        "text_targets": sum(int((s.labels[:, 1:] != -100).sum()) for s in sides if not s.repeated),
        "repeated_batches": sum(batch.repeated for batch in batches),
        "repeated_samples": sum(len(batch) for batch in batches if batch.repeated),
        "useful_share": pytest.approx(useful_share(ranks)),
        "shapes": len({batch.input_ids.shape for batch in batches}),
        "bytes_per_rank": [
            sum(sizes[i] for i in {i for batch in rank for i in batch.sample_ids}) for rank in ranks
        ],
    }


def compare(inspect, dataset, options):
    answer = inspect.json("plan", dataset, *flags_of(options))
    seen, figures = measure(dataset, options)
    if options.get("tasks") == "pair":
        # The planner costs both sides of a pair as the longer.
        del figures["useful_share"]
    assert {name: answer[name] for name in figures} == figures
    assert answer["samples"] - answer["dropped_samples"] == seen
    assert f" {answer['steps']} a rank" in inspect("plan", dataset, *flags_of(options))


@pytest.mark.parametrize("options", CASES, ids=str)
@pytest.mark.slow
def test_the_plan_is_what_the_loader_does(inspect, cot, options):
    compare(inspect, cot, options)


@pytest.mark.parametrize("shape", [{}, {"pack": True}, {"buckets": True}], ids=str)
def test_pairs(inspect, kinds, shape):
    compare(inspect, kinds["bits"], {"tasks": "pair", "token_budget": 400, "world_size": 2} | shape)


@pytest.mark.slow
def test_a_dataset_of_several_partitions(inspect, tmp_path, monkeypatch):
    monkeypatch.setattr(finish, "CHUNK_SAMPLES", 10)
    monkeypatch.setattr(selection, "PARTITION_SAMPLES", 30)
    rng = np.random.default_rng(0)
    samples = (random_sample(n, rng, int(rng.integers(10, 400))) for n in range(100))
    dataset = write_dataset(tmp_path, samples, 10_000)
    options = {"world_size": 3, "batch_size": 4, "tail": "repeat"}
    compare(inspect, dataset, options)
    answer = inspect.json("plan", dataset, *flags_of(options))
    # One partition would repeat at most two batches.
    assert answer["repeated_batches"] > 2 and answer["suggestions"]


@pytest.mark.slow
def test_a_named_setting_gives_the_share_that_it_promises(inspect, tmp_path):
    rng = np.random.default_rng(0)
    lengths = (rng.lognormal(4, 0.9, 600).astype(int) + 4).tolist()
    dataset = write_dataset(tmp_path, (random_sample(n, rng, k) for n, k in enumerate(lengths)))
    options = {"world_size": 4, "batch_size": 4}
    answer = inspect.json("plan", dataset, *flags_of(options))
    promised = {change["setting"]: change["useful_share"] for change in answer["suggestions"]}
    assert sorted(promised) == ["balance=True", "pack=True"]
    for setting, share in promised.items():
        changed = options | {setting.removesuffix("=True"): True}
        ranks = [list(Loader(dataset, rank=rank, **changed)) for rank in range(4)]
        assert useful_share(ranks) == pytest.approx(share) and share > answer["useful_share"] + 0.1
    assert "With balance=True the useful share" in inspect("plan", dataset, *flags_of(options))
    assert inspect.json("plan", dataset, "--batch-size", 1)["suggestions"] == []


def test_cost(inspect, cot):
    answer = inspect.json("plan", cot, "--price-per-million", "2.5")
    assert answer["cost"] == pytest.approx(answer["tokens"] / 400_000)
    assert inspect.json("plan", cot)["cost"] is None


def test_arguments_that_the_loader_would_refuse(inspect, cot):
    assert "token_budget" in inspect.error("plan", cot, "--pack")
    assert "multiple" in inspect.error("plan", cot, "--world-size", 2, "--global-batches", 3)
    assert "drop all" in inspect.error("plan", cot, "--world-size", 50, "--tail", "drop")
