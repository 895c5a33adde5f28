"""Damage a dataset again and again, and read it in every way each time.

`python -m tests.inspector.fuzzing DATASET ROUNDS SEED` prints, as JSON, each read that ended in
anything but success or `DatasetError`. It is a process of its own so that memory can be capped.
"""

import contextlib
import io
import json
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import msgpack
import numpy as np

from tests.inspector import datasets
from wds_load import Dataset, DatasetError, Loader
from wds_load.inspect import cli

NUMBERS = (0, 1, 2, 7, 255, 1000, 65536, 2**31 - 1)
VALUES = (
    *(*NUMBERS, -1, 2**31, 2**40, 2**62, 2**63, 2**64 - 1, -(2**63)),
    *(None, True, 0.5, float("nan"), float("inf"), "", "x", "../x", "/x", "\0", "x" * 5000),
    *([], [0], [[]], ["x"], [{}], {}, {"x": 1}),
)
BOMBS = (
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\xff\xff\xff\xff",
    b"\xc6\xff\xff\xff\xff",
    b"\xdd\x00\x10\x00\x00" * 1000,
    b"\xdc\xff\xff" * 30_000,
    b"\xdd\x00\x02\x00\x00" * 30_000,
    b"\x91" * 100_000,
    b"\x81\x90\x00",
    b"\xd6\xff\xff\xff\xff\xff",
    b"",
)
SAMPLE_FIELDS = (
    *("source", "labels", "image_grid_thw", "visual_codes", "generated_flat_mask", "answer"),
    *("generated_sequence_mask", "transitions", "parts", "image_bytes", "prefix_length"),
)
BATCH_FIELDS = (
    *("visual_codes", "image_grid_thw", "generated_sequence_mask", "generated_flat_mask"),
    *("transitions", "visual_code_spans"),
)


