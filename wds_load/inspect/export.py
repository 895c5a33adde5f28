"""Write samples as JSONL, with their images beside it.

`-o FOLDER` writes FOLDER/samples.jsonl and FOLDER/images/; `-o NAME.jsonl` writes that file and
NAME-images/. Images are those stored, or those decoded from built-in codes.
"""

import argparse
import io
import json
import tempfile
from collections.abc import Iterator

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.manifest import Manifest
from wds_load.format.sample import Sample
from wds_load.inspect.fields import identity_fields, sequence_fields
from wds_load.inspect.output import Answer, emit
from wds_load.inspect.target import add_selection_flags, open_target
from wds_load.inspect.thumbnails import image_file
from wds_load.storage import Store, open_parent, open_store
from wds_load.terminal import Progress, counted, positive

EXAMPLES = (
    "export cot -o exported --count 100",
    "export cot -o validation.jsonl --split validation --codes",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", "-o", required=True, metavar="PATH", help="a folder, or a name in .jsonl")
    add("--count", "-n", type=positive, metavar="N", help="only the first N (default: all)")
    add("--codes", action="store_true", help="also write each image's unpacked codes as .npy")
    add_selection_flags(parser)


def run(flags: argparse.Namespace) -> None:
    target = open_target(flags.dataset)
    selection = target.select(flags)
    rows = selection.rows_at(np.arange(min(flags.count or len(selection), len(selection))))
    if flags.output.endswith(".jsonl"):
        store, name = open_parent(flags.output)
        folder = name.removesuffix(".jsonl") + "-images"
    else:
        store, name, folder = open_store(flags.output), "samples.jsonl", "images"
    if store.exists(name):
        raise DatasetError(f"{store.describe(name)} exists: remove it, or choose another --output")

    writer = _Writer(store, target.manifest, flags.codes)
    # The list is stored last and whole, so one that exists names no image that is missing.
    with tempfile.TemporaryFile() as lines, Progress(len(rows), "samples") as progress:
        for done, sample in enumerate(target.samples(rows), 1):
            # A file's name holds only the id, which is checked to be hexadecimal.
            stem = f"{folder}/{sample.sample_id}"
            line = identity_fields(sample) | writer.sequence(sample, stem) | {"rejected": None}
            if sample.rejected is not None:
                line["rejected"] = writer.sequence(sample.rejected, f"{stem}-rejected")
            lines.write(json.dumps(line).encode() + b"\n")
            progress.update(done)
        store.write(name, lines)
    counts = {"images": writer.written, "images_without_pixels": writer.unwritten}
    emit(flags, {"file": store.describe(name), "samples": len(rows), **counts}, _lines)


class _Writer:
    def __init__(self, store: Store, manifest: Manifest | None, codes: bool) -> None:
        self._store, self._manifest, self._codes = store, manifest, codes
        self.written = self.unwritten = 0

    def sequence(self, sample: Sample, stem: str) -> Answer:
        """Store its images. In its fields, they have paths relative to the JSONL file."""
        fields, spec = sequence_fields(sample), sample.code_spec
        for number, image in enumerate(fields["images"]):
            image["file"] = image["codes_file"] = None
            if file := image_file(sample, number, self._manifest):
                image["file"] = f"{stem}-{number}.{file[0]}"
                self._store.write(image["file"], file[1])
                self.written += 1
            else:
                self.unwritten += 1
            if self._codes and spec.position_bytes:
                buffer, image["codes_file"] = io.BytesIO(), f"{stem}-{number}.npy"
                np.save(buffer, spec.unpack(sample.visual_codes_packed[slice(*image["code_span"])]))
                self._store.write(image["codes_file"], buffer.getvalue())
        return fields


def _lines(answer: Answer) -> Iterator[str]:
    counts = f"{counted(answer['samples'], 'sample')} and {counted(answer['images'], 'image')}"
    yield f"wrote {answer['file']}: {counts}"
    if missing := answer["images_without_pixels"]:
        yield (
            f"{counted(missing, 'image')} had only codes that cannot be decoded here: "
            "--codes writes those, and a build with --keep-images stores the pictures"
        )
