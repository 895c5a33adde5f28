"""A stored sample's id, task and split in the dataset that it is rewritten to."""

import argparse
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wds_build.pipeline.identity import column_group, sample_id, split_score
from wds_build.pipeline.splits import SplitRule, SplitSettings
from wds_build.rewrite.datasets import given_splits
from wds_build.rewrite.shards import StoredRow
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
    if not given_splits(flags):
        return origin
    group = origin.group
    if new.group_by and new.group_by != old.group_by:
        group = column_group(columns, new.group_by)
    score = split_score(group, new.split_seed)
    split = held_out(row, old, flags) or new.by_score(score)
    return replace(origin, split=split, group=group, split_score=score)


def held_out(row: StoredRow, old: SplitSettings, flags: argparse.Namespace) -> str | None:
    """The held-out split that a sample gets by a name, a flag or its format, and not by score."""
    sample = row.sample
    if flags.split or sample.split == "train":
        return None if flags.split in (None, "train") else str(flags.split)
    # Layout 1 did not mark such samples.
    is_fixed = sample.details.get("held_out") or (
        old.split_rule == SplitRule.FIRST_WORD
        and (
            sample.split != old.by_score(sample.split_score)
            or sample.split == old.held_out(sample.record["file"])
        )
    )
    return sample.split if is_fixed else None
