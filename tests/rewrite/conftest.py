import json
import shutil

import pytest

from tests.builder.conftest import no_launcher  # noqa: F401
from tests.making import cell, picture, thinkmorph_row, write_parquet
from wds_build import build
from wds_load import Dataset

JINJA = """{% for m in messages %}<|im_start|>[{{ m.role }}] {{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>[assistant] {% endif %}"""


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def records(dataset):
    """Every stored field of every sample, by id."""
    found = {sample.sample_id: sample.record for sample in Dataset(dataset, split=None)}
    assert len(found) == len(Dataset(dataset, split=None)) > 0
    return {name: record | {"codes": bytes(record["codes"])} for name, record in found.items()}


def questions(folder, numbers, name="rows", **columns):
    """A dataset of that many questions, built from a `train.jsonl`."""
    rows = [
        {"question": f"Q{n}", "answer": f"A{n}"} | {k: make(n) for k, make in columns.items()}
        for n in numbers
    ]
    source = jsonl(folder / f"{name}-rows" / "train.jsonl", rows)
    build(source, folder / name, "builtin", keep_column=[*columns])
    return folder / name


def answers(dataset):
    return sorted(int(sample.answer[1:]) for sample in Dataset(dataset, split=None))


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """Every kind of sample. Read only."""
    folder = tmp_path_factory.mktemp("rows")
    mazes = [thinkmorph_row(n, difficulty=n % 5) for n in range(14)]
    write_parquet(folder / "Mazes/train.parquet", mazes)
    write_parquet(folder / "Mazes/test.parquet", [thinkmorph_row(n) for n in range(20, 23)])
    a, b = (cell(picture(64, 32 * n, n)) for n in (1, 2))
    write_parquet(folder / "Photos/a.parquet", [{"image": a, "caption": ["one", "two"]}])
    write_parquet(folder / "Edits/a.parquet", [{"source": a, "instruction": "Go", "target": b}])
    write_parquet(folder / "Clips/a.parquet", [{"video": [a, a, a], "caption": "still"}])
    write_parquet(folder / "Pages/a.parquet", [{"texts": ["See", None], "images": [None, b]}])
    pair = {"prompt": "<image> pick", "chosen": "é this", "rejected": "not <image>"}
    write_parquet(folder / "Pairs/a.parquet", [pair | {"images": [a, b]}])
    jsonl(folder / "Books/a.jsonl", [{"text": f" chapter {n} <|im_end|>\n"} for n in range(3)])
    parts = [{"type": "text", "text": "given ", "loss": False}, {"type": "text", "text": "said"}]
    chats = [
        [("system", "Old."), ("user", "Hi"), ("assistant", "<think>hm</think>Hello")],
        [("system", "Own."), ("user", "Hi"), ("assistant", parts)],
        [("user", "1"), ("assistant", "unlearnt", 0), ("user", "2"), ("assistant", "learnt")],
    ]
    messages = [
        [dict(zip(("role", "content", "weight"), m, strict=False)) for m in c] for c in chats
    ]
    jsonl(folder / "Chats/a.jsonl", [{"messages": each} for each in messages])
    return folder


@pytest.fixture(scope="session")
def old(rows, tmp_path_factory):
    """`rows`, built from a copy that is then deleted. Read only."""
    folder = tmp_path_factory.mktemp("old")
    shutil.copytree(rows, folder / "rows")
    build(folder / "rows", folder / "old", "builtin", **OLD)
    shutil.rmtree(folder / "rows")
    return folder / "old"


OLD = {
    "system_prompt": "Old.",
    "validation_fraction": 0.2,
    "keep_column": "difficulty",
    "shard_size": "20KB",
}
