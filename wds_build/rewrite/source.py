"""Built datasets as a `BuildSource`: each shard is a file, whose rows are its chosen samples.

A sample keeps its id and provenance. If no option changes its tokens, it is not laid out again.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import msgpack
import numpy as np

from wds_build.config import BuildConfig
from wds_build.model import Model
from wds_build.notices import Notice
from wds_build.options import Affects
from wds_build.pipeline.identity import (
    Receipt,
    answer_id,
    column_group,
    row_hash,
    sample_id,
    split_score,
)
from wds_build.pipeline.sample_builder import DraftSample, PendingSample, SampleBuilder
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.cells import Row
from wds_build.readers.file_reader import BlockCutter, Scan
from wds_build.rewrite.choice import Choice, where_filter
from wds_build.rewrite.content import ImageForm, trajectory_of
from wds_build.rewrite.datasets import BuiltDataset, first_with_images
from wds_build.rewrite.model import ImagePlan, inherit, open_rewrite_model
from wds_build.rewrite.naming import joined_rows, refuse_join_by_places
from wds_build.rows.kept_columns import Joined
from wds_build.rows.normalise import as_prompt
from wds_build.run.job import Job
from wds_build.trajectory import BadRow, RejectKind, Trajectory
from wds_load.format.manifest import SourceFile
from wds_load.format.progress import Block, NoticeCount, SavedScan, Unit
from wds_load.format.record import Origin, origin_of
from wds_load.format.sample import Sample
from wds_load.layout.settings import LayoutSettings
from wds_load.reading.samples import read_samples
from wds_load.storage import FileInfo, Store

_CUT_SHORT = Notice(
    "samples that an earlier build cut short",
    "they end where they did, with no end token: only their rows have the rest",
)
_UNUSED_JOINED_ROWS = Notice("joined rows that name no sample", "they are not used")


def open_rewrite(
    config: BuildConfig, inputs: Sequence[BuiltDataset], out: Store, tokenizer: str | None
) -> Job:
    """The job that makes OUT of those datasets. Its config has what it inherits from them."""
    config = inherit(config, inputs)
    model, images = open_rewrite_model(config, inputs, tokenizer)
    base = BuiltDataset.find(out) if config.append else None
    return Job(config, DatasetSource(config, inputs, model, images, base), model, out, inputs)


class StoredRow(dict[str, object]):
    """A stored sample as a row. Its only cell is its id, which is what the row's hash covers."""

    def __init__(self, sample: Sample, rewriter: "_Rewriter", new_id: str | None) -> None:
        super().__init__(id=sample.sample_id)
        self.sample = sample
        self.rewriter = rewriter
        #: Its id from now on, if another sample has its own.
        self.new_id = new_id


