"""Writes the examples that `test_stored.py` holds every later version to.

Run it with a release's own code. It adds the examples that the folder lacks, and changes none:

    python -m tests.format.freeze tests/format/stored/v2

The functions that describe a sample or a batch are shared with the tests.
"""

import contextlib
import hashlib
import json
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tests.making import build, cell, picture, thinkmorph_row, write_parquet
from wds_load import Dataset, Loader, Mixture
from wds_load.adapters import BagelDataset, transformers_inputs

FLAGS = "--max-long-edge", 64, "--keep-images", "--on-error", "skip", "--validation-fraction", 0.25
APPEND_FLAGS = "--shard-size", "32KB", "--validation-fraction", 0.05
#: How many batches of a loader's next epoch, and of a mixture, are kept for each rank.
NEXT_EPOCH_BATCHES = 4
MIXTURE_BATCHES = 36
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role | upper }}:"
    "{% if m.content is string %} {{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else ' ' + part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>ASSISTANT:' if add_generation_prompt }}"
)


def partitions_of(samples):
    """Within this context, a loader cuts a dataset into partitions of that many samples."""
    if samples is None:
        return contextlib.nullcontext()
    return mock.patch("wds_load.index.selection.PARTITION_SAMPLES", samples)


def index_chunks_of(samples):
    """Within this context, a build writes its index in chunks of about that many samples."""
    return mock.patch("wds_build.run.finish.CHUNK_SAMPLES", samples)


# What is compared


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
    return {sample.sample_id: content(sample) for sample in Dataset(dataset, split=None)}


def shard_names(dataset):
    """A shard is named by the hash of its bytes."""
    manifest = json.loads(Path(dataset, "dataset.json").read_text())
    return [shard["tar"]["path"] for shard in manifest["shards"]]


def ids_digest(batch):
    return hashlib.sha256(batch.input_ids.numpy()).hexdigest()[:8]


def describe(batch, with_totals=True):
    """A batch on one line, with the first characters of its samples' ids."""
    place = f"epoch {batch.epoch} step {batch.step}.{batch.micro_step}"
    if with_totals:
        detail = f"targets {batch.update_text_targets}+{batch.update_visual_targets}"
    else:
        detail = batch.key
    ids = ",".join(sample_id[:4] for sample_id in batch.sample_ids)
    return f"{place} {detail} {ids_digest(batch)} {ids}" + (" repeated" if batch.repeated else "")


def model_inputs(dataset):
    """The tensors that `transformers_inputs` gives for all samples of a dataset, as arrays."""
    (batch,) = Loader(dataset, split="train", batch_size=8, shuffle=False, rank=0, world_size=1)
    inputs = transformers_inputs(batch)
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    return {name: value.numpy() for name, value in tensors.items() if value.ndim}


def small_readers(dataset, **place):
    mazes = {"split": "train", "tasks": "Mazes", "seed": 1, "pool_bytes": 8000, **place}
    weights = {"all/t2i": 1, "all/text": 2}
    return {
        "budget": Loader(dataset, token_budget=700, **mazes),
        "packed": Loader(dataset, token_budget=700, pack=True, **mazes),
        "mixture": Mixture({"all": dataset}, weights, split="train", token_budget=128, **place),
    }


def small_following(reader):
    """A mixture's next eight batches; a loader's rest of the epoch, and two of the next."""
    if isinstance(reader, Mixture):
        batches = list(islice(reader, 8))
    else:
        batches = list(reader)[:6] + list(reader)[:2]
    return [[batch.sample_ids, ids_digest(batch)] for batch in batches]


def open_reader(dataset, arguments, rank, world_size):
    """A `Mixture` of the dataset's tasks if the arguments have weights, else a `Loader`."""
    arguments = arguments | {"split": "train", "rank": rank, "world_size": world_size}
    if "weights" not in arguments:
        return Loader(dataset, **arguments)
    weights = arguments.pop("weights")
    if all(key.isdigit() for key in weights):
        weights = {int(step): stage for step, stage in weights.items()}
    tasks = {"chats": ["Sums", "Words"], "photos": "Photos", "books": "Books"}
    sources = {name: Dataset(dataset, split="train", tasks=own) for name, own in tasks.items()}
    return Mixture(sources, weights, **arguments)


