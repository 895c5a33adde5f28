"""Write samples as JSONL, with their images beside it.

`-o FOLDER` writes FOLDER/samples.jsonl and FOLDER/images/; `-o NAME.jsonl` writes that file and
NAME-images/. Images are those stored, and those that --decoder makes of their codes.

The other formats write chats, as FOLDER/train.jsonl and the like: `chats` for TRL, `sharegpt` for
LLaMA-Factory, and `weighted`, which can hold every mask, for wds-build.
"""

import argparse
import hashlib
import io
import json
import shlex
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO

import numpy as np

from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import SPLITS
from wds_load.format.sample import Sample, extension_of
from wds_load.format.spans import Ints
from wds_load.inspect.chat_rows import Row, chat_rows, has_masked_answer
from wds_load.inspect.rendering import choose_decoder, encoded, identity_fields, sequence_fields
from wds_load.inspect.target import Inspected, add_decoder_flag, add_selection_flags, open_target
from wds_load.storage import Store, open_parent, open_store
from wds_load.terminal import Answer, counted, emit, positive

EXAMPLES = (
    "export cot -o exported --count 100",
    "export cot -o validation.jsonl --split validation --codes",
    "export sft -o chats --format chats",
)

# A trainer takes one kind of row at a time.
_SUFFIXES = {"pair": "-pairs", "prompt": "-prompts"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", "-o", required=True, metavar="PATH", help="a folder, or a name in .jsonl")
    forms = ("tokens", "chats", "sharegpt", "weighted")
    add("--format", choices=forms, default="tokens", help="what a line holds (default: tokens)")
    add("--count", "-n", type=positive, metavar="N", help="only the first N (default: all)")
    add("--codes", action="store_true", help="also write each image's unpacked codes as .npy")
    add_decoder_flag(parser)
    add_selection_flags(parser)


def run(flags: argparse.Namespace) -> None:
    target = open_target(flags.dataset)
    selection = target.select(flags)
    count = min(flags.count or len(selection), len(selection))
    export = _export_tokens if flags.format == "tokens" else _export_chats
    export(target, selection.rows_at(np.arange(count)), flags)


def _refuse_to_replace(store: Store, names: Iterable[str]) -> None:
    if taken := next(filter(store.exists, names), None):
        raise DatasetError(f"{store.describe(taken)} exists: remove it, or choose another --output")


def _write_lines(store: Store, lines: Iterable[tuple[str, Row]]) -> Counter[str]:
    """Write each line to the file of the name before it, and count the lines of each.

    The files are stored last and whole, so one that exists names no image that is missing.
    """
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        for name, line in lines:
            if name not in files:
                files[name] = stack.enter_context(tempfile.TemporaryFile())
            files[name].write(json.dumps(line).encode() + b"\n")
            counts[name] += 1
        for name, file in files.items():
            store.write(name, file)
    return counts


def _export_tokens(target: Inspected, rows: Ints, flags: argparse.Namespace) -> None:
    decoder = choose_decoder(flags.decoder, target.manifest)
    if flags.output.endswith(".jsonl"):
        store, name = open_parent(flags.output)
        folder = name.removesuffix(".jsonl") + "-images"
    else:
        store = open_store(flags.output)
        name = "samples.jsonl"
        folder = "images"
    _refuse_to_replace(store, [name])
    counts = {"samples": len(rows), "images": 0, "images_without_pixels": 0}

    def write(path: str, data: bytes) -> str:
        store.write(path, data)
        return path

    def write_sequence(sample: Sample, stem: str) -> Answer:
        """Store a sequence's images, and return its fields with their relative paths."""
        fields = sequence_fields(sample)
        for number, image in enumerate(fields["images"]):
            path = f"{stem}-{number}"
            stored = decoded = codes = None
            if sample.image_bytes:
                file = sample.image_bytes[number]
                stored = write(f"{path}.{extension_of(file) or 'bin'}", file)
            if decoder:
                file = encoded(decoder.stored_picture(sample, number), "PNG")
                decoded = write(f"{path}-decoded.png" if stored else f"{path}.png", file)
            if flags.codes and sample.code_spec.position_bytes:
                codes = write(f"{path}.npy", _unpacked_codes(sample, number))
            image |= {"decoded_file": decoded, "file": stored or decoded, "codes_file": codes}
            counts["images" if stored or decoded else "images_without_pixels"] += 1
        return fields

    def line_of(sample: Sample) -> Row:
        # A file's name holds only the id, which is checked to be hexadecimal.
        stem = f"{folder}/{sample.sample_id}"
        line = identity_fields(sample) | write_sequence(sample, stem)
        line["rejected"] = sample.rejected and write_sequence(sample.rejected, f"{stem}-rejected")
        return line

    _write_lines(store, ((name, line_of(sample)) for sample in target.samples(rows)))
    emit(flags, {"file": store.describe(name), **counts}, _token_lines)


def _unpacked_codes(sample: Sample, number: int) -> bytes:
    """An image's codes as a `.npy` file."""
    span = sample.images[number].code_span
    buffer = io.BytesIO()
    np.save(buffer, sample.code_spec.unpack(sample.visual_codes_packed[span.start : span.end]))
    return buffer.getvalue()


def _token_lines(answer: Answer) -> Iterator[str]:
    counts = f"{counted(answer['samples'], 'sample')} and {counted(answer['images'], 'image')}"
    yield f"wrote {answer['file']}: {counts}"
    if missing := answer["images_without_pixels"]:
        yield (
            f"{counted(missing, 'image')} had only codes that cannot be decoded here: "
            "--decoder makes pictures of those, and --codes writes them as they are"
        )


def _export_chats(target: Inspected, rows: Ints, flags: argparse.Namespace) -> None:
    """Write a file for each split and kind of row, so that no trainer learns a held-out one."""
    if flags.output.endswith(".jsonl") or flags.codes or flags.decoder:
        raise UsageError(f"--format {flags.format} takes a folder, and no --codes or --decoder")
    store = open_store(flags.output)
    names = [f"{split}{suffix}.jsonl" for split in SPLITS for suffix in ("", *_SUFFIXES.values())]
    _refuse_to_replace(store, [*names, "dataset_info.json"])
    form = flags.format
    # TRL goes by the first row's columns, so all rows need the same form, and `images` if any do.
    if form == "chats" and any(map(has_masked_answer, target.samples(rows))):
        form = "completions"
    no_images: Row = {"images": []} if target.catalog.counts.column("images", rows).any() else {}
    columns: dict[str, set[str]] = defaultdict(set)
    kept: set[str] = set()

    def lines() -> Iterator[tuple[str, Row]]:
        for sample in target.samples(rows):
            name = f"{sample.split}{_SUFFIXES.get(sample.kind, '')}.jsonl"
            origin = {key: sample.source[key] for key in ("id", "pid") if key in sample.source}
            for chat in chat_rows(sample, form, _store_images(store, sample)):
                row = no_images | chat | {"task": sample.task} | origin
                # TRL would train on a column `messages` in place of the prompt and the completion.
                own_columns = _kept_columns(sample, {"messages": None} | row)
                columns[name].update(row)
                kept.update(own_columns)
                yield name, row | own_columns

    written = _write_lines(store, lines())
    build_flags = None
    if form == "sharegpt":
        listed = {name.removesuffix(".jsonl"): _listing(name, columns[name]) for name in written}
        store.write("dataset_info.json", json.dumps(listed, indent=1).encode())
    elif written.total() == len(rows):
        # With `--ignore`, a column such as `choices` is only kept, and not read into the chat.
        words = [word for key in sorted(kept) for word in ("--keep-column", key, "--ignore", key)]
        build_flags = shlex.join(["--task-column", "task", *words])
    answer = {"files": [*map(store.describe, written)], "form": form, "build_flags": build_flags}
    emit(flags, answer | {"samples": len(rows), "rows": written.total()}, _chat_lines)


def _store_images(store: Store, sample: Sample) -> list[str]:
    """Write its images, those of a pair's prompt once, and return their paths."""
    files = list(sample.image_bytes)
    if sample.rejected:
        files += sample.rejected.image_bytes[len(sample.prefix().images) :]
    paths = []
    for file in files:
        path = f"images/{hashlib.sha256(file).hexdigest()[:32]}.{extension_of(file) or 'bin'}"
        store.write(path, file)
        paths.append(path)
    return paths


def _listing(name: str, columns: set[str]) -> Row:
    """A file's entry in LLaMA-Factory's `dataset_info.json`."""
    named = {
        key: key for key in ("chosen", "rejected", "tools", "images", "videos") if key in columns
    }
    return {
        "file_name": name,
        "formatting": "sharegpt",
        "ranking": "chosen" in columns,
        "columns": {"messages": "conversations", **named},
    }


def _kept_columns(sample: Sample, row: Row) -> Row:
    """One whose name the row has for something else gets a prefix."""
    return {
        name if str(row.get(name, value)) == str(value) else f"kept_{name}": value
        for name, value in sample.columns.items()
    }


def _chat_lines(answer: Answer) -> Iterator[str]:
    yield f"wrote {', '.join(answer['files'])}: {counted(answer['samples'], 'sample')}"
    if answer["form"] == "completions":
        rows = counted(answer["rows"], "row")
        yield f"some answers have no loss, so each learnt one is a prompt's completion: {rows}"
    if flags := answer["build_flags"]:
        yield f"to build them again, give the same model and layout, and {flags}"
