"""What a build needs of an earlier release's dataset, worked out from what that did store.

No earlier rule of building is kept. Keys that old settings, plans and completion markers lack have
their defaults.

Those releases stored no hash of an image. What they did store identifies an image in two cases:

- `row_hash` covers the images that a row holds in its cells, though not the files that it names.
- `group` is the hash of the first given image's file, unless `--group-by` chose another.

`earlier_keys` makes keys of those. It is applied to the old sample and to the new one, and images
with an equal key have equal codes, provided that `prepare_images_alike` holds.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from wds_load.format.manifest import ChatTemplate, Recipe
from wds_load.format.sample import IMAGE_KINDS, Sample

#: The keys with which the `dataset.json` of earlier releases begins.
OPENING_KEYS = ("chat_template", "counts", "fingerprint", "format_version")

# The words by which version 1 read a split from a file's path.
_SPLIT_WORDS = {
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    "train": "train",
    "test": "test",
}

# Pillow's number for the filter that version 1 used under every encoder.
_BICUBIC = 3
# What decided an image's codes, beside the encoder and the sample's own cap. A user's row format
# is among these since it may have given codes of its own.
_IMAGE_SETTINGS = ("dtype", "crop", "canvas", "canvas_background", "group_by", "format_code")
# What decided which images a row has.
_ROW_SETTINGS = ("format", "columns", "frames", "fps")


def stores_bos(recipe: Recipe) -> bool:
    """Whether `tokenizer.bos_ids` says what the tokenizer puts before a text."""
    return not _is_version_1(recipe)


def is_held_out(recipe: Recipe, sample: Sample, by_score: Callable[[float], str]) -> bool:
    """Whether a sample is out of training at any split score. Version 1 did not mark those.

    `by_score` gives the split of a score, under the dataset's own fractions.
    """
    is_marked = bool(sample.details.get("held_out"))
    if is_marked or sample.split == "train" or not _is_version_1(recipe):
        return is_marked
    *folders, name = sample.record["file"].lower().split("/")
    words = (*reversed(folders), *re.split(r"[^a-z]+", name))
    by_name = next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)
    named = recipe.settings.get("split") or by_name
    return sample.split == named or sample.split != by_score(sample.split_score)


def upgrade_own_template(
    recipe: Recipe, decode: Callable[[list[int]], str], bos_ids: Sequence[int]
) -> ChatTemplate:
    """The model's own chat template. Where that was not stored, a guess at its special tokens.

    `decode` is the dataset's tokenizer's. The source is empty unless the build used the template.
    """
    info = recipe.tokenizer
    if info.own_template:
        return info.own_template
    end = decode([info.eos_id])
    if recipe.model == "builtin":
        return ChatTemplate("", {"eos_token": end, "bos_token": ""}, (end,))
    tokens = {"eos_token": end, "pad_token": decode([info.pad_id])}
    if bos_ids:
        tokens["bos_token"] = decode(list(bos_ids))
    has_processor = recipe.vision.encoder in ("uniar", "chameleon", "pixels")
    used = recipe.chat_template or ChatTemplate("", {}, (end,), has_processor)
    if recipe.layout["template"] != "model":
        used = replace(used, source="", source_with_tools="")
    named = {name: value for name, value in used.variables.items() if name.endswith("_token")}
    return replace(used, variables=tokens | named)


def _is_version_1(recipe: Recipe) -> bool:
    return recipe.layout.get("version") == 1


# Which stored codes can stand for an image of a new build


def prepare_images_alike(old: Recipe, new: Recipe) -> bool:
    """Whether two builds with one encoder give it the same pixels of a file, under one cap."""
    filters = {each.vision.geometry.processor.get("resample", _BICUBIC) for each in (old, new)}
    return len(filters) == 1 and _agree(old, new, _IMAGE_SETTINGS)


def read_rows_alike(old: Recipe, new: Recipe) -> bool:
    """Whether rows of one hash have the same images. A user's format may open any file."""
    return _agree(old, new, _ROW_SETTINGS) and not old.settings.get("format_code")


def earlier_keys(sample: Sample, row: bytes | None, by_group: bool) -> Iterator[tuple[bytes, int]]:
    """Keys for a sample's images, each with the image's number in `sample.sequences`.

    `row` identifies the row, if that decides its images. `by_group` says that the sample's group
    was not chosen by `--group-by`.
    """
    images = [(i.grid, i.generated) for sequence in sample.sequences for i in sequence.images]
    parts = [part for sequence in sample.sequences for part in sequence.parts]
    image_parts = [part for part in parts if part.kind in IMAGE_KINDS]
    common = (sample.group, sample.long_edge_cap)
    first_is_given = bool(sample.images) and image_parts[0].role != "assistant"
    if by_group and first_is_given and not sample.images[0].generated:
        yield _key(common, images[0]), 0
    if row is None:
        return
    # A later rule may put a row's images in another order, which then moves the texts around
    # them, or take other frames of a video. It may also keep more white space.
    texts = [part.text or part.kind for part in parts if part.role in ("user", "tool")]
    order = "".join("".join(texts).split()) if len(images) > 1 else ""
    turns = sample.details.get("turns", {}).values()
    clips = [clip for turn in turns for clip in turn.get("clips", ())]
    whole = _key(common, row, images, order, clips)
    for number in range(len(images)):
        yield _key(whole, number), number


def _agree(old: Recipe, new: Recipe, names: tuple[str, ...]) -> bool:
    def value(recipe: Recipe, name: str) -> object:
        stored = recipe.settings.get(name)
        return list(stored) if isinstance(stored, tuple) else stored or None

    return all(value(old, name) == value(new, name) for name in names)


def _key(*values: object) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()[:16]