def following(dataset, case):
    """For each rank, the batches that come after the state of a case."""
    ranks = []
    with partitions_of(case.get("partition_samples")):
        for rank in range(case["world_size"]):
            reader = open_reader(dataset, case["arguments"], rank, case["world_size"])
            reader.load_state_dict(case["state"], **case.get("load_arguments", {}))
            if isinstance(reader, Mixture):
                lines = [describe(batch, False) for batch in islice(reader, MIXTURE_BATCHES)]
            else:
                lines = [describe(batch) for batch in reader]
                lines += [describe(batch) for batch in reader][:NEXT_EPOCH_BATCHES]
            ranks.append(lines)
    return ranks


def with_workers(dataset, arguments):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = open_reader(dataset, arguments, rank=1, world_size=2)
    return loader, StatefulDataLoader(loader, batch_size=None, num_workers=2)


def following_with_workers(dataset, case):
    loader, batches = with_workers(dataset, case["arguments"])
    batches.load_state_dict(case["state"])
    epochs = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([describe(batch) for batch in batches])
    return epochs


def bagel_samples(dataset, arguments, data_status, count):
    def to_tensor(image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

    stream = BagelDataset(dataset, transform=to_tensor, data_status=data_status, **arguments)
    return [sample["data_indexes"] for sample in islice(stream, count)]


# The states. `runs` are the (world size, batches a rank) that led to a state, each resumed from
# the one before. `saved_with` are the arguments of those runs that differ from the resumed one's.

ORDER = {"seed": 3, "pool_bytes": 60_000}
BUDGET = ORDER | {"token_budget": 512}
BY_COUNT = ORDER | {"batch_size": 7}
MIXED = BUDGET | {"weights": {"chats": 3, "photos/t2i": 1, "books/text": 1}, "window": 128}
VIEWS = {"photos/t2i": 3, "photos/i2t": 1, "photos/chat_mm": 2, "books/chat_text": 1}
SCHEDULE = {"0": {"chats": 3, "books/text": 1}, "20": {"chats": 1, "photos/t2i": 2}}


def case(arguments, runs=((2, 5),), world_size=2, **more):
    return {"arguments": arguments, "runs": runs, "world_size": world_size, **more}


CASES = {
    "loader_batch_size": case(BY_COUNT | {"accumulate": 2}, [(2, 4)]),
    "loader_unshuffled": case(BUDGET | {"shuffle": False}),
    "loader_global_batches": case(BUDGET | {"global_batches": 6}, [(2, 6)], 3),
    "loader_inside_update": case(BUDGET | {"global_batches": 6}, [(2, 4)]),
    "loader_inside_update_resized": case(BUDGET | {"global_batches": 6}, [(2, 4)], 3),
    "loader_partitions": case(BUDGET, [(2, 9)], partition_samples=50),
    "loader_partitions_resized": case(BY_COUNT, [(2, 6), (3, 1)], partition_samples=50),
    "loader_partitions_global_batches": case(
        BUDGET | {"global_batches": 4}, [(2, 8)], 4, partition_samples=70
    ),
    "loader_buckets": case(BUDGET | {"buckets": [64, 128, 256, 512]}),
    "loader_pack_balance": case(BUDGET | {"pack": True, "balance": True}),
    "loader_pack_by_count": case(BY_COUNT | {"pack": True}),
    "loader_padded_balance": case(BUDGET | {"balance": True}),
    "loader_tail_drop": case(BY_COUNT | {"tail": "drop", "accumulate": 2}, [(3, 2)], 3),
    "loader_tail_repeat": case(BY_COUNT | {"tail": "repeat", "accumulate": 2}, [(3, 2)], 3),
    "loader_before_append": case(BUDGET, before_append=True),
    "loader_before_append_resized": case(BUDGET, world_size=3, before_append=True),
    "loader_one_resize": case(BUDGET, [(3, 3), (2, 3)]),
    "loader_two_resizes": case(BUDGET, [(3, 2), (1, 5), (2, 2)]),
    "loader_third_resize": case(BUDGET, [(3, 2), (1, 5), (2, 2)], 3),
    "mixture_accumulate": case(MIXED | {"accumulate": 2}),
    "mixture_global_batches": case(MIXED | {"global_batches": 6}, [(2, 6)], 3),
    "mixture_inside_update": case(MIXED | {"global_batches": 6}, [(2, 4)]),
    "mixture_inside_update_resized": case(MIXED | {"global_batches": 6}, [(2, 4)], 1),
    "mixture_schedule": case(MIXED | {"weights": SCHEDULE}),
    "mixture_ramp": case(MIXED | {"weights": SCHEDULE, "ramp": True}),
    "mixture_weigh_tokens": case(MIXED | {"weigh": "tokens", "pack": True}),
    "mixture_buckets": case(MIXED | {"buckets": [128, 256, 512]}),
    "mixture_max_epochs": case(MIXED | {"max_epochs": 1, "accumulate": 2}, [(3, 4)], 3),
    "mixture_views": case(MIXED | {"weights": VIEWS, "caption_dropout": 0.4}),
    "mixture_reweighted": case(
        MIXED | {"weights": {"chats": 1, "photos/i2t": 2, "books/text": 2}},
        saved_with={"weights": MIXED["weights"]},
        load_arguments={"reweight": True},
    ),
    "mixture_after_reweighting": case(
        MIXED | {"weights": {"chats": 1, "photos/i2t": 2}},
        [(2, 5), (2, 4)],
        saved_with={"weights": MIXED["weights"]},
    ),
    "mixture_before_append": case(MIXED, before_append=True),
    "mixture_before_append_resized": case(MIXED, world_size=3, before_append=True),
    "mixture_one_resize": case(MIXED, [(3, 4), (2, 3)]),
    "mixture_two_resizes": case(MIXED, [(3, 4), (1, 5), (2, 3)]),
}


def saved_state(dataset, case):
    """Only the first of a case's runs has the arguments of `saved_with`."""
    state = None
    with partitions_of(case.get("partition_samples")):
        for world_size, count in case["runs"]:
            changed = case.get("saved_with", {})
            arguments = case["arguments"] | (changed if state is None else {})
            reader = open_reader(dataset, arguments, 0, world_size)
            if state is not None:
                reader.load_state_dict(state, **({"reweight": True} if changed else {}))
            states = [reader.state_dict() for _ in islice(reader, count)]
            state = states[-1]
    return json.loads(json.dumps(state))


# Writing. Builds run in a scratch folder, by relative paths, so that no machine's path is stored.


def write_json(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value, indent=1) + "\n")


