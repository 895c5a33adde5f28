"""The split that a whole file is for: by its path, by the dataset's card, or by Energon's list.

A word such as `test` or `dev` is also plain English. So a name holds a file out only with evidence,
and is otherwise in doubt, which a build refuses until `--split-of` decides.
"""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any

from braceexpand import braceexpand

from wds_build.pipeline.splits import (
    SPLIT_NAMES,
    named_split,
    says_only_a_split,
    split_of_label,
    words_of,
)
from wds_build.readers.file_reader import FileReader
from wds_build.readers.layouts import LooseReader, split_ending, stem_of
from wds_build.readers.listing import Listing, starts_with_match
from wds_build.readers.metadata import SplitLists, parse_yaml
from wds_load.errors import DatasetError
from wds_load.storage import open_parent, open_store, redact, scheme_of

MAX_CARD_BYTES = 16 << 20
MAX_SHARDS = 1_000_000

_PLAIN_ENGLISH = {"test", "testing", "eval", "evaluation", "dev", "valid", "validation"}
# A name that ends as `gsm8k_test` does, and not as a kind of test.
_ENDS_ON_A_SPLIT = re.compile(
    r"(.* )?(?!(unit|blood|turing|stress|load|pen|iq|ab|input|form|cross) )\w+ (test|validation)"
)
# The Hub begins a shard's name with that of its split, such as `test_sft`.
_HUB_SHARD = re.compile(r"(test|validation)_\w+-\d+(-of-.*)?\.parquet")
# Whole names that hint at held-out rows, beside a file that is named for training.
_HINT = re.compile(r"tests|tst|evals|validate|bench(marks?)?|(test|val|valid|dev|eval)data")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"\s*---[ \t\r]*\n(.*?)\n---", re.DOTALL)
# How far above SOURCE a card is looked for. The Hub's files lie as deep as `NAME/data/train/`.
_LEVELS_ABOVE = 3


@dataclass(frozen=True)
class FileSplit:
    """`split` is `None` if nothing names one. With a `doubt`, it is only the likelier reading."""

    split: str | None = None
    doubt: str = ""
    #: Whether a flag has said so.
    is_given: bool = False

    @property
    def is_held_out(self) -> bool:
        return self.split not in (None, "train")


