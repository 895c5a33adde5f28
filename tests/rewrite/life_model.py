"""What a dataset should hold after each change, in plain Python. It uses none of the product."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace

from tests.making import picture


@dataclass(frozen=True)
class Row:
    """`serial` tells rows apart, and is no part of a sample's turns. `image` is a seed or None."""

    serial: int
    question: str
    image: int | None
    level: int


@dataclass(frozen=True)
class Item:
    row: Row
    file: str
    number: int
    split: str
    score: int | None = None

    @property
    def turns(self):
        return self.row.question, self.row.image


class Refused(Exception):
    """The change cannot be made as it was asked for."""


@dataclass(frozen=True)
class Held:
    """A dataset's samples, the files of rows that it has dealt with, and its rules."""

    items: tuple = ()
    files: frozenset = frozenset()
    excluded: frozenset = frozenset()
    min_levels: frozenset = frozenset()
    dedupe: bool = False
    #: The turns of the excluded samples of which no twin stayed.
    excluded_turns: frozenset = frozenset()
    #: The test fraction and the seed of each dataset that was merged into it.
    splits: frozenset = frozenset([(0, 0)])

    @property
    def rule(self):
        """The fraction and the seed for more rows: those that are shared, or else 0."""
        return tuple(min(each) for each in zip(*self.splits, strict=True))


def split_of(row, file, rule):
    """By its file's name, or by a hash of the seed and of its image or else its question."""
    fraction, seed = rule
    group = row.question.encode() if row.image is None else picture(32, 32, row.image)
    digest = hashlib.sha256(b"%d\0" % seed + hashlib.sha256(group).digest()).digest()
    is_held_out = file.startswith("test") or int.from_bytes(digest[:8]) / 2**64 < fraction
    return "test" if is_held_out else "train"


def built(files, rule):
    """`files` has the rows of each file, by its name."""
    items = [
        Item(row, name, number, split_of(row, name, rule))
        for name in sorted(files)
        for number, row in enumerate(files[name])
    ]
    known = frozenset((name, tuple(rows)) for name, rows in files.items())
    return Held(tuple(items), known, splits=frozenset([rule]))


def split_anew(held, rule):
    items = tuple(replace(i, split=split_of(i.row, i.file, rule)) for i in held.items)
    return replace(held, items=items, splits=frozenset([rule]))


def _without_twins(items, stored=()):
    seen = {item.turns for item in stored}
    trained = {item.turns for item in stored if item.split == "train"}
    kept = []
    for item in sorted(items, key=lambda item: item.split == "train"):
        if item.split == "test" and item.turns in trained:
            raise Refused
        if item.turns not in seen:
            kept.append(item)
        seen.add(item.turns)
    return kept


def _checked(held):
    if not held.items:
        raise Refused
    return held


def appended(held, files):
    """With the rows of the files that are new, as far as its rules let them in."""
    names = {name for name, _ in held.files}
    more = built({name: rows for name, rows in files.items() if name not in names}, held.rule)
    if any(name in names and (name, tuple(rows)) not in held.files for name, rows in files.items()):
        raise Refused
    if len(held.splits) > 1:
        return appended_dataset(held, more)
    return _with_items(held, _let_in(held, more), more)


def appended_dataset(held, more):
    """With a dataset of other rows. Neither trains on an image that the other holds out."""
    if more.rule != held.rule:
        raise Refused
    items = _let_in(held, more)
    stay = merged([held, replace(more, items=items)]).items
    if stay[: len(held.items)] != tuple(held.items):
        raise Refused
    return _with_items(held, stay[len(held.items) :], more)


def _not_taken_down(by, part):
    """The items of `part`, less those that `by` has excluded and it has not knowingly kept."""
    rows, turns = by.excluded - part.excluded, by.excluded_turns - part.excluded_turns
    return [item for item in part.items if item.row not in rows and item.turns not in turns]


def _obeying(held, part):
    floor = max(held.min_levels, default=0)
    return [item for item in _not_taken_down(held, part) if item.row.level >= floor]


def _let_in(held, more):
    items = _obeying(held, more)
    return _without_twins(items, held.items) if held.dedupe else items


def merged_in_place_of_append(held, more):
    """The merge that a refused append names, which obeys the first dataset's rules."""
    parts = [replace(part, items=_obeying(held, part)) for part in (held, more)]
    return _checked(replace(merged(parts, dedupe=True), min_levels=held.min_levels))


def _with_items(held, items, more):
    if not items:
        return held
    return replace(held, items=(*held.items, *items), files=held.files | more.files)


def mended(held, files, rule):
    """The source as it is now, under the dataset's rules."""
    fresh = built(files, rule)
    spared = Counter((item.file, item.row) for item in held.items if item.row in held.excluded)
    obeying = _obeying(held, fresh)
    items = []
    for item in fresh.items:
        if item in obeying or spared[item.file, item.row] > 0:
            spared[item.file, item.row] -= 1
            items.append(item)
    items = _without_twins(items) if held.dedupe else items
    return _checked(replace(held, items=tuple(items), files=fresh.files, splits=fresh.splits))


def excluded(held, gone):
    items = tuple(item for item in held.items if item is not gone)
    turns = held.excluded_turns | ({gone.turns} - {item.turns for item in items})
    held = replace(held, items=items, excluded=held.excluded | {gone.row}, excluded_turns=turns)
    return _checked(held)


def filtered(held, level):
    items = tuple(item for item in held.items if item.row.level >= level)
    return _checked(replace(held, items=items, min_levels=held.min_levels | {level}))


def deduped(held):
    return replace(held, items=tuple(_without_twins(held.items)), dedupe=True)


def joined(held, scores):
    """`scores` are by row."""
    if not any(item.row in scores for item in held.items):
        raise Refused
    items = tuple(replace(item, score=scores.get(item.row, item.score)) for item in held.items)
    return replace(held, items=items)


def merged(parts, dedupe=False):
    """No part trains on an image that another holds out, and does not itself train on."""
    for other in parts:
        parts = [replace(part, items=_not_taken_down(other, part)) for part in parts]
    owned = [(number, item) for number, part in enumerate(parts) for item in part.items]
    if dedupe:
        kept = {id(item) for item in _without_twins([item for _, item in owned])}
        # One item may be in several parts, and then the first has it.
        owned = [(n, item) for n, item in owned if id(item) in kept and not kept.remove(id(item))]
    sides = {
        split: {(number, item.row.image) for number, item in owned if item.split == split}
        for split in ("train", "test")
    }
    held_out = {image for _, image in sides["test"] - sides["train"] if image is not None}
    items = [item for _, item in owned if item.split == "test" or item.row.image not in held_out]
    return Held(
        tuple(items),
        files=frozenset().union(*(part.files for part in parts)),
        excluded=frozenset().union(*(part.excluded for part in parts)),
        excluded_turns=frozenset().union(*(part.excluded_turns for part in parts)),
        splits=frozenset().union(*(part.splits for part in parts)),
        min_levels=frozenset.intersection(*(part.min_levels for part in parts)),
        dedupe=dedupe or all(part.dedupe for part in parts),
    )
