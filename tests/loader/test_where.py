"""Choosing samples by their kept columns, against pyarrow's own filters."""

import shutil
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.loader.looking import ranks, seen
from tests.synthetic import random_sample, write_dataset
from wds_build.run import finish
from wds_load import Dataset, DatasetError, Loader, Mixture
from wds_load.index.filters import parse_where

ROWS = [
    {"level": n % 7, "score": n / 10, "source": ["web", "books", "a b", "007"][n % 4]}
    | ({"hard": n % 3 == 0} if 30 < n < 90 else {})
    for n in range(120)
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    rng, odd = np.random.default_rng(0), {"steps": [1, 2], "essay": "long " * 60}
    made = (random_sample(n, rng, 10 + n % 30, columns=row | odd) for n, row in enumerate(ROWS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finish, "CHUNK_SAMPLES", 20)
        return write_dataset(tmp_path_factory.mktemp("where"), made, 16_000)


def by_pyarrow(where):
    table = pa.Table.from_pylist([{"n": n, "hard": None} | row for n, row in enumerate(ROWS)])
    return [f"{n:024x}" for n in table.filter(pq.filters_to_expression(where))["n"].to_pylist()]


@pytest.mark.parametrize(
    "where",
    [
        *([("level", sign, 3)] for sign in ("=", "==", "!=", "<", "<=", ">", ">=")),
        *([("hard", sign, True)] for sign in ("==", "!=")),
        *([("hard", sign, [False])] for sign in ("in", "not in")),
        [("score", ">", 4), ("source", "in", {"web", "007"})],
        [
            [("level", "<", np.int64(2))],
            [("source", "not in", ("web", "a b")), ("score", "<=", 2.5)],
        ],
        [("level", ">", 6)],
    ],
)
def test_it_chooses_what_pyarrow_chooses_with_no_shard_there(dataset, tmp_path, where):
    index = shutil.copytree(dataset, tmp_path / "index", ignore=shutil.ignore_patterns("shards"))
    assert Dataset(index, where=where).sample_ids == by_pyarrow(where)


def test_steps_once_each_and_resume_hold_on_what_it_chooses(dataset):
    where = [("level", ">=", 3)]
    chosen = Dataset(dataset, where=where)
    loaders = ranks(chosen, 3, token_budget=100)
    before, state = [list(islice(loader, 2)) for loader in loaders], loaders[0].state_dict()
    rest = [list(loader) for loader in ranks(chosen, 2, state, token_budget=100)]
    assert len(rest[0]) == len(rest[1]) and seen(*before, *rest) == by_pyarrow(where)
    with pytest.raises(DatasetError, match="samples was"):
        Loader(Dataset(dataset, where=[("level", "<=", 3)]), token_budget=100).load_state_dict(
            state
        )
    batches = islice(Mixture({"all": chosen}, {"all": 1}, batch_size=1), len(chosen))
    assert seen(batches) == by_pyarrow(where)
    assert Dataset(chosen, limit={"default": 2}).sample_ids == by_pyarrow(where)[:2]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ([("levle", ">", 1)], r"'levle', and the samples have \['essay', 'hard', 'level'"),
        ([("source", "==", 7)], "holds text, which where cannot compare with numbers"),
        ([("hard", "==", 1)], "holds truth values"),
        ([("steps", "==", 1)], "holds lists or texts of over 256"),
        ([("essay", "!=", "")], "holds lists or texts of over 256"),
        ([("source", "in", "web")], "a condition is"),
        ([("level", "=>", 1)], "a condition is"),
        ([("level", "==", None)], "a condition is"),
        (("level", ">", 1), "give a list"),
        ("level>1", "give a list"),
        ([], "give a list"),
    ],
)
def test_a_wrong_filter_is_refused(dataset, where, message):
    with pytest.raises(DatasetError, match=message):
        Dataset(dataset, where=where)


def test_a_commands_conditions():
    assert [parse_where(text)[0] for text in CONDITIONS] == list(CONDITIONS.values())
    for text in ("level", "level>=3 and score<1", "level=>3", "source==a b", "a>1,b<2", "<3"):
        with pytest.raises(ValueError, match="is not one condition"):
            parse_where(text)


CONDITIONS = {
    "level>=3": ("level", ">=", 3),
    " my score < -1e-3 ": ("my score", "<", -0.001),
    "source==web": ("source", "==", "web"),
    "source=007": ("source", "=", "007"),
    "source != 'a in b'": ("source", "!=", "a in b"),
    "hard==true": ("hard", "==", True),
    'source not in ["a=", "b"]': ("source", "not in", ["a=", "b"]),
}
