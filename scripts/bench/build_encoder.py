"""`wds-build` beside a row-by-row cache builder, with random weights.

`--photos` is a folder of photographs, or of parquet files in ThinkMorph's columns. They are
enlarged and cropped to ThinkMorph's sizes; with none, pictures are drawn. On a GPU the encoder is
full-size. It is also measured alone.

Each build runs in a new process. Ours is timed from after its imports to its last file. The
baseline, which is slow, gets only the first file of rows, and so is timed with its model already
loaded and warm.
"""

import contextlib
import dataclasses
import io
import json
import multiprocessing
import os
import shutil
import time
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from tokenizers import Tokenizer

from scripts.bench.build_jobs import drawn_picture, file_bytes, tell
from scripts.bench.measure import Line, alone, ratios
from tests.encoders.reference import ReferenceEncoder, save_checkpoint
from tests.making import build, cell, thinkmorph_row, write_parquet
from wds_build.config import CPU_PATCH_BUDGET, GPU_PATCH_BUDGET
from wds_build.encoders.protocol import as_array
from wds_build.encoders.uniar import uniar_vision
from wds_build.encoders.uniar.config import UniARConfig
from wds_load import Dataset
from wds_load.codecs.checkpoint import Checkpoint
from wds_load.format.manifest import Geometry
from wds_load.layout.images.grids import fit_grid
from wds_load.layout.vocabulary import builtin_vocabulary

SMALL = UniARConfig(4, 64, 128, 4, deepstack_visual_indexes=(0, 1, 2), bsq_hidden_dim=96)
# ThinkMorph's images run from 192x192 to 1650x2239.
SIZES = [(192, 192), (384, 384), (640, 480), (800, 600), (1024, 768), (1500, 1000), (1650, 2239)]
COLUMNS = ("problem_image_0", "reasoning_image_0")
# Ten turns of the photographs.
ROWS_A_FILE = 140
# Both sides round to bfloat16 through 27 blocks. Unrelated codes agree in about half of their bits.
LEAST_EQUAL_BITS = 0.9
ROWS_A_SAVE = 64
FIRST_FILE = "Mazes/data/train-00000.parquet"


def drawn_pictures():
    rng = np.random.default_rng(0)
    return [drawn_picture(rng, (640, 480)) for _ in range(len(SIZES) + 2)]


def photographs(photos):
    tables = [
        pq.read_table(file, columns=[COLUMNS[0]]) for file in sorted(photos.rglob("*.parquet"))
    ]
    files = [io.BytesIO(c["bytes"]) for table in tables for c in table[0][:64].to_pylist()]
    files += [f for f in sorted(photos.rglob("*")) if f.suffix.lower() in (".jpg", ".jpeg", ".png")]
    if not files:
        raise SystemExit(f"{photos} holds no photographs")
    return [Image.open(file).convert("RGB") for file in files[: 4 * len(SIZES)]]


def make_source(photos, folder, rows_a_file, copies):
    """Returns the images that its rows take turns with, as the encoder gets them."""
    pictures, cells = photographs(photos) if photos else drawn_pictures(), []
    for number in range(min(4 * len(SIZES), 2 * rows_a_file)):
        picture = ImageOps.fit(pictures[number % len(pictures)], SIZES[number % len(SIZES)])
        cells.append(cell(file_bytes(picture, ("JPEG", "PNG")[number % 2])))
    chosen = [
        {c: cells[(2 * n + i) % len(cells)] for i, c in enumerate(COLUMNS)}
        for n in range(rows_a_file)
    ]
    rows = [thinkmorph_row(number, **images) for number, images in enumerate(chosen)]
    first = write_parquet(folder / FIRST_FILE, rows, 100)
    for number in range(1, copies):
        os.link(first, first.with_name(f"train-{number:05}.parquet"))
    return [sized(one) for one in cells]


def write_model(config, checkpoint, device):
    """A checkpoint with random weights. A GPU draws the full size's much sooner than a CPU."""
    sizes = json.loads(json.dumps(dataclasses.asdict(config)))
    with torch.device(device):
        reference = ReferenceEncoder(sizes)
    save_checkpoint(reference, checkpoint)
    (checkpoint / "tokenizer.json").write_text(builtin_vocabulary().definition)


def our_rate(source, out, checkpoint, device, dtype):
    shutil.rmtree(out, ignore_errors=True)
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as report:
        build(source, out, "--encoder", checkpoint, "--device", device, "--dtype", dtype)
    seconds = time.perf_counter() - started
    # The report's table of workers says which stage was the limit.
    tell(next(part for part in report.getvalue().split("\n\n") if "limited by" in part))
    return len(Dataset(out, split=None)) / seconds


def sized(cell):
    picture = Image.open(io.BytesIO(cell["bytes"])).convert("RGB")
    size = fit_grid(*picture.size, 960, Geometry(min_pixels=65536)).size
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC))


def load_model(checkpoint, device, dtype):
    with torch.device(device):
        network = ReferenceEncoder(json.loads((checkpoint / "bsq_encoder/config.json").read_text()))
    weights = load_file(checkpoint / "bsq_encoder/model.safetensors")
    for part in (network.tower, network.levels):
        part.load_state_dict({name: weights[name] for name in part.state_dict()})
    network.to(device, getattr(torch, dtype))
    return network, Tokenizer.from_file(str(checkpoint / "tokenizer.json"))


