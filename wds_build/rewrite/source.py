"""Built datasets as a `Source`: each stored sample as a draft, under its own id and provenance."""

import argparse
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from wds_build.containers.cells import Row
from wds_build.containers.survey import Survey
from wds_build.model.model import Earlier, Model
from wds_build.notices import Notice
from wds_build.rewrite.choice import filter_of
from wds_build.rewrite.datasets import Old, first_with_images, inherited
from wds_build.rewrite.model import Images, choose_images, choose_mode, rewrite_model
from wds_build.rewrite.shards import Shards, StoredRow
from wds_build.rewrite.turns import as_codes, as_file, frames_as_files, trajectory_of
from wds_build.rows.joined import Joined
from wds_build.rows.source import Source
from wds_build.rows.source_settings import SourceSettings
from wds_build.rows.tidy import as_prompt
from wds_build.run.changes import spelling
from wds_build.sample_settings import from_flags, sample_settings
from wds_build.samples.draft import Draft, Drafter
from wds_build.samples.identity import SplitSettings, column_group, row_hash, sample_id, split_score
from wds_build.trajectory import BadRow, Trajectory
from wds_load.errors import UsageError
from wds_load.format.manifest import SourceFile
from wds_load.format.record import Origin, origin_of
from wds_load.storage import FileInfo

# The flags of rows that mean something for samples too. Any other must be as it was.
_FOR_SAMPLES = ("task", "prompts_only", "ignore", "format_code")
_CUT = Notice(
    "samples that an earlier build cut short",
    "they end where they did, with no end token: only their rows have the rest",
)


def open_rewrite(
    olds: Sequence[Old], given: argparse.Namespace, earlier: Earlier | None
) -> tuple[argparse.Namespace, "BuiltSource", Model]:
    """The flags with what they inherit, the source and the model."""
    rows = from_flags(SourceSettings, given)
    _check_row_flags(olds, rows)
    flags = inherited(olds, given)
    settings = replace(sample_settings(flags), vision=choose_mode(olds, given))
    images = choose_images(olds, given, settings)
    model = rewrite_model(olds, given, settings, images.vision, earlier)
    return flags, BuiltSource(olds, given, rows, images), model