def write_tables(folder, name, tables):
    for task, rows in tables.items():
        write_parquet(Path(folder, task, f"{name}.parquet"), rows)


def freeze_small():
    mazes = [thinkmorph_row(n, problem_image_0=cell(picture(32, 32, n))) for n in range(12)]
    mazes = [row | {"reasoning_image_0": cell(picture(64, 32))} for row in mazes]
    pairs = [{"prompt": f"pick {n}", "chosen": "this", "rejected": "not that"} for n in range(3)]
    tables = {
        "Mazes": [*mazes, mazes[0] | {"answer": ""}],
        "Pairs": pairs,
        "Photos": [{"image": cell(picture(32, 32, n)), "caption": ["a", "b"]} for n in range(4)],
        "Books": [{"text": f"chapter {n} " * 20} for n in range(4)],
    }
    write_tables("rows", "train", tables)
    build("rows", "dataset", *FLAGS)
    # Its partial shards are files of their own, as large ones are. Those of `piles` are packed.
    with mock.patch("wds_build.run.shards.MAX_MEMORY_BYTES", 0):
        build("rows", "unfinished", *FLAGS, "--part", "0/2")
    found = {"samples": contents("dataset"), "states": {}, "batches": {}}
    resumed = small_readers("dataset", rank=0, world_size=1)
    for name, reader in small_readers("dataset", rank=1, world_size=2).items():
        (found["states"][name],) = [reader.state_dict() for _ in islice(reader, 1)]
        resumed[name].load_state_dict(found["states"][name])
        found["batches"][name] = small_following(resumed[name])
    write_json("expected.json", found)


def tiny_tables(first, count):
    """Rows of four tasks, numbered from `first`: `count` chats of each of two, and fewer others."""
    numbers = range(first, first + count)

    def photo(n):
        return {"image": cell(picture(32, 32, n % 2)), "caption": [f"shade {n}", f"a tint of {n}"]}

    return {
        "Sums": [{"question": f"{n}" + " + 1" * (n * 7 % 23), "answer": f"{n}"} for n in numbers],
        "Words": [{"question": f"say {n}", "answer": "so " * (1 + n * 5 % 31)} for n in numbers],
        "Photos": [photo(n) for n in numbers[::3]],
        "Books": [{"text": f"page {n} " * (3 + n * 11 % 37)} for n in numbers[::4]],
    }


