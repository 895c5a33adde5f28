"""The datasets that a rewrite reads: their settings, and their samples as trajectories again."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from wds_build.config import BuildConfig, flag_of
from wds_build.media.images import StoredCodes
from wds_build.options import Affects
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.layouts import reader_of
from wds_build.rewrite.lineage import Lineage
from wds_build.trajectory import (
    BadRow,
    Ids,
    Image,
    MediaTurn,
    RejectKind,
    Still,
    Trajectory,
    Video,
    first_trained,
)
from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import MANIFEST_NAME, ChatTemplate, Manifest
from wds_load.format.progress import plan_path
from wds_load.format.sample import Sample
from wds_load.index.catalog import Catalog
from wds_load.index.dataset_files import read_manifest
from wds_load.layout.disassemble import disassemble
from wds_load.layout.turns import Clip, Masked, Slot, Thought, Tokens, Turn
from wds_load.layout.vocabulary import Vocabulary
from wds_load.migrations import builds
from wds_load.storage import Store, open_store, redact

# People also call their rows dataset.json, and those may be too large to read for a look. A
# manifest's keys are sorted, so its first one tells it apart.
_OPENING_KEYS = (min(field.name for field in fields(Manifest)), *builds.OPENING_KEYS)
_MANIFEST_START = re.compile(rf'\s*\{{\s*"({"|".join(_OPENING_KEYS)})"'.encode())


@dataclass(frozen=True)
class InputDataset:
    """A built dataset that a rewrite reads."""

    store: Store
    manifest: Manifest

    @classmethod
    def open(cls, location: str) -> "InputDataset":
        store = open_store(_folder_of(location))
        return cls(store, read_manifest(store))

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage.read(self.store, self.manifest)

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog([(self.store, self.manifest)])

    @property
    def stores_bos(self) -> bool:
        return builds.stores_bos(self.manifest)

    def is_held_out(self, sample: Sample) -> bool:
        """Whether a name, a flag or its format chose the sample's split, and not its score."""
        return builds.is_held_out(self.manifest, sample, self.splits.by_score)

    def own_template(self, vocabulary: Vocabulary, bos_ids: Sequence[int]) -> ChatTemplate:
        """Its model's chat template. The source is empty if the dataset does not hold it."""
        return builds.upgrade_own_template(self.manifest, vocabulary.decode, bos_ids)

    @property
    def has_images(self) -> bool:
        return any(shard.positions for shard in self.manifest.shards)

    @property
    def vision_mode(self) -> str:
        """The `--vision` that it was built with."""
        vision = self.manifest.vision
        return vision.encoder if vision.codes.type == "none" else "codes"

    @property
    def kept_images(self) -> bool:
        return self.vision_mode == "pixels" or bool(self.manifest.settings.get("keep_images"))

    @cached_property
    def splits(self) -> SplitSettings:
        return SplitSettings.of(self.manifest.settings)

    @property
    def merged_splits(self) -> list[SplitSettings]:
        """The split settings of each dataset that was merged into it, or else just its own."""
        stored = self.manifest.settings.get("splits") or ()
        return [SplitSettings.of(each) for each in stored] or [self.splits]

    def new_splits(self, config: BuildConfig) -> SplitSettings:
        """Its split settings with the given options applied. A merge alone moves no sample."""
        given = config.given_values(Affects.SPLITS)
        if given:
            check_splits_given(self.store.url, self.manifest.settings, config)
        return replace(self.splits, **given)


def check_splits_given(url: str, settings: Mapping[str, Any], config: BuildConfig) -> None:
    """Refuse to split a merge anew unless the config decides each setting in which it is mixed."""
    merged = [SplitSettings.of(each) for each in settings.get("splits") or ()]
    for name in ("validation_fraction", "test_fraction", "split_seed"):
        values = sorted({getattr(each, name) for each in merged})
        if name not in config.given and len(values) > 1:
            raise UsageError(
                f"{url} was merged from datasets that differ in {flag_of(name)} "
                f"({values[0]} against {values[1]}): to split it anew, give that flag too"
            )


def find_inputs(config: BuildConfig) -> list[InputDataset]:
    """The built datasets that SOURCE names. Empty if it names rows."""
    locations = config.locations
    of_rows = [location for location in locations if not _is_dataset(location)]
    if not of_rows:
        return [InputDataset.open(location) for location in locations]
    if len(locations) > 1:
        raise UsageError(
            f"{redact(of_rows[0])} is not a built dataset, and only those can be merged. For "
            "several files of rows, name their folder, or a glob in quotes"
        )
    return []


def check_apart(inputs: Sequence[InputDataset], out: Store) -> None:
    for dataset in inputs:
        inner = _canonical_folder(out)
        outer = _canonical_folder(dataset.store)
        if inner.startswith(outer):
            where = dataset.store.url if inner == outer else f"inside {dataset.store.url}"
            raise UsageError(f"OUT is {where}, which a rewrite never changes: name another")


def first_with_images(inputs: Sequence[InputDataset]) -> InputDataset:
    return next((dataset for dataset in inputs if dataset.has_images), inputs[0])


