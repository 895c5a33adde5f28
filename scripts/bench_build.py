"""`wds-build` beside a row-by-row cache builder, with random weights.

    python scripts/bench_build.py PHOTOS

PHOTOS is a folder of photographs, or of parquet files in ThinkMorph's columns. They are enlarged
and cropped to ThinkMorph's sizes. On a GPU the encoder is full-size and is also measured alone.
Each build runs in a new process, timed from after its imports to its last file.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.bench.measure import alone, ratios, spread
from scripts.bench.row_by_row import build_row_by_row, sized
from tests.encoders.reference import ReferenceEncoder, save_checkpoint
from tests.making import build, cell, thinkmorph_row, write_parquet
from wds_build.checkpoint import Checkpoint
from wds_build.vision.protocol import finished
from wds_build.vision.uniar import UniARConfig, uniar_vision
from wds_load import Dataset
from wds_load.layout.vocabulary import builtin_vocabulary

SMALL = UniARConfig(4, 64, 128, 4, deepstack_visual_indexes=(0, 1, 2), bsq_hidden_dim=96)
# ThinkMorph's images run from 192x192 to 1650x2239.
SIZES = [(192, 192), (384, 384), (640, 480), (800, 600), (1024, 768), (1500, 1000), (1650, 2239)]
COLUMNS = ("problem_image_0", "reasoning_image_0")


def make_source(photos, folder, count):
    tables = [
        pq.read_table(file, columns=[COLUMNS[0]]) for file in sorted(photos.rglob("*.parquet"))
    ]
    files = [io.BytesIO(c["bytes"]) for table in tables for c in table[0][:64].to_pylist()]
    files += [f for f in sorted(photos.rglob("*")) if f.suffix.lower() in (".jpg", ".jpeg", ".png")]
    if not files:
        raise SystemExit(f"{photos} holds no photographs")
    cells = []
    for number in range(4 * len(SIZES)):
        picture = Image.open(files[number % len(files)]).convert("RGB")
        buffer, form = io.BytesIO(), ("JPEG", "PNG")[number % 2]
        ImageOps.fit(picture, SIZES[number % len(SIZES)]).save(buffer, form, quality=90)
        cells.append(cell(buffer.getvalue()))
    chosen = [
        {c: cells[(2 * n + i) % len(cells)] for i, c in enumerate(COLUMNS)} for n in range(count)
    ]
    rows = [thinkmorph_row(number, **images) for number, images in enumerate(chosen)]
    write_parquet(folder / "Mazes" / "data" / "train-00000.parquet", rows, 100)
    return [sized(one) for one in cells]


def timed_build(ours, source, out, checkpoint, device, dtype):
    shutil.rmtree(out, ignore_errors=True)
    started = time.perf_counter()
    if not ours:
        return build_row_by_row(source, out, checkpoint, device, dtype) / (
            time.perf_counter() - started
        )
    with contextlib.redirect_stdout(io.StringIO()):
        build(source, out, "--encoder", checkpoint, "--device", device, "--dtype", dtype)
    return len(Dataset(out)) / (time.perf_counter() - started)


def same_bits(ours, theirs):
    """The share of bits on which the two builds agree. Both must hold every row."""
    files = sorted(
        theirs.glob("*.pt"), key=lambda file: (file.stem == "last", len(file.stem), file)
    )
    rows = [row["codes"].numpy() for file in files for row in torch.load(file)]
    samples = sorted(Dataset(ours), key=lambda sample: sample.source["row"])
    return np.mean([(s.visual_codes == r).mean() for s, r in zip(samples, rows, strict=True)])


def flops(config, images):
    hidden, total = config.hidden_size, 0
    block = 8 * hidden * hidden + 4 * hidden * config.intermediate_size
    level = 2 * config.bsq_hidden_dim * (hidden + config.bsq_dim)
    for patches in (image.size // (3 * config.patch_size**2) for image in images):
        total += patches * (config.depth * (block + 4 * patches * hidden))
        total += patches * (config.codes.shape[0] * level + 6 * config.patch_size**2 * hidden)
    return total


def seconds_each(work, device, times):
    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    work()
    wait()
    started = time.perf_counter()
    for _ in range(times):
        work()
    wait()
    return (time.perf_counter() - started) / times


def encoder_alone(config, checkpoint, images, device, dtype):
    """Rows a second on ready images, FLOP/s against a matrix product, and bits against float32."""
    vision, gpu = uniar_vision(Checkpoint(str(checkpoint))), device.startswith("cuda")
    encode, group = vision.load(device, dtype), 14 if gpu else 1
    passes = [images[first : first + group] for first in range(0, len(images), group)]
    seconds = seconds_each(
        lambda: [*map(finished, [*map(encode, passes)])], device, 10 if gpu else 1
    )
    side = 8192 if gpu else 2048
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, dtype))
    product = 2 * side**3 / seconds_each(lambda: matrix @ matrix, device, 20)
    bits = [np.unpackbits(finished(e(passes[0]))) for e in (encode, vision.load(device, "float32"))]
    return (
        len(images) / 2 / seconds,
        flops(config, images) / seconds / product,
        np.mean(bits[0] != bits[1]),
    )


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rows", type=int, default=2800 if gpu else 140)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--encoder", choices=("small", "full"), default="full" if gpu else "small")
    flags = parser.parse_args()
    device, dtype = ("cuda", "bfloat16") if gpu else ("cpu", "float32")
    config = SMALL if flags.encoder == "small" else UniARConfig()
    with tempfile.TemporaryDirectory() as scratch:
        source, checkpoint, ours, theirs = (Path(scratch, n) for n in ("rows", "model", "a", "b"))
        images = make_source(flags.photos, source, flags.rows)
        sizes = json.loads(json.dumps(dataclasses.asdict(config)))
        save_checkpoint(ReferenceEncoder(sizes), checkpoint)
        (checkpoint / "tokenizer.json").write_text(builtin_vocabulary().definition)
        rates = {ours: [], theirs: []}
        for _ in range(flags.rounds):
            for out, found in rates.items():
                found.append(
                    alone(timed_build, out == ours, source, out, checkpoint, device, dtype)
                )
        print(f"{flags.rows} rows, {flags.encoder} encoder, {device}, {dtype}")
        print("wds-build, rows/s:", spread(rates[ours]))
        print("row by row, rows/s:", spread(rates[theirs]))
        print("against the baseline:", spread(ratios(*rates.values())))
        print(f"bits equal to the baseline's: {same_bits(ours, theirs):.4%}")
        rate, share, differing = alone(encoder_alone, config, checkpoint, images, device, dtype)
        print(f"whole build against the encoder alone: {statistics.median(rates[ours]) / rate:.0%}")
        print(f"the encoder's FLOP/s against a matrix product: {share:.0%}")
        print(f"bits that differ from float32: {differing:.3%}")


if __name__ == "__main__":
    main()