class DatasetSource:
    """`run.job.BuildSource` describes the methods. Samples that are left out are in no unit.

    `base` is the dataset that is appended to.
    """

    may_give_codes = True
    # Its files are described from the index, in memory.
    concurrency = 1

    def __init__(
        self,
        config: BuildConfig,
        inputs: Sequence[BuiltDataset],
        model: Model,
        images: ImagePlan,
        base: BuiltDataset | None,
    ) -> None:
        self._base = base
        self._config = config
        self._inputs = inputs
        self._images = images
        # With nothing to encode, a shard is quick work, and need not be cut up and joined again.
        self.cuts_blocks = any(images.encode_again)
        self._joined = Joined(config.join, config.join_on)
        self._rewriters = [
            _Rewriter(config, dataset, model, self._joined, encode_again, images.can_encode)
            for dataset, encode_again in zip(inputs, images.encode_again, strict=True)
        ]
        self.choice = Choice(
            config, inputs, base, self._joined, [r.split_of for r in self._rewriters]
        )
        self._catalog = self.choice.catalog
        # A file is named for its shard's content, with a `+` for each equal shard before it.
        self.files: list[FileInfo] = []
        copies: Counter[str] = Counter()
        for shard in self._catalog.shards:
            name = f"shard-{shard.tar.sha256[:20]}"
            self.files.append(FileInfo(f"{name}{'+' * copies[name]}.tar", shard.tar.size))
            copies[name] += 1
        self._shard_numbers = {file.path: number for number, file in enumerate(self.files)}

    def size(self, path: str) -> int:
        return self.files[self._shard_numbers[path]].size

    def etag(self, path: str) -> str:
        return path

    def scan(self, file: FileInfo) -> Scan:
        shard = self._shard_numbers[file.path]
        sizes = self._catalog.counts.column("size", self.choice.kept_rows(shard)).tolist()
        cutter = BlockCutter()
        if self.cuts_blocks:
            for size in sizes:
                cutter.add_next(size)
        elif sizes:
            cutter.add(0, sum(sizes), rows=len(sizes))
        digest = hashlib.sha256(file.path.encode() + self.choice.kept_mask(shard).tobytes())
        # The column of `--group-by` counts as present. A sample that lacks it is a bad row.
        group_columns = (rewriter.splits.group_by for rewriter in self._rewriters)
        columns = tuple(filter(None, group_columns))
        return Scan(columns, cutter.blocks(), digest.hexdigest()[:32], "shard")

    def saved_scans(self, units: Sequence[Unit]) -> tuple[SavedScan, ...]:
        if not self.choice.needs_pass:
            return ()
        return tuple(
            SavedScan(file.path, file.size, "", (), (), "", "shard", {}, self.choice.save(shard))
            for shard, file in enumerate(self.files)
        )

    def recall(self, saved: Sequence[SavedScan]) -> None:
        left_out = {each.path: each.left_out for each in saved}
        if left_out.keys() == self._shard_numbers.keys():
            self.choice.saved = [left_out[file.path] for file in self.files]

    def check_columns(self) -> None:
        for file in self._joined.new_with_plain_ids(self._config):
            refuse_join_by_places(self._catalog, file)
        self.notices  # noqa: B018 (to refuse a wrong --join before anything is built)

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        shard = self._shard_numbers[file.path]
        rewriter = self._rewriters[self.choice.dataset_of[shard]]
        end = blocks[-1].first_row + blocks[-1].rows
        rows = self.choice.kept_rows(shard)[blocks[0].first_row : end]
        for row, sample in zip(rows.tolist(), read_samples(self._catalog, rows), strict=True):
            yield StoredRow(sample, rewriter, self.choice.new_ids.get(row))

    def task(self, file: FileInfo, row: Row | None = None) -> str:
        return self._config.task or self._catalog.shards[self._shard_numbers[file.path]].task

    def receipt(self, file: FileInfo, number: int, row: Row | BadRow) -> Receipt:
        return Receipt(number, row_hash(row))

    def provenance(self, file: FileInfo, number: int, row: Row | BadRow) -> tuple[str, int]:
        assert isinstance(row, StoredRow)
        return row.sample.record["file"], row.sample.record["row"]

    def draft(
        self, file: FileInfo, number: int, row: Row, splits: SplitSettings, builder: SampleBuilder
    ) -> DraftSample | PendingSample:
        assert isinstance(row, StoredRow)
        return row.rewriter.draft(row, number, builder)

    def recorded(self) -> dict[str, Any]:
        config = self._config
        held_out = [dataset.manifest.fingerprint for dataset in self.choice.held_out]
        settings = self._row_settings() | config.stored(Affects.SELECTION)
        settings |= {
            "join": self._joined.digests or None,
            "where": where_filter(config.where),
            "decontaminate": held_out or None,
            "splits": self._differing_splits(),
        }
        if not any(self._images.encode_again):
            settings["dtype"] = first_with_images(self._inputs).manifest.settings.get("dtype")
        return settings

    def left_out(
        self, files: Sequence[SourceFile], built: int, before: Mapping[str, Any]
    ) -> dict[str, Any]:
        counts = Counter(self.choice.left_out(self._shard_numbers[file.path] for file in files))
        counts["--limit"] = sum(file.rows for file in files) - built
        # Adding counters also drops the zeros.
        counts += Counter(before.get("left_out", {}))
        return {"left_out": dict(counts)} if counts else {}

    def _row_settings(self) -> dict[str, Any]:
        """How the rows were first read, which is kept so that more rows can be appended."""
        for_samples = {option.name for option in self._config.options() if option.for_samples}
        settings = self._config.stored_row_settings()
        for name, own in settings.items():
            datasets = [self._base] if self._base and name not in for_samples else self._inputs
            first, *others = (dataset.manifest.settings.get(name) for dataset in datasets)
            is_shared = first is not None and all(other == first for other in others)
            if is_shared and not (own and name in for_samples):
                settings[name] = first
        return settings

    def _differing_splits(self) -> list[dict[str, Any]] | None:
        """The split settings of each merged dataset, if they are not all the same."""
        names = self._config.stored(Affects.SPLITS)
        given = self._config.given_values(Affects.SPLITS)
        # The stored form has that constant key, and fingerprints cover it.
        entries = [
            {name: getattr(splits, name) for name in names} | given | {"layout_version": 0}
            for dataset in self._inputs
            for splits in dataset.merged_splits
        ]
        return entries if any(entry != entries[0] for entry in entries) else None

    @cached_property
    def notices(self) -> list[NoticeCount]:
        """Refuse a `--join` file that names no sample, and give notice of rows that name none."""
        notices = []
        for file in self._joined.files:
            used = joined_rows(self._catalog, file, self._joined.on)
            unused = np.setdiff1d(np.arange(len(file.table)), used)
            if len(unused) == len(file.table):
                file.refuse_as_unmatched()
            if len(unused):
                first = _UNUSED_JOINED_ROWS.at(file.name, int(unused[0]))
                notices.append(replace(first, count=len(unused)))
        return notices


