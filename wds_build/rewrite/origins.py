"""A stored sample's id, task and split in the dataset that it is rewritten to."""

import argparse
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wds_build.rewrite.shards import StoredRow
from wds_build.samples.identity import SplitSettings, column_group, sample_id, split_score
from wds_load.format.record import Origin, origin_of


def new_origin(
    row: StoredRow,
    columns: Mapping[str, Any],
    old: SplitSettings,
    new: SplitSettings,
    flags: argparse.Namespace,
) -> Origin:
    origin = origin_of(row.sample)
    if flags.task:
        derived = origin.sample_id == sample_id(origin.task, origin.file, origin.row)
        own_id = sample_id(flags.task, origin.file, origin.row) if derived else origin.sample_id
        origin = replace(origin, sample_id=own_id, task=flags.task)
    if row.twins:
        digest = hashlib.sha256(f"{origin.sample_id} {row.twins} ".encode() + origin.row_hash)
        origin = replace(origin, sample_id=digest.hexdigest()[:24])
    if new == old and not flags.split:
        return origin
    group = origin.group
    if new.group_by and new.group_by != old.group_by:
        group = column_group(columns, new.group_by)
    score = split_score(group, new.split_seed)
    held_out = new.held_out(origin.file) if flags.split else _held_out(row, origin, old)
    return replace(origin, split=held_out or new.by_score(score), group=group, split_score=score)


def _held_out(row: StoredRow, origin: Origin, splits: SplitSettings) -> str | None:
    """The held-out split that a sample has by a name, a flag or its format, and not by score."""
    is_fixed = origin.split != "train" and (
        origin.split != splits.by_score(origin.split_score)
        or origin.split == splits.held_out(origin.file)
        or row.sample.details.get("held_out")
    )
    return origin.split if is_fixed else None