def freeze_piles():
    write_tables("piles/rows", "train", tiny_tables(0, 8))
    build("piles/rows", "piles/unfinished", *FLAGS, "--part", "0/2")
    whole = build("piles/rows", "whole", *FLAGS)
    write_json("piles/expected.json", {"samples": contents(whole), "shards": shard_names(whole)})


def freeze_appended():
    dataset, before = "appended/dataset", "before"
    write_tables("first", "first", tiny_tables(0, 60))
    write_tables("second", "second", tiny_tables(60, 20))
    write_tables("appended/further_rows", "third", tiny_tables(80, 6))
    with index_chunks_of(30):
        build("first", dataset, *APPEND_FLAGS)
        shutil.copytree(dataset, before)
        build("second", dataset, *APPEND_FLAGS, "--append")
    further = shutil.copytree(dataset, "further")
    build("appended/further_rows", further, *APPEND_FLAGS, "--append")
    samples = contents(dataset)
    added = {key: value for key, value in contents(further).items() if key not in samples}
    expected = {
        "samples": samples,
        "further_samples": added,
        "further_shards": shard_names(further),
    }
    write_json("appended/expected.json", expected)

    for name, own in CASES.items():
        own = own | {"state": saved_state(before if own.get("before_append") else dataset, own)}
        write_json(f"appended/states/{name}.json", own | {"batches": following(dataset, own)})

    _, batches = with_workers(dataset, BUDGET)
    states = [json.loads(json.dumps(batches.state_dict())) for _ in batches]
    own = {"arguments": BUDGET, "state": states[4]}
    write_json("appended/workers.json", own | {"batches": following_with_workers(dataset, own)})

    arguments = {"split": "train", "tasks": ["Sums"], "seed": 5, "local_rank": 1, "world_size": 2}
    status = {0: bagel_samples(dataset, arguments, None, 9)[-1]["data_indexes"]}
    ids = [sample["sample_id"] for sample in bagel_samples(dataset, arguments, status, 40)]
    write_json("appended/bagel.json", {"arguments": arguments, "data_status": status, "ids": ids})


def freeze_model(name, family, image_token):
    """Chats in a Jinja template, for a tiny checkpoint. With an image token, most have images."""
    from tests.models import families

    template = TEMPLATE.replace("IMAGE", image_token or "")
    Path("checkpoint").mkdir()
    with mock.patch.object(families, "chat_template", return_value=template):
        families.write_checkpoint(family, Path("checkpoint"))
    rows = []
    for n, sizes in enumerate([[(40, 12)], [], [(12, 30), (30, 9)]]):
        images = [cell(picture(*size, seed=n)) for size in sizes if image_token]
        turns = [("user", "<image>" * len(images) + f"What is {n}?"), ("assistant", f"It is {n}.")]
        turns += [("user", "Sure?"), ("assistant", "Yes.")] * (n % 2)
        messages = [{"role": role, "content": text} for role, text in turns]
        rows.append({"messages": messages} | ({"images": images} if image_token else {}))
    write_tables(f"{name}/rows", "train", {"Chats": rows})
    dataset = build(f"{name}/rows", f"{name}/dataset", model="checkpoint")
    write_json(f"{name}/expected.json", {"samples": contents(dataset)})
    np.savez_compressed(f"{name}/inputs.npz", **model_inputs(dataset))


#: The entries of a version's folder, and what writes them.
EXAMPLES = {
    ("dataset", "rows", "unfinished", "expected.json"): freeze_small,
    ("piles",): freeze_piles,
    ("appended",): freeze_appended,
    ("jinja",): lambda: freeze_model("jinja", "idefics3", None),
    ("tiles",): lambda: freeze_model("tiles", "smolvlm", "<image>"),
}


def freeze(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for entries, write in EXAMPLES.items():
        if any((folder / entry).exists() for entry in entries):
            continue
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            write()
            for timings in list(Path().rglob("timings.json")):
                timings.unlink()
            for entry in entries:
                shutil.move(entry, folder / entry)


if __name__ == "__main__":
    freeze(Path(sys.argv[1]).resolve())
