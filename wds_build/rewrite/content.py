"""What samples hold, as short keys: for `--dedupe` and `--decontaminate`.

Equal codes mean an equal image. But a GPU may flip a few bits from one pass to the next, and
another encoder gives other codes, so an image's file counts too, wherever its hash is known.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from wds_build.media.codes import StoredCodes
from wds_build.rewrite.datasets import Old
from wds_build.rewrite.turns import stored_images, trajectory_of
from wds_build.trajectory import Video
from wds_load.errors import UsageError
from wds_load.format.sample import Sample
from wds_load.index.catalog import Catalog
from wds_load.reading.prefetch import read_samples
from wds_load.terminal import Progress

DUPLICATE = "--dedupe"
BY_IMAGE, BY_PROMPT = "--decontaminate, for an image", "--decontaminate, for the prompt"


class Seen:
    """The content of the samples so far: their turns and images, and no id, split or column."""

    def __init__(self) -> None:
        self._keys: set[bytes] = set()

    def add(self, sample: Sample, old: Old) -> bool:
        """Remember the sample's content, and return whether it is new."""
        trajectory, place = trajectory_of(sample, old.manifest.layout["system_prompt"]), count()
        images = [_content(i) for side in sample.sequences for i in stored_images(side)]

        def said(part: Any) -> Any:
            if isinstance(part, Video):
                return [*map(said, part.frames)], part.times
            return (next(place), part.grid) if isinstance(part, StoredCodes) else part

        sides = [
            [(turn.role, turn.loss, turn.fields, [*map(said, turn.parts)]) for turn in side]
            for side in (trajectory.turns, trajectory.rejected)
        ]
        text = repr((trajectory.kind, sides, trajectory.captions, trajectory.tools)).encode()
        forms = [images]
        if (first := _grouped_by(sample, old)) is not None:
            by_file = images[first], sample.record["group"]
            forms.append([by_file[1] if image == by_file[0] else image for image in images])
        keys = {xxh3_128_digest(b"".join([text, *form])) for form in forms}
        is_new = self._keys.isdisjoint(keys)
        self._keys |= keys
        return is_new


class HeldOut:
    """The images and prompts of the datasets that `--decontaminate` names."""

    def __init__(self, others: Sequence[Old]) -> None:
        self._images: set[bytes] = set()
        #: The keys of each prompt's first given image; `None` for one that is asked of several.
        self._prompts: dict[bytes, frozenset[bytes] | None] = {}
        for other in others:
            catalog = Catalog([(other.store, other.manifest)])
            with Progress(len(catalog), "samples") as progress:
                for done, sample in enumerate(read_samples(catalog, np.arange(len(catalog))), 1):
                    self._add(sample, other)
                    progress.update(done)

    def _add(self, sample: Sample, old: Old) -> None:
        images = [*_image_keys(sample, old)]
        self._images.update(key for keys, _ in images for key in keys)
        if prompt := _prompt(sample):
            given = next((keys for keys, is_given in images if is_given), frozenset())
            known = self._prompts.setdefault(prompt, given)
            if known and given and known.isdisjoint(given):
                # Such as "Describe the image", which gives nothing away.
                self._prompts[prompt] = None

    def reason(self, sample: Sample, old: Old) -> str | None:
        """Why the sample is left out, if it is."""
        given = [keys for keys, is_given in _image_keys(sample, old) if is_given]
        if any(not self._images.isdisjoint(keys) for keys in given):
            return BY_IMAGE
        return None if self._prompts.get(_prompt(sample)) is None else BY_PROMPT


def check_comparable(old: Old, other: Old) -> None:
    """Refuse two datasets whose images would never be found equal, even if they were."""
    sizing = ("max_long_edge", "crop")
    traits = [(d.manifest.vision, *map(d.manifest.settings.get, sizing)) for d in (old, other)]
    by_file = all(d.kept_images or not d.manifest.settings.get("group_by") for d in (old, other))
    if old.has_images and other.has_images and traits[0] != traits[1] and not by_file:
        raise UsageError(
            f"--decontaminate cannot compare the images of {old.store.url} and {other.store.url}: "
            "one was built with --group-by, so build the second with the first one's encoder and "
            "--max-long-edge"
        )


def _content(image: StoredCodes) -> bytes:
    """An image's key: the SHA-256 of its kept file, as for a group, or a hash of its codes."""
    if image.image:
        return hashlib.sha256(image.image.data).digest()
    return xxh3_128_digest(image.array)


def _image_keys(sample: Sample, old: Old) -> Iterator[tuple[frozenset[bytes], bool]]:
    """For each image, every key that it is known by, and whether it is given."""
    first = _grouped_by(sample, old)
    for side in sample.sequences:
        for number, (image, placed) in enumerate(
            zip(stored_images(side), side.images, strict=True)
        ):
            keys = {_content(image)}
            keys |= {xxh3_128_digest(image.array)} if image.array else set()
            keys |= {sample.record["group"]} if number == first and side is sample else set()
            yield frozenset(keys), not placed.generated or sample.kind == "document"


def _grouped_by(sample: Sample, old: Old) -> int | None:
    """The index of the image whose file's hash is the sample's group, if there is one."""
    if old.manifest.settings.get("group_by"):
        return None
    images, any_kind = enumerate(sample.images), sample.kind == "document"
    return next((number for number, image in images if any_kind or not image.generated), None)


def _prompt(sample: Sample) -> bytes:
    """A hash of the first user's turn, or of a whole document, ignoring case and white space."""
    asked = [part for part in sample.parts if part.role == "user" or sample.kind == "document"]
    asked = [*sample.parts] if sample.kind == "text" else asked
    words = " ".join(part.text for part in asked if part.turn == asked[0].turn).casefold().split()
    return xxh3_128_digest(" ".join(words).encode()) if words else b""
