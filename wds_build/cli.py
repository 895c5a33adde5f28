"""`wds-build`."""

import argparse
import dataclasses
import os
from collections.abc import Sequence

from wds_build.draft import Draft, Drafter
from wds_build.finalize import finalize
from wds_build.identity import identify
from wds_build.model import open_model
from wds_build.pipeline import make_samples
from wds_build.settings import add_sample_flags, sample_settings
from wds_build.shard_writer import ShardWriter
from wds_build.sources.rows import Row
from wds_build.sources.settings import add_source_flags, source_settings
from wds_build.sources.source import Source
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, open_store
from wds_load.terminal import parse_size, positive, run_command


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="wds-build")
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("--model", required=True)
    parser.add_argument("--encoder")
    parser.add_argument("--shard-size", type=parse_size, default="256MB")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--patch-budget", type=positive, default=4096)
    parser.add_argument("--workers", type=positive, default=os.cpu_count())
    add_source_flags(parser)
    add_sample_flags(parser)
    flags = parser.parse_args(arguments)
    return run_command(parser.prog, lambda: _build(flags))


def _build(flags: argparse.Namespace) -> None:
    settings, store = sample_settings(flags), open_store(flags.out)
    if store.list():
        raise DatasetError(f"{store.url} is not empty")
    source = Source(flags.source, source_settings(flags))
    model = open_model(flags.model, settings, flags.encoder)
    encoder = model.vision.load(flags.device, flags.dtype) if model.vision.load else None
    drafter, writer = Drafter(model, settings), ShardWriter(store, flags.shard_size)

    def prepare(item: tuple[FileInfo, int, Row | BadRow]) -> Draft:
        file, number, row = item
        try:
            if isinstance(row, BadRow):
                raise row
            trajectory = source.trajectory(file, row)
            return drafter.draft(trajectory, identify(file.path, number, row, trajectory))
        except BadRow as error:
            raise DatasetError(f"{file.path}, row {number}: {error}") from None

    rows = (
        (file, number, row)
        for file in source.files
        for number, row in enumerate(source.rows(file, source.survey(file).blocks))
    )
    for sample in make_samples(
        rows, prepare, drafter, encoder, workers=flags.workers, patch_budget=flags.patch_budget
    ):
        writer.add(sample)
    recorded = dataclasses.asdict(settings) | source.settings.recorded()
    del recorded["layout"]
    finalize(store, writer.finish(), model, settings.layout, recorded)