class FileSplits:
    """Finds the splits of a listing's files of rows."""

    def __init__(self, listing: Listing, files: Sequence[FileReader], lists: SplitLists) -> None:
        paths = [path for file in files for path in _paths_to_judge(file)]
        self._lists = lists
        self._listing = listing
        root = listing.root
        self._root = (
            redact(root).rstrip("/")
            if scheme_of(root)
            else os.path.abspath(os.path.expanduser(root))
        )
        self._cards = {file.path for file in listing.files if file.path.endswith("README.md")}
        # A glob, or SOURCE below a --source-root, passes by the cards in the folders on its way.
        first_folders = _starts(listing.files[0].path)[:-1] if listing.files else []
        self._cards.update(f"{folder}/README.md" for folder in first_folders)
        self._declared_in = cache(self._read_declared)
        self._energon_in = cache(_energon_lists)
        self._saved_in = cache(_saved_split)
        self._all_are_named = all(map(named_split, paths))
        self._has_training = "train" in map(named_split, paths)
        self._splits_by_pattern: dict[str, set[str]] = {}
        for path in paths:
            for start in _starts(path):
                if split := named_split(posixpath.basename(start)):
                    self._splits_by_pattern.setdefault(_pattern_of(start), set()).add(split)

    def of(self, file: FileReader) -> FileSplit:
        """The split of all a file's rows, as far as the file's name, a card or a list says."""
        if not stem_of(file.path).isdecimal() and (listed := self._lists.of_path(file.path)):
            return FileSplit(listed)
        return max(map(self._of_path, _paths_to_judge(file)), key=lambda each: each.doubt)

    def _of_path(self, path: str) -> FileSplit:
        named = self._by_name(path)
        declared = set(self._declared(path))
        # A card may list a file again under a name of its own, such as `small`.
        unclear = declared.difference(SPLIT_NAMES)
        declared -= unclear
        if unclear and not declared and not named.split:
            return FileSplit("test", f"is listed for {min(unclear)[:60]}, and not for train")
        if len(declared) > 1:
            return FileSplit("test", f"is listed for {' and for '.join(sorted(declared))}")
        is_surely_held_out = named.is_held_out and not named.doubt
        if declared == {"train"} and is_surely_held_out:
            # The Hub calls the only split of a folder such as `test/` its `train`.
            is_only_split = named_split(posixpath.basename(path)) == "train"
            return named if is_only_split else FileSplit(named.split, "is listed for train")
        if not named.split and path.endswith(".arrow"):
            named = self._saved_in(posixpath.dirname(f"{self._root}/{path}"))
        if declared:
            return FileSplit(declared.pop())
        return named if named.is_held_out else self._by_root(named)

    # Names

    def _by_name(self, path: str) -> FileSplit:
        named = [start for start in _starts(path) if named_split(posixpath.basename(start))]
        names = [posixpath.basename(start) for start in named]
        splits = [named_split(name) for name in names]
        for start, split in reversed(list(zip(named, splits, strict=True))):
            if split != "train" and self._is_surely_a_split(start):
                return FileSplit(split)
        if not names:
            return self._by_hint(split_ending(path)[0])
        if splits[-1] == "train" or any(map(says_only_a_split, names)):
            return FileSplit("train")
        words = words_of(split_ending(names[-1])[0])
        ends_on_it = _ENDS_ON_A_SPLIT.fullmatch(" ".join(words)) and "train" not in words
        if ends_on_it and self._all_are_named:
            return FileSplit(splits[-1])
        return FileSplit(splits[-1], f"may be named for the {splits[-1]} split")

    def _by_hint(self, stem: str) -> FileSplit:
        """For a path with no word for a split, which may still be `myTest` or `benchmark`."""
        split = split_of_label(stem)
        names = ("".join(words_of(name)) for name in stem.split("/"))
        if not split and self._has_training and any(map(_HINT.fullmatch, names)):
            split = "test"
        if split in (None, "train"):
            return FileSplit()
        return FileSplit(split, f"may be named for the {split} split")

    def _is_surely_a_split(self, path: str) -> bool:
        """Whether the last name of a path, which has a word for a split, can only mean that."""
        name = posixpath.basename(path)
        words = [word for word in words_of(name) if word in SPLIT_NAMES]
        if "train" in words:
            return False
        has_twin = len(self._splits_by_pattern.get(_pattern_of(path), ())) > 1
        if has_twin or says_only_a_split(name) or words[-1] not in _PLAIN_ENGLISH:
            return True
        if _HUB_SHARD.fullmatch(name):
            return True
        return not scheme_of(self._root) and _has_training_twin(f"{self._root}/{path}")

    def _by_root(self, named: FileSplit) -> FileSplit:
        """What the folders at and above the root add. They may be anybody's `~/dev` or `~/test`."""
        if self._root_beside_training:
            return FileSplit(self._root_beside_training)
        name = posixpath.basename(self._root)
        split = named_split(name)
        if split == "train" or not says_only_a_split(name):
            return named
        was_typed = name in self._listing.root.split("/")
        if named.split and not was_typed:
            return named
        is_sure = was_typed and not named.split and len(words_of(name)) == 1
        return FileSplit(split, "" if is_sure else f"lies in a folder named {name}")

    @cached_property
    def _root_beside_training(self) -> str | None:
        """The split of the root, or of a folder above it, that lies beside one for training."""
        for folder in self._root_and_above():
            split = named_split(posixpath.basename(folder))
            if split not in (None, "train") and _has_training_twin(folder):
                return split
        return None

    def _root_and_above(self) -> list[str]:
        scheme, mark, path = self._root.rpartition("://")
        if scheme in ("http", "https"):
            return []
        folders = [scheme + mark + start for start in _starts(path) if start]
        # The Hub's folders begin at `datasets/OWNER/NAME`.
        return folders[2 if scheme == "hf" else 0 :][::-1][: _LEVELS_ABOVE + 1]

    # Cards

    def excluded(self, path: str) -> set[str]:
        """The keys of the tar's samples that Energon's list excludes, with `""` for all of it."""
        keys: set[str] = set()
        for folder in self._folders(path) if ".tar" in path else ():
            shard = f"{self._root}/{path}".removeprefix(f"{folder}/")
            keys.update(self._energon_in(folder)[1].get(shard, ()))
        return keys

    def _folders(self, path: str) -> list[str]:
        below = [f"{self._root}/{start}" for start in _starts(path)[:-1]]
        return [*self._root_and_above(), *below]

    def _declared(self, path: str) -> Iterator[str]:
        """The splits for which the cards in the file's folders list it."""
        whole = f"{self._root}/{path}"
        for folder in self._folders(path):
            parts = whole.removeprefix(f"{folder}/").split("/")
            by_path, by_pattern = self._declared_in(folder, ".tar" in path)
            yield from by_path.get("/".join(parts), ())
            for pattern, split in by_pattern:
                # `FOLDER/*` stands for loose files, of any ending.
                stem = [*pattern[:-1], pattern[-1].partition(".")[0]] if "*" in path else pattern
                if starts_with_match(parts, stem):
                    yield split

    def _read_declared(
        self, folder: str, has_tars: bool
    ) -> tuple[dict[str, list[str]], list[tuple[list[str], str]]]:
        """A folder's declared splits: those of each plain path, and each glob's with its parts."""
        entries: list[tuple[Any, Any]] = []
        card = f"{folder}/README.md"
        is_unlisted = (
            folder.startswith(f"{self._root}/")
            and card.removeprefix(f"{self._root}/") not in self._cards
        )
        front_matter = None if is_unlisted else _FRONT_MATTER.match(_text_if_any(card))
        if front_matter and "data_files" in front_matter[1]:
            entries += _card_entries(parse_yaml(front_matter[1], card))
        if has_tars:
            entries += self._energon_in(folder)[0].items()
        by_path: dict[str, list[str]] = {}
        by_pattern = []
        for label, paths in entries:
            split = split_of_label(str(label)) or str(label)
            for path in map(posixpath.normpath, paths):
                if re.search(r"[*?[]", path):
                    by_pattern.append((path.split("/"), split))
                else:
                    by_path.setdefault(path, []).append(split)
        return by_path, by_pattern


