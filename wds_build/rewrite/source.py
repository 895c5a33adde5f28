"""Built datasets as a `Source`: each stored sample as a draft, under its own id and provenance."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import msgpack

from wds_build.flags.fields import from_flags, spelling
from wds_build.flags.keywords import LASTING
from wds_build.flags.samples import sample_settings
from wds_build.model.model import Earlier, Model
from wds_build.notices import Notice
from wds_build.pipeline.draft import Draft, Drafter
from wds_build.pipeline.identity import row_hash
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.cells import Row
from wds_build.readers.survey import Survey
from wds_build.rewrite.choice import filter_of
from wds_build.rewrite.datasets import Old, first_with_images, given_splits, inherited
from wds_build.rewrite.model import Images, choose_images, choose_mode, rewrite_model
from wds_build.rewrite.origins import held_out, new_origin
from wds_build.rewrite.shards import Shards, StoredRow
from wds_build.rewrite.turns import Form, as_codes, as_file, frames_as_files, trajectory_of
from wds_build.rows.joined import Joined
from wds_build.rows.source import Source
from wds_build.rows.source_settings import SourceSettings
from wds_build.rows.tidy import as_prompt
from wds_build.run.devices import usable_cores
from wds_build.trajectory import BadRow
from wds_load.errors import UsageError
from wds_load.format.manifest import SourceFile
from wds_load.format.record import Origin
from wds_load.format.sample import Sample
from wds_load.layout.runs import Tokenising
from wds_load.layout.settings import LayoutSettings
from wds_load.storage import FileInfo

# The flags of rows that mean something for samples too. Any other must be as it was.
_FOR_SAMPLES = ("task", "prompts_only", "ignore", "format_code")
_MANY_SAMPLES, _MAX_PROCESSES = 4000, 16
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
    _check_turned_off(olds, given)
    flags = inherited(olds, given)
    settings = replace(sample_settings(flags), vision=choose_mode(olds, given))
    images = choose_images(olds, given, settings)
    model = rewrite_model(olds, given, settings, images.vision, earlier)
    # With no image to prepare the interpreter is the limit, and threads do not help.
    is_long = sum(old.manifest.samples for old in olds) >= _MANY_SAMPLES and not flags.limit
    if is_long and not (flags.device or flags.workers or images.vision.uses_torch):
        flags.device = ",".join(["cpu"] * min(_MAX_PROCESSES, usable_cores()))
    return flags, BuiltSource(olds, given, rows, images, model), model


class BuiltSource(Source):
    def __init__(
        self,
        olds: Sequence[Old],
        flags: argparse.Namespace,
        rows: SourceSettings,
        images: Images,
        model: Model,
    ) -> None:
        joined = Joined(rows.join)
        # With nothing to encode, a shard is quick work, and need not be cut up and joined again.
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
        by_flag = flags.prompts_only or flags.split
        self._same_tokens = [
            not (anew or by_flag) and _has_tokens_of(old, model)
            for old, anew in zip(olds, images.anew, strict=True)
        ]
        self._shards.notices  # noqa: B018 (to refuse a wrong --join before anything is built)

    def recorded(self) -> dict[str, Any]:
        """The settings to record.

        They keep how the rows were first read, so more can be appended.
        """
        flags, own = self._flags, super().recorded()
        for name in own.keys() - {"join"}:
            values = [old.manifest.settings.get(name) for old in self._olds]
            same = all(value == values[0] for value in values)
            stays = same and values[0] is not None and not (name in _FOR_SAMPLES[:2] and own[name])
            own[name] = values[0] if stays else own[name]
        if not any(self._images.anew):
            own["dtype"] = first_with_images(self._olds).manifest.settings.get("dtype")
        changes: dict[str, Any] = given_splits(flags)
        splits = [asdict(replace(s, **changes)) for old in self._olds for s in old.merged_splits]
        for each in splits:
            del each["split_rule"]
            each["layout_version"] = 0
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
    ) -> Tokenising[Draft]:
        assert isinstance(row, StoredRow)
        sample = row.sample
        columns, notices = self.joined.add_to(sample.columns, sample.sample_id)
        notices += [_CUT] if any(side.truncated_tokens for side in sample.sequences) else []
        origin = new_origin(row, columns, *self._splits[row.old], self._flags)
        fits = max(map(len, sample.sequences)) <= drafter.settings.max_sequence_length
        if fits and self._same_tokens[row.old]:
            draft = Draft(origin, sample.kind, (), (), (), whole=_moved(sample, origin, columns))
        else:
            draft = yield from self._laid_out(row, origin, drafter)
        noticed = (*notices, *draft.notices)
        return replace(draft, notices=noticed, columns=columns, receipt=(number, row_hash(row)))

    def _laid_out(self, row: StoredRow, origin: Origin, drafter: Drafter) -> Tokenising[Draft]:
        sample, system_prompt = row.sample, self._olds[row.old].manifest.layout["system_prompt"]
        split = held_out(row, self._splits[row.old][0], self._flags)

        def attempt(form: Form) -> Tokenising[Draft]:
            trajectory = replace(trajectory_of(sample, system_prompt, form), split=split)
            if self.settings.prompts_only and sample.kind != "prompt":
                trajectory = as_prompt(trajectory)
            return drafter.drafting(trajectory, origin, sample)

        try:
            return (yield from attempt(self._forms[row.old]))
        except BadRow as error:
            if error.kind != "too long" or not (self._images.can_encode and sample.image_bytes):
                raise
        return (yield from attempt(as_file))


def _has_tokens_of(old: Old, model: Model) -> bool:
    """Whether that model would give the dataset's samples the tokens and files that they have."""
    manifest, layout = old.manifest, model.layout
    return (
        LayoutSettings.of(manifest) == layout.settings
        and manifest.chat_template == layout.chat_template
        and manifest.tokenizer == model.tokenizer_info()
        and (manifest.vision.codes, manifest.vision.geometry)
        == (model.vision.codes, layout.geometry)
        and (old.kept_images, manifest.settings.get("max_long_edge"))
        == (model.settings.stores_pixels, model.settings.cap)
    )


def _moved(sample: Sample, origin: Origin, columns: Mapping[str, Any]) -> Sample:
    changes = {name: getattr(origin, name) for name in ("task", "split", "group", "split_score")}
    packed = msgpack.packb(columns) if columns else b""
    return Sample(sample.record | changes | {"id": origin.sample_id, "columns": packed})


def _check_row_flags(olds: Sequence[Old], rows: SourceSettings) -> None:
    for name, value in rows.recorded().items():
        differs = any(old.manifest.settings.get(name) != value for old in olds)
        if value and differs and name not in _FOR_SAMPLES:
            remedy = "add columns with --join" if name == "keep_columns" else "leave it out"
            raise UsageError(
                f"{spelling(name)} says how rows are read, and a built dataset has none: {remedy}, "
                "or build from the rows again"
            )


def _check_turned_off(olds: Sequence[Old], given: argparse.Namespace) -> None:
    for old in olds:
        stored = old.manifest.layout | old.manifest.settings
        for name in LASTING:
            if getattr(given, name) in (False, []) and stored.get(name):
                raise UsageError(
                    f"{old.store.url} was built with {spelling(name)}, which a rewrite cannot turn "
                    "off: leave it out, or build from the rows again"
                )


def _spelt(value: Any) -> Any:
    """A filter as JSON that is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(_spelt, value), key=repr)
    if isinstance(value, list | tuple | range):
        return [*map(_spelt, value)]
    return value.tolist() if hasattr(value, "tolist") else value