def scrambled(data, rng):
    """A few bytes changed, a stretch cut out, or a known trap for decoders."""
    data, way = bytearray(data), rng.randrange(5)
    if way == 0 or not data:
        return rng.choice(BOMBS)
    if way == 1:
        start = rng.randrange(len(data))
        del data[start : start + rng.choice((1, 4, 100, len(data)))]
    for _ in range(rng.randint(1, 3) * (way > 1)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def mutate(tree, rng):
    """Change one place in nested maps and lists, and say which."""

    def places(node, path):
        for key in list(node) if isinstance(node, dict) else range(min(2, len(node))):
            yield node, key, (*path, key)
            if isinstance(node[key], dict | list):
                yield from places(node[key], (*path, key))

    found = list(places(tree, ()))
    tables = [place for place in found if isinstance(place[0][place[1]], bytes)]
    node, key, path = rng.choice(tables if tables and rng.random() < 0.6 else found)
    old, way = node[key], rng.random()
    if way < 0.1:
        del node[key]
        return f"{path} removed"
    if isinstance(old, bytes) and len(old) >= 4 and way < 0.75:
        place, value = rng.randrange(len(old) // 4), rng.choice((*NUMBERS, -1))
        node[key] = old[: 4 * place] + np.int32(value).tobytes() + old[4 * place + 4 :]
        return f"{path} has int32 number {place} = {value}"
    if isinstance(old, bytes) and way < 0.9:
        node[key] = rng.choice((b"", old[:-1], old[:-4], old * 2))
    else:
        alike = [value for value in VALUES if type(value) is type(old)]
        node[key] = rng.choice(alike if alike and way < 0.7 else VALUES)
    return f"{path} = {node[key]!r:.60}"


def damage_sample(dataset, rng):
    said, pack = [], datasets.packed if rng.random() < 0.8 else msgpack.packb

    def change(record):
        if rng.random() < 0.2:
            data = scrambled(pack(record), rng)
            said.append(f"{len(data)} bytes {data[:12]!r}")
            return data
        said.append(mutate(record, rng))
        return pack(record)

    shard = rng.randrange(len(datasets.manifest_of(dataset)["shards"]))
    datasets.replace_sample(dataset, change, shard)
    return f"shard {shard}: {said[0]}"


def damage_table(dataset, rng, which):
    manifest, way = datasets.manifest_of(dataset), rng.random()
    file = (manifest["shards"][0] | manifest["index"][0])[which]
    data, said = (dataset / file["path"]).read_bytes(), []
    if way < 0.3:
        body = scrambled(data[:-8], rng)
        datasets.put(dataset, file, datasets.sealed(body) if way < 0.25 else body)
        said.append(f"{len(body)} bytes {body[:12]!r}")
    else:

        def change(content):
            counts = [name for name, c in content["columns"].items() if "u" in c["type"]]
            if way < 0.6:
                name, value = rng.choice(counts), rng.choice(NUMBERS)
                row = rng.randrange(content["count"])
                datasets.set_cells(content, name, [value], row)
                said.append(f"{name}[{row}] = {value}")
            else:
                said.append(mutate(content, rng))

        datasets.edit_table(dataset, file, change)
    datasets.save(dataset, manifest)
    return f"{which}: {said[0]}"


def damage_manifest(dataset, rng):
    path, way = dataset / "dataset.json", rng.random()
    if way < 0.15:
        nested = (b"[" * 100_000, b'{"a":' * 100_000, b"9" * 100_000, b"null")
        path.write_bytes(rng.choice(nested) if way < 0.04 else scrambled(path.read_bytes(), rng))
        return f"{path.read_bytes()[:12]!r}"
    manifest = datasets.manifest_of(dataset)
    said = mutate(manifest, rng)
    datasets.save(dataset, manifest)
    return said


DAMAGE = {
    "sample": damage_sample,
    "manifest": damage_manifest,
    "sidecar": lambda dataset, rng: damage_table(dataset, rng, "index"),
    "gathered": lambda dataset, rng: damage_table(dataset, rng, rng.choice(("counts", "keys"))),
}


def read_dataset(dataset):
    whole = Dataset(dataset, split=None)
    for sample in whole:
        for side in (sample, sample.prompt(), sample.rejected or sample):
            for name in SAMPLE_FIELDS:
                getattr(side, name)
    whole[whole.sample_ids[0]]
    whole.validation_ids(2, splits="train")
    Dataset(dataset, split=None, limit={"edit": 1})


def read_loader(dataset, tasks, **options):
    for batch in Loader(dataset, tasks=tasks, rank=0, world_size=1, **options):
        for side in (batch, batch.rejected or batch):
            for name in BATCH_FIELDS:
                getattr(side, name)


def readers(dataset, parser):
    def command(*words):
        # Past `main`, which would turn a stray ValueError into a polite message.
        flags = parser.parse_args(list(map(str, words)))
        if cli.COMMANDS[flags.command].run(flags):
            raise DatasetError("verify found a fault")

    out, singles = dataset / "out", ["caption", "edit", "text", "trajectory", "video"]
    yield "Dataset", lambda: read_dataset(dataset)
    yield "Loader", lambda: read_loader(dataset, singles, batch_size=4)
    yield "Loader", lambda: read_loader(dataset, "pair", token_budget=512, pack=True)
    yield "verify", lambda: command("verify", dataset)
    yield "verify", lambda: command("verify", dataset, "--quick")
    yield "summary", lambda: command("summary", dataset)
    yield "plan", lambda: command("plan", dataset, "--task", "pair", "--token-budget", 512)
    yield "subset", lambda: command("subset", dataset, "-n", 1)
    yield "export", lambda: command("export", dataset, "-o", out, "--codes")
    yield "report", lambda: command("report", dataset, "-o", out / "report.html")
    for task in ("pair", "trajectory", "caption"):
        yield "show", lambda task=task: command("show", dataset, "--task", task)
    for name in ("show", "summary", "verify"):
        yield f"lone {name}", lambda name=name: command(name, dataset / "lone.tar")


def fuzz(original, rounds, seed):
    escapes, refused, slowest, parser = [], Counter(), 0.0, cli._parser()
    first = datasets.manifest_of(original)["shards"][0]
    for number in range(rounds):
        for kind, damage in DAMAGE.items():
            with tempfile.TemporaryDirectory() as folder:
                dataset = shutil.copytree(original, Path(folder, "copy"))
                said = damage(dataset, random.Random(f"{seed} {number} {kind}"))
                for part in ("tar", "index"):
                    shutil.copy(dataset / first[part]["path"], dataset / f"lone.{part}")
                for reader, read in readers(dataset, parser):
                    started = time.process_time()
                    try:
                        with contextlib.redirect_stdout(io.StringIO()):
                            read()
                    except DatasetError:
                        refused[f"{kind} {reader}"] += 1
                    except Exception as error:
                        frames = traceback.extract_tb(error.__traceback__)
                        last = [frame for frame in frames if "wds_load" in frame.filename][-1:]
                        where = [f"{Path(f.filename).name}:{f.lineno}" for f in last]
                        escapes.append(f"{kind} {said} -> {reader} {where}: {error!r:.120}")
                    slowest = max(slowest, time.process_time() - started)
    return {"escapes": escapes, "refused": refused, "slowest": slowest}


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)


if __name__ == "__main__":
    read_loader(sys.argv[1], "pair")
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + (2 << 30), -1))
    before = peak_megabytes()
    found = fuzz(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    print(json.dumps(found | {"grown_megabytes": peak_megabytes() - before}, indent=1))