def _paths_to_judge(file: FileReader) -> list[str]:
    """The paths that say which split a file is for. Those of `FOLDER/*_test_*` are its members."""
    if isinstance(file, LooseReader) and file.path.endswith("_*"):
        return [part.path for part in file.parts]
    return [file.path]


def _starts(path: str) -> list[str]:
    """`a`, `a/b` and `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _pattern_of(path: str) -> str:
    """What the paths of one set's splits have in common."""
    folder, name = posixpath.split(path)
    words = ["*" if word in SPLIT_NAMES else word for word in words_of(split_ending(name)[0])]
    return posixpath.join(folder, " ".join(words))


def _has_training_twin(location: str) -> bool:
    """Whether a file or folder lies beside one that has `train` in its name's place of a split."""
    folder, name = posixpath.split(location)
    twins = {_SPLIT_WORD.sub(word, name) for word in ("train", "training", "Train")} - {name}
    if not scheme_of(location):
        return any(os.path.exists(f"{folder}/{twin}") for twin in twins)
    with suppress(DatasetError):
        return any(open_store(f"{folder}/{twin}").list() for twin in twins)
    return False


def _energon_lists(folder: str) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """From `split.yaml` or `split.json`: each split's shards, and each shard's excluded keys."""

    def expanded(patterns: Any) -> list[str]:
        return list(islice(chain(*map(braceexpand, _as_texts(patterns))), MAX_SHARDS))

    stem = f"{folder}/.nv-meta/split"
    content = parse_yaml(_text_if_any(f"{stem}.yaml") or _text_if_any(f"{stem}.json"), stem)
    excluded: dict[str, list[str]] = {}
    for entry in expanded(content.get("exclude")):
        stem, ending, key = entry.partition(".tar")
        excluded.setdefault(stem + ending, []).append(key.removeprefix("/"))
    parts = _mapping(content.get("split_parts"))
    return {label: expanded(shards) for label, shards in parts.items()}, excluded


def _saved_split(folder: str) -> FileSplit:
    """The split that `save_to_disk` has noted. `train` is its word for any that has no other."""
    noted = re.search(r'"_split": *"(\w+)', _text_if_any(f"{folder}/state.json"))
    split = split_of_label(noted[1]) if noted else None
    return FileSplit(None if split == "train" else split)


def _text_if_any(location: str) -> str:
    """A small file's text. Empty if it is absent, or is outside what the user may read."""
    with suppress(DatasetError):
        store, name = open_parent(location)
        return store.read(name, MAX_CARD_BYTES).decode("utf-8-sig", "replace")
    return ""


def _card_entries(card: dict[Any, Any]) -> Iterator[tuple[Any, list[str]]]:
    """Each split's name in the `configs` of a card on the Hub, and its paths or globs.

    In a config with no `train`, names such as `math` and `code` are only topics, and are left out.
    """
    configs = card.get("configs")
    for config in map(_mapping, configs if isinstance(configs, list) else ()):
        files = config.get("data_files")
        entries = map(_mapping, files) if isinstance(files, list) else ()
        pairs = [(entry.get("split"), entry.get("path")) for entry in entries]
        folder = str(config.get("data_dir") or "")
        pairs += _mapping(files).items()
        has_training = any(label == "train" for label, _ in pairs)
        for label, paths in pairs:
            if has_training or split_of_label(str(label)):
                yield str(label), [posixpath.join(folder, path) for path in _as_texts(paths)]


def _mapping(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _as_texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str)]
