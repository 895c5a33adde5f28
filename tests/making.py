"""Small images, source rows and datasets for tests."""

import io
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from wds_build.cli import main
from wds_load.layout.assemble import Layout, assemble
from wds_load.layout.turns import Chat


@lru_cache(1024)
def picture(width=64, height=64, seed=0, form="PNG"):
    """The bytes of a smooth random picture."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(buffer, form)
    return buffer.getvalue()


def cell(data):
    return {"bytes": data, "path": None}


def thinkmorph_row(number, task="Mazes", **changes):
    """A row whose text, sizes and pictures all follow from its task and number."""
    rng = np.random.default_rng([number, *task.encode()])
    sizes, seeds = rng.integers(1, 5, (2, 2)) * 32, rng.integers(1 << 30, size=2)
    return {
        "pid": f"p{number}",
        "question": f"question {number}" + " why" * int(rng.integers(20)),
        "answer": f"answer {number}",
        "problem_image_0": cell(picture(*sizes[0].tolist(), seed=seeds[0])),
        "resoning_thought_0": "look" + " closer" * int(rng.integers(20)),
        "reasoning_image_0": cell(picture(*sizes[1].tolist(), seed=seeds[1])),
        "resoning_thought_1": "there it is",
        "task": task,
        "full_text_only_thought": "thinking in words alone",
    } | changes


def write_parquet(path, rows, row_group_size=10):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=row_group_size)
    return Path(path)


def thinkmorph_source(folder, **tasks):
    """`thinkmorph_source(path, Mazes=30, Charts=12)` writes that many rows of each task."""
    for task, count in tasks.items():
        rows = [thinkmorph_row(number, task) for number in range(count)]
        write_parquet(Path(folder, task, "data", "train-00000.parquet"), rows)
    return Path(folder)


def run_build(source, out, *flags, model="builtin"):
    """Run `wds-build` in this process and return its exit status."""
    return main([str(word) for word in (source, out, "--model", model, *flags)])


def build(source, out, *flags, model="builtin"):
    assert run_build(source, out, *flags, model=model) == 0
    return out


def lay_out(turns, vocabulary, settings):
    return assemble(Chat(turns), Layout(vocabulary, settings))