class BuiltSource(Source):
    def __init__(
        self, olds: Sequence[Old], flags: argparse.Namespace, rows: SourceSettings, images: Images
    ) -> None:
        joined = Joined(rows.join)
        # With nothing to encode, a shard is quick work, and its pieces need not be joined again.
        self._shards = Shards(olds, flags, joined, whole=not any(images.anew))
        super().__init__(self._shards, replace(rows, format=None, join=(), keep_columns=()))
        self.joined, self.may_give_codes, self.cuts_blocks = joined, True, any(images.anew)
        self._olds, self._flags, self._images = olds, flags, images
        self._splits = [(old.splits, old.new_splits(flags)) for old in olds]
        # A model's own template may have another form for a video, with frames of another size.
        by_template = flags.template and images.vision.load is None
        self._forms = [
            as_file if anew else frames_as_files if by_template else as_codes
            for anew in images.anew
        ]
        self._shards.notices  # noqa: B018 (to refuse a wrong --join before anything is built)

    def recorded(self) -> dict[str, Any]:
        """How the rows were read stays on record, so that more of them can be appended."""
        flags, own = self._flags, super().recorded()
        for name in own.keys() - {"join"}:
            values = [old.manifest.settings.get(name) for old in self._olds]
            same = all(value == values[0] for value in values)
            stays = same and values[0] is not None and not (name in _FOR_SAMPLES[:2] and own[name])
            own[name] = values[0] if stays else own[name]
        if not any(self._images.anew):
            own["dtype"] = first_with_images(self._olds).manifest.settings.get("dtype")
        splits = [asdict(replace(new, layout_version=0)) for _, new in self._splits]
        return own | {
            "where": None if flags.where is None else _spelt(filter_of(flags.where)),
            "dedupe": flags.dedupe,
            "decontaminate": [other.manifest.fingerprint for other in self._shards.others] or None,
            "new_ids": flags.new_ids,
            "splits": splits if any(each != splits[0] for each in splits) else None,
        }

    def left_out(
        self, files: Sequence[SourceFile], built: int, before: Mapping[str, Any]
    ) -> dict[str, Any]:
        counts = Counter(self._shards.left_out([file.path for file in files]))
        counts["--limit"] = sum(file.rows for file in files) - built
        counts += Counter(before.get("left_out", {}))
        return {"left_out": dict(counts)} if counts else {}

    def survey(self, file: FileInfo) -> Survey:
        # A sample that lacks the column of `--group-by` is a bad row.
        columns = (new.group_by for _, new in self._splits if new.group_by)
        return replace(self._shards.survey(file), columns=tuple(columns))

    def task(self, file: FileInfo, row: Row | None = None) -> str:
        return self.settings.task or self._shards.task(file)

    def provenance(self, file: FileInfo, number: int, row: Row | BadRow) -> tuple[str, int]:
        assert isinstance(row, StoredRow)
        return row.sample.record["file"], row.sample.record["row"]

    def draft(
        self, file: FileInfo, number: int, row: Row, splits: SplitSettings, drafter: Drafter
    ) -> Draft:
        assert isinstance(row, StoredRow)
        sample, old, form = row.sample, self._olds[row.old], self._forms[row.old]
        while True:
            trajectory = trajectory_of(sample, old.manifest.layout["system_prompt"], form)
            if self.settings.prompts_only and sample.kind != "prompt":
                trajectory = as_prompt(trajectory)
            trajectory, notices = self.joined.add_to(trajectory, sample.sample_id)
            try:
                draft = drafter.draft(trajectory, self._origin(row, trajectory), sample)
                break
            except BadRow as error:
                can_shrink = self._images.can_encode and sample.image_bytes and form is not as_file
                if error.kind != "too long" or not can_shrink:
                    raise
                form = as_file
        notices += [_CUT] if any(side.truncated_tokens for side in sample.sequences) else []
        return replace(draft, notices=(*notices, *draft.notices), receipt=(number, row_hash(row)))

    def _origin(self, row: StoredRow, trajectory: Trajectory) -> Origin:
        origin, (old, new) = origin_of(row.sample), self._splits[row.old]
        own_id, task = origin.sample_id, self.settings.task or origin.task
        if task != origin.task and own_id == sample_id(origin.task, origin.file, origin.row):
            own_id = sample_id(task, origin.file, origin.row)
        if row.twins:
            own_id = hashlib.sha256(f"{own_id} {row.twins} ".encode() + origin.row_hash).hexdigest()
        origin = replace(origin, sample_id=own_id[:24], task=task)
        if new == old and not self._flags.split:
            return origin
        group = origin.group
        if new.group_by and new.group_by != old.group_by:
            group = column_group(trajectory.columns, new.group_by)
        score = split_score(group, new.split_seed)
        held_out = trajectory.split or _held_out(origin, old)
        held_out = new.held_out(origin.file) if self._flags.split else held_out
        return replace(
            origin, split=held_out or new.by_score(score), group=group, split_score=score
        )


def _held_out(origin: Origin, splits: SplitSettings) -> str | None:
    """The held-out split that a sample has by a name or a flag, and not by its score."""
    by_score = splits.by_score(origin.split_score)
    is_fixed = origin.split != by_score or splits.held_out(origin.file) == origin.split
    return origin.split if is_fixed and origin.split != "train" else None


def _check_row_flags(olds: Sequence[Old], rows: SourceSettings) -> None:
    for name, value in rows.recorded().items():
        differs = any(old.manifest.settings.get(name) != value for old in olds)
        if value and differs and name not in _FOR_SAMPLES:
            remedy = "add columns with --join" if name == "keep_columns" else "leave it out"
            raise UsageError(
                f"{spelling(name)} says how rows are read, and a built dataset has none: {remedy}, "
                "or build from the rows again"
            )


def _spelt(value: Any) -> Any:
    """A filter as JSON that is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(_spelt, value), key=repr)
    if isinstance(value, list | tuple | range):
        return [*map(_spelt, value)]
    return value.tolist() if hasattr(value, "tolist") else value