def build_row_by_row(file, out, encode, tokenizer):
    """How such caches are built today, with a byte for each bit. Returns the number of rows."""
    out.mkdir()
    held, count = [], 0
    for batch in pq.ParquetFile(file).iter_batches(16):
        for row in batch.to_pylist():
            codes = [encode(sized(row[c])) for c in COLUMNS]
            given, drawn = (
                f"<|vision_start|>{'<|image_pad|>' * len(bits)}<|vision_end|>" for bits in codes
            )
            text = (
                f"<|im_start|>user\n{row['question']}\n{given}<|im_end|>\n"
                f"<|im_start|>assistant\n<think>{row['resoning_thought_0']}</think>{drawn}"
                f"<think>{row['resoning_thought_1']}</think>{row['answer']}<|im_end|>"
            )
            ids = torch.tensor(tokenizer.encode(text).ids)
            held.append({"input_ids": ids, "codes": torch.cat(codes).cpu()})
            count += 1
            if len(held) == ROWS_A_SAVE:
                torch.save(held, out / f"{count}.pt")
                held = []
    torch.save(held, out / "last.pt")
    return count


def baseline_rate(source, out, images, checkpoint, device, dtype):
    shutil.rmtree(out, ignore_errors=True)
    encode, tokenizer = load_model(checkpoint, device, dtype)
    for image in images[: len(SIZES)]:
        encode(image).cpu()
    started = time.perf_counter()
    rows = build_row_by_row(source / FIRST_FILE, out, encode, tokenizer)
    return rows / (time.perf_counter() - started)


def same_bits(ours, theirs):
    """The share of bits on which the two builds agree, in the rows that both were given."""
    files = sorted(
        theirs.glob("*.pt"), key=lambda file: (file.stem == "last", len(file.stem), file)
    )
    rows = [row["codes"].numpy() for file in files for row in torch.load(file)]
    samples = [
        sample for sample in Dataset(ours, split=None) if sample.source["file"] == FIRST_FILE
    ]
    samples.sort(key=lambda sample: sample.source["row"])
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
    """The device is waited for only at the end, so that it is never idle."""
    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    work()
    wait()
    started = time.perf_counter()
    for _ in range(times):
        work()
    wait()
    return (time.perf_counter() - started) / times


def in_passes(images, patches):
    passes = [[]]
    for image in images:
        if sum(one.size for one in (*passes[-1], image)) > patches * 3 * UniARConfig.patch_size**2:
            passes.append([])
        passes[-1].append(image)
    return passes


def encoder_alone(config, images, checkpoint, device, dtype):
    """Rows a second on ready images, its and a matrix product's FLOP/s, and bits unlike float32."""
    vision, gpu = uniar_vision(Checkpoint(str(checkpoint))), device.startswith("cuda")
    side = 8192 if gpu else 2048
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, dtype))
    product = 2 * side**3 / seconds_each(lambda: matrix @ matrix, device, 20)
    encode, images = vision.load(device, dtype), images * (5 if gpu else 1)
    passes = in_passes(images, GPU_PATCH_BUDGET if gpu else CPU_PATCH_BUDGET)

    def work():
        codes = [*map(encode, passes)]
        return codes if gpu else [*map(as_array, codes)]

    seconds = seconds_each(work, device, 5 if gpu else 1)
    bits = [np.unpackbits(as_array(e(passes[0]))) for e in (encode, vision.load(device, "float32"))]
    differing = np.mean(bits[0] != bits[1])
    return len(images) / 2 / seconds, flops(config, images) / seconds, product, differing


def encoder(trial):
    gpu = torch.cuda.is_available()
    device, dtype = ("cuda:0", "bfloat16") if gpu else ("cpu", "float32")
    config = UniARConfig() if gpu else SMALL
    rows = trial.scaled(ROWS_A_FILE * (50 if gpu else 1))
    where = f"{torch.cuda.get_device_name()}, {dtype}" if gpu else "a small encoder on the CPU"
    tell(f"{rows} rows, {where}, torch {torch.__version__}")
    multiprocessing.set_forkserver_preload([__name__])
    fresh = partial(alone, context="forkserver")
    source, checkpoint, ours, theirs = (trial.folder / name for name in ("rows", "model", "a", "b"))
    images = make_source(trial.photos, source, min(rows, ROWS_A_FILE), -(-rows // ROWS_A_FILE))
    model = checkpoint, device, dtype
    fresh(write_model, config, checkpoint, device)
    rounds = []
    for _ in trial.rounds():
        bare = fresh(encoder_alone, config, images, *model)
        tell(f"the encoder alone: {bare[0]:.1f} rows/s")
        baseline = fresh(baseline_rate, source, theirs, images, *model)
        tell(f"row by row: {baseline:.1f} rows/s")
        rounds.append((fresh(our_rate, source, ours, *model), baseline, *bare))
    rates, baselines, bare, achieved, products, differing = zip(*rounds, strict=True)

    # These three are aims for a GPU, which fail no check.
    our_rows = f"{np.median(rates):.1f} rows/s"
    other = f"row by row: {np.median(baselines):.1f}"
    yield Line(f"Encoding, {where}: speed (aim 3)", ratios(rates, baselines), our_rows, other)
    other = f"the encoder alone: {np.median(bare):.1f}"
    yield Line("The same (aim 85%)", ratios(rates, bare), our_rows, other, form=".1%")
    our_flops = f"{np.median(achieved) / 1e12:.3g} TFLOP/s"
    other = f"a matrix product: {np.median(products) / 1e12:.3g}"
    yield Line("The encoder (aim 45%)", ratios(achieved, products), our_flops, other, form=".1%")
    yield Line("Bits that differ from float32", differing, form=".2%")
    equal = [same_bits(ours, theirs)]
    yield Line("Bits equal to row by row's", equal, at_least=LEAST_EQUAL_BITS, form=".2%")
