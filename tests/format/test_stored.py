"""Data of every released format version still opens whole.

Never change a folder under `stored/`. To add the present version's:

    python -m tests.format.test_stored
"""

import hashlib
import json
import shutil
from itertools import islice
from pathlib import Path

import pytest

from tests.making import build, cell, picture, thinkmorph_row, write_parquet
from wds_load import Dataset, Loader, Mixture
from wds_load.format import FORMAT_VERSION
from wds_load.inspect.cli import main as inspect
from wds_load.sampling.epoch import PLAN_VERSION
from wds_load.sampling.position import unfold

STORED = Path(__file__).parent / "stored"
FLAGS = "--max-long-edge", 64, "--keep-images", "--on-error", "skip", "--validation-fraction", 0.25
versions = pytest.mark.parametrize("version", [f"v{n}" for n in range(1, FORMAT_VERSION + 1)])


def content(sample):
    arrays = "input_ids", "labels", "visual_codes", "image_grid_thw", "generated_sequence_mask"
    values = [getattr(sample, name).tolist() for name in arrays]
    values += [sample.task, sample.split, sample.kind, dict(sample.source), sample.prefix_length]
    values += [[(p.role, p.kind, p.text, p.span.start, p.span.end) for p in sample.parts]]
    values += [[(t.direction, t.target_steps) for t in sample.transitions]]
    values += [[data.hex() for data in sample.image_bytes]]
    values += [sample.rejected and content(sample.rejected)]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def contents(dataset):
    return {sample.sample_id: content(sample) for sample in Dataset(dataset)}


def readers(dataset, **place):
    mazes = {"tasks": "Mazes", "seed": 1, "pool_bytes": 8000, **place}
    weights = {"all/t2i": 1, "all/text": 2}
    return {
        "budget": Loader(dataset, token_budget=700, **mazes),
        "packed": Loader(dataset, token_budget=700, pack=True, **mazes),
        "mixture": Mixture({"all": dataset}, weights, token_budget=128, **place),
    }


def following(reader):
    """Into the next epoch, for a loader."""
    batches = [*islice(reader, 6), *islice(reader, 2)]
    return [[b.sample_ids, hashlib.sha256(b.input_ids.numpy()).hexdigest()[:8]] for b in batches]


def expected(version):
    return json.loads((STORED / version / "expected.json").read_text())


@versions
def test_a_dataset_opens_whole(version):
    dataset = STORED / version / "dataset"
    assert contents(dataset) == expected(version)["samples"]
    assert {sample.kind for sample in Dataset(dataset)} == {"trajectory", "pair", "text", "caption"}
    assert inspect(["verify", str(dataset)]) == 0


@versions
def test_an_unfinished_build_resumes(version, tmp_path):
    out = shutil.copytree(STORED / version / "unfinished", tmp_path / "out")
    assert list(out.rglob("*.tar")) and not (out / "dataset.json").exists()
    assert contents(build(STORED / version / "rows", out, *FLAGS)) == expected(version)["samples"]


@versions
def test_states_go_on_with_the_same_batches(version):
    for name, reader in readers(STORED / version / "dataset", rank=0, world_size=1).items():
        reader.load_state_dict(expected(version)["states"][name])
        state = unfold(expected(version)["states"][name])
        found, stored = following(reader), expected(version)["batches"][name]
        if name == "mixture" or state["plan"] == PLAN_VERSION:
            assert found == stored
            continue
        # An earlier order holds to the end of its epoch, and the next epoch is in the present one.
        fresh = readers(STORED / version / "dataset", rank=0, world_size=1)[name]
        fresh.set_epoch(1)
        assert len(found) > 2 and found == stored[:-2] + following(fresh)[:2]


@versions
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_state_loads_from_a_distributed_checkpoint(version, tmp_path):
    """It loads the keys that a new loader's state has, and refuses a checkpoint that lacks one."""
    from torch.distributed import checkpoint

    checkpoint.save(expected(version)["states"], checkpoint_id=tmp_path)
    direct, loaded = (readers(STORED / version / "dataset", rank=0, world_size=1) for _ in range(2))
    checkpoint.load(dict(loaded), checkpoint_id=tmp_path)
    for name, reader in direct.items():
        reader.load_state_dict(expected(version)["states"][name])
        assert following(loaded[name]) == following(reader)


def store(folder):
    folder.mkdir(parents=True)
    mazes = [thinkmorph_row(n, problem_image_0=cell(picture(32, 32, n))) for n in range(12)]
    mazes = [row | {"reasoning_image_0": cell(picture(64, 32))} for row in mazes]
    pairs = [{"prompt": f"pick {n}", "chosen": "this", "rejected": "not that"} for n in range(3)]
    tables = {
        "Mazes": [*mazes, mazes[0] | {"answer": ""}],
        "Pairs": pairs,
        "Photos": [{"image": cell(picture(32, 32, n)), "caption": ["a", "b"]} for n in range(4)],
        "Books": [{"text": f"chapter {n} " * 20} for n in range(4)],
    }
    for task, rows in tables.items():
        write_parquet(folder / "rows" / task / "train.parquet", rows)
    dataset = build(folder / "rows", folder / "dataset", *FLAGS)
    (dataset / "timings.json").unlink()
    build(folder / "rows", folder / "unfinished", *FLAGS, "--part", "0/2")
    found = {"samples": contents(dataset), "states": {}, "batches": {}}
    resumed = readers(dataset, rank=0, world_size=1)
    for name, reader in readers(dataset, rank=1, world_size=2).items():
        next(iter(reader))
        found["states"][name] = reader.state_dict()
        resumed[name].load_state_dict(reader.state_dict())
        found["batches"][name] = following(resumed[name])
    (folder / "expected.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    store(STORED / f"v{FORMAT_VERSION}")