def _is_dataset(location: str) -> bool:
    folder = _folder_of(location)
    is_file_of_rows = reader_of(folder.partition("?")[0]) and not os.path.isdir(folder)
    if "*" in folder or is_file_of_rows:
        return False
    store = open_store(folder)
    # What is wrong with a place that cannot be read is said when its rows are looked for.
    with suppress(DatasetError):
        start = store.read_range(MANIFEST_NAME, 0, min(64, store.size(MANIFEST_NAME)))
        return bool(_MANIFEST_START.match(start))
    is_unfinished = False
    with suppress(DatasetError):
        is_unfinished = store.exists(plan_path(0))
    if is_unfinished:
        raise DatasetError(f"{store.url} is an unfinished build: run its command again first")
    return False


def _folder_of(location: str) -> str:
    return location.removesuffix(f"/{MANIFEST_NAME}")


def _canonical_folder(store: Store) -> str:
    root = getattr(store, "root", None)
    location = os.path.realpath(root) if isinstance(root, os.PathLike) else store.url
    return location.rstrip("/") + "/"


# A stored sample as the trajectory that it was built from.


class ImageForm(Enum):
    """What stands for a stored image. Where its file was not kept, it is always its codes."""

    CODES = auto()
    FILES = auto()
    #: Files for a video's frames, and codes for the other images.
    FRAME_FILES = auto()


def trajectory_of(
    sample: Sample, dataset: InputDataset, form: ImageForm = ImageForm.CODES, with_ids: bool = False
) -> Trajectory:
    """The sample's normalised trajectory, without the system prompt that its build added.

    With `with_ids`, what came as ids is `Ids` again, and otherwise their text.
    """
    system_prompt = dataset.manifest.layout["system_prompt"]
    turns = _turns_of(sample, system_prompt, form, with_ids)
    # Reading the parts is a good share of a rewrite's work, and only these have any outside turns.
    has_more = sample.kind in ("text", "prompt") or sample.record["caption_tokens"]
    parts = sample.parts if has_more else ()
    rejected: list[MediaTurn] = []
    if with_ids and (from_ids := sample.details.get("ids")):
        labels = sample.labels.tolist() if from_ids == "labelled" else None
        turns = [Turn("user", [Ids(sample.input_ids.tolist(), labels)])]
    elif sample.kind == "text":
        turns = [Turn("user", [part.text for part in parts])]
    elif sample.kind == "prompt":
        turns.append(Turn("assistant", [part.text for part in parts if part.kind == "reference"]))
    elif sample.rejected is not None:
        other_side = _turns_of(sample.rejected, system_prompt, form, with_ids)
        rejected = other_side[first_trained(other_side) :]
    return Trajectory(
        turns,
        rejected,
        kind=sample.kind,
        captions=[part.text for part in parts if part.kind == "caption"],
        tools=sample.details.get("tools", ()),
        template_options=sample.details.get("options", {}),
    )


def stored_images(sample: Sample) -> Iterator[StoredCodes]:
    """Each image's codes as they are stored, with its file if that was kept."""
    codes = memoryview(sample.record["codes"])
    width = sample.code_spec.position_bytes
    files = sample.image_bytes
    for number, image in enumerate(sample.images):
        own_codes = codes[image.code_span.start * width : image.code_span.end * width]
        file = Image(files[number], f"the stored image {number}") if files else None
        yield StoredCodes(own_codes, image.grid.rows, image.grid.cols, image.grid, image=file)


def _turns_of(
    sample: Sample, system_prompt: str, form: ImageForm, with_ids: bool
) -> list[MediaTurn]:
    images = stored_images(sample)

    def next_image(as_file: bool) -> Still:
        image = next(images)
        return image.image if as_file and image.image else image

    def restored(part: Any) -> Any:
        if isinstance(part, Tokens):
            return Ids(part.ids)
        if isinstance(part, Clip):
            frames = [next_image(form is not ImageForm.CODES) for _ in range(part.frames)]
            return Video(frames, part.times)
        return next_image(form is ImageForm.FILES) if isinstance(part, Slot) else part

    turns: list[MediaTurn] = [
        Turn(turn.role, [restored(part) for part in turn.parts], turn.loss, turn.fields)
        for turn in disassemble(sample, system_prompt, with_ids).turns
    ]
    may_lack_answer = sample.truncated_tokens or sample.kind == "pair"
    if may_lack_answer and not any(turn.trained for turn in turns):
        raise BadRow("nothing is left of the sample's answer to learn from", RejectKind.NO_RESPONSE)
    if sample.truncated_tokens and turns[-1].parts:
        *whole, last = turns[-1].parts
        turns[-1] = replace(turns[-1], parts=[*whole, _without_half_character(last)])
    return turns


def _without_half_character(part: Any) -> Any:
    """Strip the U+FFFD that ends a text which was cut between two bytes of a character."""
    if isinstance(part, Masked):
        return Masked(_without_half_character(part.part))
    if isinstance(part, Thought):
        return replace(part, text=_without_half_character(part.text))
    return part.rstrip("\ufffd") if isinstance(part, str) else part