@dataclass
class _Rewriter:
    """Gives the samples of one input dataset their new ids, splits, columns and tokens."""

    config: BuildConfig
    dataset: BuiltDataset
    model: Model
    joined: Joined
    encode_again: bool
    can_encode: bool

    def __post_init__(self) -> None:
        config = self.config
        self.splits = self.dataset.new_splits(config)
        self._given_splits = config.given_values(Affects.SPLITS)
        if self.encode_again:
            self._image_form = ImageForm.FILES
        elif config.template and self.model.vision.load is None:
            # A model's own template may have another form for a video, with frames of another size.
            self._image_form = ImageForm.FRAME_FILES
        else:
            self._image_form = ImageForm.CODES
        self._ids_hold = self.dataset.manifest.tokenizer.file == self.model.tokenizer_info().file
        changes_samples = self.encode_again or config.prompts_only or "split" in self._given_splits
        self._keeps_tokens = not changes_samples and _gives_same_tokens(self.model, self.dataset)

    def draft(
        self, row: StoredRow, number: int, builder: SampleBuilder
    ) -> DraftSample | PendingSample:
        sample = row.sample
        columns, notices = self._columns_of(sample)
        if any(side.truncated_tokens for side in sample.sequences):
            notices.append(_CUT_SHORT)
        receipt = Receipt(number, row_hash(row))
        origin = self._new_origin(sample, columns)
        if row.new_id:
            origin = replace(origin, sample_id=row.new_id)
        # Holding out more is what a fraction asks for, so --strict does not doubt it.
        if origin.split != sample.split and not (self.config.strict and sample.split == "train"):
            moved_from = f"samples that move from {sample.split} to {origin.split}"
            notices.append(Notice(moved_from, "scores on the old splits do not carry over"))
        fits = max(map(len, sample.sequences)) <= self.config.max_sequence_length
        if fits and self._keeps_tokens:
            moved = _with_origin(sample, origin, columns)
            return PendingSample.unchanged(
                moved, origin, notices=notices, columns=columns, receipt=receipt
            )
        can_shrink = self.can_encode and sample.image_bytes
        return builder.draft(
            self._trajectory(sample, self._image_form),
            origin,
            notices=notices,
            columns=columns,
            receipt=receipt,
            before=sample,
            fallback=partial(self._trajectory, sample, ImageForm.FILES) if can_shrink else None,
        )

    def split_of(self, sample: Sample) -> str:
        """The split that `render` will give the sample, unless it is a bad row."""
        if self._given_splits:
            with suppress(BadRow):
                return self._new_origin(sample, self._columns_of(sample)[0]).split
        return sample.split

    def _columns_of(self, sample: Sample) -> tuple[Mapping[str, Any], list[Notice]]:
        if not self.joined.files:
            return sample.columns, []
        return self.joined.add_to(sample.columns, origin_of(sample), sample.content_hash[-1])

    def _trajectory(self, sample: Sample, form: ImageForm) -> Trajectory:
        trajectory = trajectory_of(sample, self.dataset, form, with_ids=self._ids_hold)
        trajectory = replace(trajectory, split=self._held_out_split(sample))
        if sample.details.get("ids") == "labelled" and not self._ids_hold:
            cause = "it was built from ids and their labels, which hold for no other tokenizer"
            raise BadRow(cause, RejectKind.WRONG_IDS)
        if self.config.prompts_only and sample.kind != "prompt":
            return as_prompt(trajectory)
        return trajectory

    def _new_origin(self, sample: Sample, columns: Mapping[str, Any]) -> Origin:
        origin = origin_of(sample)
        if task := self.config.task:
            answer = sample.details.get("answer")
            old_id, new_id = (
                answer_id(sample_id(name, origin.file, origin.row), answer)
                for name in (origin.task, task)
            )
            own_id = new_id if origin.sample_id == old_id else origin.sample_id
            origin = replace(origin, sample_id=own_id, task=task)
        if not self._given_splits:
            return origin
        group = origin.group
        if self.splits.group_by and self.splits.group_by != self.dataset.splits.group_by:
            group = column_group(columns, self.splits.group_by)
        score = split_score(group, self.splits.split_seed)
        split = self._held_out_split(sample) or self.splits.by_score(score)
        return replace(origin, split=split, group=group, split_score=score)

    def _held_out_split(self, sample: Sample) -> str | None:
        """The split that a name, a flag or its format holds a sample out for, at any score."""
        if given := self._given_splits.get("split"):
            return None if given == "train" else str(given)
        return sample.split if self.dataset.is_held_out(sample) else None


def _gives_same_tokens(model: Model, dataset: BuiltDataset) -> bool:
    """Whether that model would give the dataset's samples the tokens and files that they have."""
    manifest = dataset.manifest
    return (
        LayoutSettings.of(manifest) == model.layout.settings
        and manifest.chat_template == model.layout.chat_template
        and manifest.tokenizer == model.tokenizer_info()
        and manifest.vision.codes == model.vision.codes
        and manifest.vision.geometry == model.layout.geometry
        and dataset.kept_images == model.settings.stores_pixels
        and manifest.settings.get("max_long_edge") == model.settings.cap
        and manifest.settings.get("loss_on") == model.settings.loss_on
    )


def _with_origin(sample: Sample, origin: Origin, columns: Mapping[str, Any]) -> Sample:
    changes = {
        "id": origin.sample_id,
        "task": origin.task,
        "split": origin.split,
        "group": origin.group,
        "split_score": origin.split_score,
        "columns": msgpack.packb(columns) if columns else b"",
    }
    return Sample(sample.record | changes)
