"""What stored samples hold, and comparing them by it: duplicates, benchmarks and shared images.

An image is known by up to three hashes: of its decoded picture, of its file and of its codes. Two
images are equal if any of them is, since a sample may lack the first two, and the codes differ
between encoders and even between two passes of a GPU.
"""

import hashlib
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from itertools import count, groupby
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from wds_build.media.images import StoredCodes
from wds_build.rewrite.datasets import BuiltDataset, Lineage
from wds_build.trajectory import (
    CHAT_KINDS,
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
from wds_load.errors import DatasetError
from wds_load.format.record import hashes_of
from wds_load.format.sample import IMAGE_KINDS, ROW_CONTENT_BYTES, Sample
from wds_load.layout.disassemble import disassemble
from wds_load.layout.turns import Clip, Masked, Slot, Thought, Tokens, Turn
from wds_load.reading.samples import read_samples
from wds_load.terminal import tracked

# A shorter question leans on what came before it, as "Why?" and "Describe the image." do.
_MIN_WORDS_AFTER_TEXT = 4
_MIN_WORDS_WITH_IMAGE = 7
# For scripts that have no spaces.
_BYTES_PER_WORD = 7
# A question that SOURCE asks of more different things than this is a stock phrase.
_MAX_SUBJECTS = 2
# Of samples that may not both stay, the one in the earlier of these splits does.
_PRECEDENCE = ("test", "validation", "train")


class LeftOut(StrEnum):
    """Why a sample is left out, as the dataset stores it. The first that applies counts."""

    #: An append's sample from a file of rows that the dataset has dealt with. It is not counted.
    SEEN = "seen"
    SUBSET = "--subset"
    EXCLUDE = "--exclude"
    WHERE = "--where"
    IMAGE = "--decontaminate, for an image"
    PROMPT = "--decontaminate, for the prompt"
    DUPLICATE = "--dedupe"
    LEAK = "an image that another of the datasets holds out"


class Candidate(NamedTuple):
    """A sample, the dataset whose settings it was built with, and the split that it would go to."""

    sample: Sample
    dataset: BuiltDataset
    split: str
    #: Which of the things that are being put together it comes from.
    part: int
    #: The hash of its row without the files that it names, which an earlier release went by.
    cells: bytes = b""
    #: Whether it is a copy of an excluded row that the list has left in.
    is_spared: bool = False


#: The `part` of the samples of the dataset that is appended to.
STORED = -1


@dataclass(slots=True)
class _Marks:
    """All that is kept of a candidate, until every one has been seen."""

    split: str
    part: int
    twin_keys: tuple[bytes, ...] = ()
    image_keys: tuple[bytes, ...] = ()
    #: Those of its questions that are held out, unless they turn out to be stock phrases.
    doubtful: tuple["_Question", ...] = ()
    reason: LeftOut | None = None


def stored_candidates(dataset: BuiltDataset) -> Iterator[Candidate]:
    """Every sample of a dataset, in the split that it has."""
    count = len(dataset.catalog)
    for sample in tracked(read_samples(dataset.catalog, np.arange(count)), count, "samples"):
        yield Candidate(sample, dataset, sample.split, STORED)


def sift(
    candidates: Iterable[Candidate],
    rules: Lineage,
    base: BuiltDataset | None,
    check_splits: bool,
    sources: Sequence[BuiltDataset],
) -> list[LeftOut | None]:
    """For each candidate, why it is left out by its content, if it is.

    `base` is the dataset that they are added to. With `check_splits`, no part trains on an image
    that another holds out. `sources` are the datasets that they come from, or none for rows.
    """
    marks = [_mark(each, rules, check_splits) for each in candidates]
    stored = []
    if base and marks and (rules.dedupe or check_splits or rules.excluded - base.lineage.excluded):
        for_stored = replace(rules, held_out=frozenset())
        stored = [_mark(each, for_stored, check_splits) for each in stored_candidates(base)]
    taken_down = sum(each.reason is LeftOut.EXCLUDE for each in stored)
    _leave_out_questions(marks)
    clashes = _leave_out_twins(marks, stored) + _leave_out_leaks([*stored, *marks])
    if base and (taken_down or clashes):
        cause = "has excluded what the dataset holds"
        if clashes:
            cause = "holds out what the dataset trains on"
        raise DatasetError(
            f"SOURCE {cause}, in {clashes or taken_down:,} of its samples, and an append cannot "
            f"take those out. A merge does: {merge_remedy(base, sources)}"
        )
    return [each.reason for each in marks]


def merge_remedy(base: BuiltDataset, sources: Sequence[BuiltDataset]) -> str:
    """The command that merges what cannot be appended. By `--reuse`, it obeys `base`'s rules."""
    url = base.store.url
    added = [each.store.url for each in sources] or ["ADDED"]
    command = shlex.join(["wds-build", url, *added, "NEW", "--new-ids", "--dedupe", "--reuse", url])
    return command if sources else f"build SOURCE alone as ADDED, and then run {command}"


def _mark(candidate: Candidate, rules: Lineage, check_splits: bool) -> _Marks:
    sample, dataset, split, part, cells, is_spared = candidate
    marks = _Marks(split, part)
    images = images_of(sample, dataset)
    keys = twin_keys(sample, dataset, images) if rules.dedupe or rules.excluded else ()
    if rules.dedupe:
        marks.twin_keys = keys
    if rules.excluded:
        keys += prompt_keys(sample, images, as_prompt=sample.kind == "prompt")
    rows = (sample.content_hash[:ROW_CONTENT_BYTES], cells[:ROW_CONTENT_BYTES])
    # What a dataset holds in spite of its own exclusions is a twin that its list spared.
    if rules.excluded.intersection(keys + rows) - dataset.lineage.excluded and not is_spared:
        marks.reason = LeftOut.EXCLUDE
    if check_splits:
        marks.image_keys = tuple({key for image in images for key in image.keys if key})
    if marks.reason or not rules.held_out:
        return marks
    questions = list(_questions_of(sample, images))
    if any(image.is_given and not rules.held_out.isdisjoint(image.keys) for image in images):
        marks.reason = LeftOut.IMAGE
    elif any(question.key in rules.held_out for question in questions):
        marks.reason = LeftOut.PROMPT
    marks.doubtful = tuple(each for each in questions if each.doubtful_key in rules.held_out)
    return marks


def _leave_out_questions(marks: Sequence[_Marks]) -> None:
    asked = {(question.key, question.subject) for each in marks for question in each.doubtful}
    subjects = Counter(key for key, _ in asked)
    for each in marks:
        if any(subjects[question.key] <= _MAX_SUBJECTS for question in each.doubtful):
            each.reason = each.reason or LeftOut.PROMPT


def _leave_out_twins(marks: Sequence[_Marks], stored: Sequence[_Marks]) -> int:
    """Keep one of each set of twins. Returns how many held-out ones the dataset trains on."""
    seen = {key for each in stored for key in each.twin_keys}
    trained = {key for each in stored if each.split == "train" for key in each.twin_keys}
    clashes = 0
    for split in _PRECEDENCE:
        for each in (each for each in marks if each.split == split and not each.reason):
            if not seen.isdisjoint(each.twin_keys):
                each.reason = LeftOut.DUPLICATE
                clashes += split != "train" and not trained.isdisjoint(each.twin_keys)
            seen.update(each.twin_keys)
    return clashes


def _leave_out_leaks(marks: Sequence[_Marks]) -> int:
    """Leave out samples that train on an image that another part holds out. Counts stored ones."""
    kept = [each for each in marks if each.image_keys and not each.reason]
    training = [each for each in kept if each.split == "train"]
    holders: defaultdict[bytes, set[int]] = defaultdict(set)
    for each in (each for each in kept if each.split != "train"):
        for key in each.image_keys:
            holders[key].add(each.part)
    # One that a part has on both sides by itself, such as a logo, was never held out there.
    for each in training:
        for key in holders.keys() & each.image_keys:
            holders[key].discard(each.part)
    leaks = [each for each in training if any(map(holders.get, each.image_keys))]
    for each in leaks:
        each.reason = LeftOut.LEAK
    return sum(each.part == STORED for each in leaks)


def held_out_keys(datasets: Sequence[BuiltDataset]) -> frozenset[bytes]:
    """Hashes of the images and the questions of the datasets that `--decontaminate` names."""
    keys: set[bytes] = set()
    subjects: defaultdict[bytes, set[bytes]] = defaultdict(set)
    for dataset in datasets:
        for sample, *_ in stored_candidates(dataset):
            images = images_of(sample, dataset)
            keys.update(key for image in images for key in image.keys if key)
            for question in _questions_of(sample, images):
                if not question.subject:
                    keys.add(question.key)
                elif question.is_specific:
                    subjects[question.doubtful_key].add(question.subject)
    return frozenset(keys | {key for key, asked_of in subjects.items() if len(asked_of) == 1})


# One sample's hashes.


class _Image(NamedTuple):
    #: Of its picture, its file and its codes. One that is not known is empty.
    keys: tuple[bytes, bytes, bytes]
    is_given: bool


def images_of(sample: Sample, dataset: BuiltDataset) -> list[_Image]:
    pictures = iter(hashes_of(sample, "image_hashes"))
    images = []
    for side in sample.sequences:
        # By default a sample's group is the hash of its first given image's file.
        group = b"" if dataset.splits.group_by else sample.record["group"]
        for placed, stored in zip(side.images, stored_images(side), strict=True):
            is_given = sample.kind == "document" or not placed.generated
            file = hashlib.sha256(stored.image.data).digest() if stored.image else b""
            if is_given and group:
                file, group = group, b""
            # Rows that are only being looked at have zeros for codes.
            has_codes = np.frombuffer(stored.array, np.uint8).any()
            codes = xxh3_128_digest(stored.array, seed=stored.cols) if has_codes else b""
            images.append(_Image((next(pictures), file, codes), is_given))
    return images


def twin_keys(sample: Sample, dataset: BuiltDataset, images: Sequence[_Image]) -> tuple[bytes, ...]:
    """Hashes of a sample's turns and images, with no id, split or column. Duplicates share one."""
    try:
        trajectory = trajectory_of(sample, dataset)
    except BadRow:
        return ()
    image_numbers = count()

    def without_codes(part: Any) -> Any:
        if isinstance(part, Video):
            return [without_codes(frame) for frame in part.frames], part.times
        return next(image_numbers) if isinstance(part, StoredCodes) else part

    sides = [
        [(turn.role, turn.loss, turn.fields, [*map(without_codes, turn.parts)]) for turn in side]
        for side in (trajectory.turns, trajectory.rejected)
    ]
    rest = trajectory.kind, trajectory.captions, trajectory.tools, trajectory.template_options
    return _keys_of(repr((sides, rest)).encode(), images)


def prompt_keys(sample: Sample, images: Sequence[_Image], as_prompt: bool) -> tuple[bytes, ...]:
    """Hashes of what a chat shares with its `--prompts-only` form, for one or the other of them."""
    if sample.kind not in CHAT_KINDS:
        return ()
    said = (part for part in sample.parts if part.role != "system" and part.kind != "thought")
    text = "".join(word for part in said for word in part.text.split())
    roles = (part.role for part in sample.parts if part.kind in IMAGE_KINDS)
    given = [image for image, role in zip(images, roles, strict=False) if role != "assistant"]
    return _keys_of(repr((as_prompt, text)).encode(), given)


def _keys_of(text: bytes, images: Sequence[_Image]) -> tuple[bytes, ...]:
    by_kind = zip(*(image.keys for image in images), strict=True) if images else [()]
    return tuple(xxh3_128_digest(b"".join([text, *keys])) for keys in by_kind if all(keys))


class _Question(NamedTuple):
    """A user's turn, or a whole document, whatever its letter case and white space."""

    key: bytes
    #: What it is asked of: the first given image, the opening question, or nothing.
    subject: bytes
    is_specific: bool

    @property
    def doubtful_key(self) -> bytes:
        return b"?" + self.key


def _questions_of(sample: Sample, images: Sequence[_Image]) -> Iterator[_Question]:
    is_document = sample.kind in ("document", "text")
    parts = [part for part in sample.parts if is_document or part.role == "user"]
    given = (key for image in images if image.is_given for key in image.keys if key)
    subject = b"" if is_document else next(given, b"")
    min_words = _MIN_WORDS_WITH_IMAGE if subject else _MIN_WORDS_AFTER_TEXT
    for _, turn in groupby(parts, lambda part: part.turn):
        words = " ".join(part.text for part in turn).casefold().split()
        if words:
            text = " ".join(words).encode()
            key = xxh3_128_digest(text)
            length = max(len(words), len(text) // _BYTES_PER_WORD)
            yield _Question(key, subject, is_specific=length >= min_words)
            subject = subject or key


# A stored sample as the trajectory that it was built from.


class ImageForm(Enum):
    """What stands for a stored image. Where its file was not kept, it is always its codes."""

    CODES = auto()
    FILES = auto()
    #: Files for a video's frames, and codes for the other images.
    FRAME_FILES = auto()


def trajectory_of(
    sample: Sample, dataset: BuiltDataset, form: ImageForm = ImageForm.CODES, with_ids: bool = False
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
