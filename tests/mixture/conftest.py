import numpy as np
import pytest

from tests.loader.looking import made_here as made_here
from tests.loader.looking import requested as requested
from tests.making import build, thinkmorph_row, thinkmorph_source, write_parquet
from tests.mixture.records import build_rows
from tests.synthetic import random_sample, write_dataset


def photo(number):
    size = (32 * (1 + number % 3), 32 * (1 + number % 2), number % 7)
    captions = [f"photo {number}" + " of cats" * (number % 5), f"picture {number}"]
    return {"image": size, "caption": captions}


def document(number):
    return {"text": " ".join(f"d{number}w{word}" for word in range(3 + number * 7 % 90))}


def clip(number):
    frames = [(64, 32, number + frame) for frame in range(2 + number % 3)]
    return {"video": frames, "caption": f"clip {number}"}


def edit(number):
    return {"source": (32, 32, number), "instruction": f"edit {number}", "target": (64, 32, number)}


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Built-in datasets of every kind, in several shards. `two` has no held-out split."""
    folder = tmp_path_factory.mktemp("mixture")
    kinds = {
        "photos": (photo, 200),
        "docs": (document, 40),
        "clips": (clip, 12),
        "edits": (edit, 12),
    }
    built = {
        name: build_rows(
            folder / name,
            [row(number) for number in range(count)],
            *("--shard-size", "40KB"),
            validation=[row(count + number) for number in range(count // 4)],
        )
        for name, (row, count) in kinds.items()
    }
    mazes = thinkmorph_source(folder / "mazes", Mazes=20, Charts=10)
    held_out = [thinkmorph_row(number) for number in range(20, 26)]
    write_parquet(mazes / "Mazes/data/validation-00000.parquet", held_out)
    built["cot"] = build(mazes, folder / "cot")
    built["two"] = build_rows(folder / "two", [photo(1000), photo(1001)])
    return built


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Samples of random tokens, whose ids differ between the sources."""
    folder, rng = tmp_path_factory.mktemp("plain"), np.random.default_rng(0)
    kinds = {"a": (150, 10, 60), "b": (61, 40, 120), "c": (23, 10, 30), "d": (2, 20, 40)}
    sources = {}
    for first, (name, (count, *lengths)) in enumerate(kinds.items()):
        numbers = range(1000 * first, 1000 * first + count)
        samples = [random_sample(n, rng, int(rng.integers(*lengths))) for n in numbers]
        sources[name] = write_dataset(folder / name, samples, 30_000)
    return sources
