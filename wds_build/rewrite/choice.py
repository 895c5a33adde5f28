"""The samples that a rewrite keeps, and those of them that get new ids.

`--subset`, `--exclude` and `--where` are decided from the index alone. What depends on content
takes a pass over the samples, whose result the plan keeps. An append obeys OUT's `Lineage` too.
"""

import base64
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wds_build.config import BuildConfig
from wds_build.options import Affects
from wds_build.rewrite.content import (
    Candidate,
    LeftOut,
    held_out_keys,
    images_of,
    merge_remedy,
    prompt_keys,
    sift,
    twin_keys,
)
from wds_build.rewrite.datasets import BuiltDataset, Lineage, is_outdated, unless_damaged
from wds_build.rewrite.naming import joined_rows, listed_rows, new_ids, with_other_answers
from wds_build.rows.kept_columns import Joined
from wds_load.errors import DatasetError, UsageError
from wds_load.format.sample import ROW_CONTENT_BYTES, Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.filters import meets, no_such_column, parse_where, subset_rows, where_columns
from wds_load.index.ids import IdLookup, keys_in
from wds_load.index.selection import Damage
from wds_load.reading.samples import bound_keys, read_records, read_samples
from wds_load.storage import open_store
from wds_load.terminal import tracked

Mask = NDArray[np.bool_]

# A reason's number in `Choice._reasons`.
_KEPT = 0
_NUMBERS = {reason: number for number, reason in enumerate(LeftOut, 1)}
_BY_CONTENT = (LeftOut.EXCLUDE, LeftOut.IMAGE, LeftOut.PROMPT, LeftOut.DUPLICATE, LeftOut.LEAK)


class Choice:
    """Which of the datasets' samples are kept. Shards and rows are numbered as in `catalog`.

    `base` is the dataset that is appended to. `split_of` has a function for each of the inputs,
    which gives the split that a sample goes to. A repair makes no pass.
    """

    def __init__(
        self,
        config: BuildConfig,
        inputs: Sequence[BuiltDataset],
        base: BuiltDataset | None,
        joined: Joined,
        split_of: Sequence[Callable[[Sample], str]],
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._base = base
        self._joined = joined
        self._split_of = split_of
        #: The datasets that `--decontaminate` names.
        self.held_out = [BuiltDataset.open(location) for location in config.decontaminate]
        for dataset, other in product(inputs, self.held_out):
            _check_comparable(dataset, other)
        # Their tokenizers and templates may differ, which those of a list that is loaded may not.
        recipe = inputs[0].manifest.recipe()
        self.catalog = Catalog([(each.store, replace(each.manifest, **recipe)) for each in inputs])
        #: For each shard, the number of its dataset.
        self.dataset_of = [n for n, each in enumerate(inputs) for _ in each.manifest.shards]
        self._datasets = [*inputs, base] if base else inputs
        self._inherited = Lineage.merged([each.lineage for each in inputs])
        # What one of the datasets has taken down goes from all of them.
        taken_down = Lineage(excluded=self._inherited.excluded)
        self._before = standing_rules(config, base).extended(taken_down)
        self._reasons = np.full(len(self.catalog), _KEPT, np.uint8)
        # The samples that the list of `--exclude` names.
        self._is_excluded = np.zeros(len(self.catalog), np.bool_)
        for reason, mask in self._left_out_by_index():
            self._reasons[mask & (self._reasons == _KEPT)] = _NUMBERS[reason]
        #: For each shard, what an earlier run's pass has found.
        self.saved: Sequence[Mapping[str, str]] | None = None
        #: By row, the ids of the kept samples that cannot keep their own.
        self.new_ids: dict[int, str] = {}
        self._is_decided = False
        self._lock = threading.Lock()

    @property
    def needs_pass(self) -> bool:
        config = self._config
        before = self._before
        excludes = any(before.excluded - each.lineage.excluded for each in self._datasets)
        by_rules = before.held_out or before.dedupe or excludes
        by_flags = self.held_out or config.dedupe
        return bool(by_rules or by_flags or self._checks_splits) and not config.repair

    def lineage(self) -> Lineage:
        """That of the dataset that is being made."""
        excluded = self._excluded_keys() if self._is_excluded.any() else frozenset()
        listed = frozenset(() if self._config.subset is None else ["--subset"])
        own = self._rules.extended(Lineage(excluded=excluded, unrepeatable=listed))
        if self._base:
            return own.extended(replace(self._inherited, where=(), dedupe=False))
        return self._inherited.extended(own)

    def kept_mask(self, shard: int) -> Mask:
        # Not decided before it is needed, since a build that has begun has it in its plan.
        with self._lock:
            if not self._is_decided:
                self._decide()
                self._is_decided = True
        return np.asarray(self._reasons_in(shard) == _KEPT)

    def kept_rows(self, shard: int) -> Ints:
        return np.asarray(self.catalog.shard_starts[shard] + np.flatnonzero(self.kept_mask(shard)))

    def left_out(self, shards: Iterable[int]) -> dict[str, int]:
        """How many samples of those shards each reason has left out."""
        counts = np.zeros(len(LeftOut) + 1, np.int64)
        for shard in shards:
            counts += np.bincount(self._reasons_in(shard), minlength=len(counts))
        counts[_NUMBERS[LeftOut.SEEN]] = 0
        return {reason.value: int(counts[n]) for reason, n in _NUMBERS.items() if counts[n]}

    def save(self, shard: int) -> dict[str, str]:
        """The pass's result for the plan: by reason, a bit in base64 for each sample."""
        masks = {reason: self._reasons_in(shard) == _NUMBERS[reason] for reason in _BY_CONTENT}
        # Not those that the list names, or a run with a shorter one would pass for the same.
        start, end = self.catalog.shard_starts[shard : shard + 2]
        masks[LeftOut.EXCLUDE] &= ~self._is_excluded[start:end]
        return {
            reason.value: base64.b64encode(np.packbits(mask).tobytes()).decode()
            for reason, mask in masks.items()
            if mask.any()
        }

    def _reasons_in(self, shard: int) -> NDArray[np.uint8]:
        """A view of the shard's part of `_reasons`."""
        starts = self.catalog.shard_starts
        return self._reasons[starts[shard] : starts[shard + 1]]

    @cached_property
    def _rules(self) -> Lineage:
        """Those of the dataset that is appended to, and those of the flags."""
        return self._before.extended(rules_of(self._config, self.held_out))

    # From the index.

    def _left_out_by_index(self) -> Iterator[tuple[LeftOut, Mask]]:
        """Each filter that applies, with a mask of the samples that it would leave out."""
        config = self._config
        catalog = self.catalog
        if self._base:
            yield LeftOut.SEEN, self._seen()
        if config.subset is not None:
            listed = listed_rows(catalog, config.subset, "--subset")
            yield LeftOut.SUBSET, ~np.isin(np.arange(len(catalog)), listed)
        if config.exclude is not None:
            listed = listed_rows(catalog, config.exclude, "--exclude", self._before.excluded)
            self._is_excluded[with_other_answers(catalog, listed)] = True
            yield LeftOut.EXCLUDE, self._is_excluded
        for where in self._before.extended(rules_of(config, ())).where:
            if (self._reasons == _KEPT).any():
                columns = {name: self._column(name) for name in where_columns(where)}
                yield LeftOut.WHERE, ~meets(columns, where)
        if self._base and (config.subset is not None or config.exclude is not None):
            self._check_lists()

    def _seen(self) -> Mask:
        """The samples from files of rows that the dataset in OUT has dealt with."""
        assert self._base is not None
        keys = self.catalog.keys
        known_files = set(self._before.files)
        known_shards = {file.path[6:26] for file in self._base.manifest.sources}
        is_known = [shard.tar.sha256[:20] in known_shards for shard in self.catalog.shards]
        sizes = np.diff(self.catalog.shard_starts)
        seen = np.repeat(is_known, sizes)
        owners = np.repeat(self.dataset_of, sizes)
        for number, dataset in enumerate(self._inputs):
            by_path: defaultdict[str, set[bool]] = defaultdict(set)
            for file in dataset.lineage.files:
                by_path[file.path].add(file in known_files)
            if mixed := [path for path, answers in by_path.items() if len(answers) > 1]:
                raise DatasetError(
                    f"{dataset.store.url} has samples of several files called "
                    f"{mixed[0]}, of which the dataset has only some. A merge tells them apart: "
                    f"{merge_remedy(self._base, self._inputs)}"
                )
            is_known = [by_path[path] == {True} for path in keys.files]
            seen |= (owners == number) & np.array(is_known)[keys.column("file")]
        return seen

    def _check_lists(self) -> None:
        """Refuse a `--subset` or `--exclude` that would change what is already in OUT."""
        assert self._base is not None
        config = self._config
        is_stored = (
            IdLookup(keys_in(self._base.catalog.keys)).find(keys_in(self.catalog.keys))[1] > 0
        )
        clashes = int(is_stored[self._is_excluded].sum())
        has_all_listed = self._base.manifest.statistics.get("left_out", {}).keys() <= {"--subset"}
        if config.subset is not None and has_all_listed and not self._base.manifest.rejects:
            listed = np.isin(np.arange(len(is_stored)), subset_rows(self.catalog, config.subset))
            was_seen = self._reasons == _NUMBERS[LeftOut.SEEN]
            clashes += int((was_seen & (listed != is_stored)).sum())
        if clashes:
            raise DatasetError(
                f"--subset or --exclude chooses otherwise than {self._base.store.url} did, for "
                f"{clashes:,} samples, and an append only adds new ones: name another OUT"
            )

    def _column(self, name: str) -> list[Any]:
        """Each sample's value of a column, as it will be once the files are joined."""
        keys = self.catalog.keys
        files = [file for file in self._joined.files if name in file.table.column_names]
        if not files and name not in keys.kept:
            raise no_such_column("--where", name, keys.kept)
        values = keys.kept_values(name)
        for file in files:
            rows = joined_rows(self.catalog, file, self._joined.on)
            matched = np.flatnonzero(rows >= 0)
            column = file.table[name].take(rows[matched])
            if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
                column = pa.array(column.to_numpy().astype(np.float64), from_pandas=True)
            for row, value in zip(matched.tolist(), column.to_pylist(), strict=True):
                values[row] = value
        return values

    # From the samples.

    @cached_property
    def _checks_splits(self) -> bool:
        """Whether datasets are put together of which one may hold out another's images."""
        known = set(self._before.files)
        strangers = [each for each in self._inputs if known.isdisjoint(each.lineage.files)]
        is_merge = len(self._inputs) > 1 or bool(self._base and strangers)
        splits = {shard.split for each in self._datasets for shard in each.manifest.shards}
        holds_out = splits != {"train"} or bool(self._config.given_values(Affects.SPLITS))
        return is_merge and holds_out and sum(each.has_images for each in self._datasets) > 1

    def _decide(self) -> None:
        if self.needs_pass and self.saved is not None:
            self._restore(self.saved)
        elif self.needs_pass:
            rows = np.flatnonzero(self._reasons == _KEPT)
            candidates = self._candidates(rows)
            reasons = sift(candidates, self._rules, self._base, self._checks_splits, self._inputs)
            self._reasons[rows] = [_NUMBERS[reason] if reason else _KEPT for reason in reasons]
        kept = np.flatnonzero(self._reasons == _KEPT)
        if not len(kept) and not self._base:
            by_reason = self.left_out(range(len(self.dataset_of)))
            counts = ", ".join(f"{n:,} by {reason}" for reason, n in by_reason.items())
            raise DatasetError(f"every sample is left out, so there is no dataset: {counts}")
        if (len(self._inputs) > 1 or self._base) and not self._config.repair:
            self.new_ids = new_ids(self.catalog, kept, self._base, self._config.new_ids)

    def _restore(self, saved: Sequence[Mapping[str, str]]) -> None:
        for shard, left_out in enumerate(saved):
            reasons = self._reasons_in(shard)
            for reason, text in left_out.items():
                packed = np.frombuffer(base64.b64decode(text), np.uint8)
                mask = np.unpackbits(packed, count=len(reasons)).astype(bool)
                reasons[mask] = _NUMBERS[LeftOut(reason)]

    def _candidates(self, rows: Ints) -> Iterator[Candidate]:
        samples = tracked(read_samples(self.catalog, rows), len(rows), "samples")
        for sample, shard in zip(samples, self.catalog.shard_of(rows), strict=True):
            number = self.dataset_of[shard]
            yield Candidate(sample, self._inputs[number], self._split_of[number](sample), number)

    def _excluded_keys(self) -> frozenset[bytes]:
        """The excluded samples' rows, and their `twin_keys` unless the list has spared a twin."""
        catalog = self.catalog
        # Twins have one length and, unless a column gives their groups, one split score.
        alike = catalog.keys.column("split_score")
        if any(each.splits.group_by or len(each.merged_splits) > 1 for each in self._inputs):
            alike = catalog.counts.column("tokens")
        rows = np.flatnonzero(np.isin(alike, alike[self._is_excluded]))
        gone: set[bytes] = set()
        staying: set[bytes] = set()
        for shard, own in enumerate(np.split(rows, rows.searchsorted(catalog.shard_starts[1:-1]))):
            dataset = self._inputs[self.dataset_of[shard]]
            with unless_damaged():
                records = read_records(catalog, own, Damage("skip", max_damaged=len(own)))
                for row, record in zip(own, records, strict=True):
                    if isinstance(record, Sample):
                        images = images_of(record, dataset)
                        keys = twin_keys(record, dataset, images)
                        keys += prompt_keys(record, images, as_prompt=record.kind != "prompt")
                        (gone if self._is_excluded[row] else staying).update(keys)
        contents = bound_keys(catalog, np.flatnonzero(self._is_excluded))["content"]
        starts = contents.astype(f"V{ROW_CONTENT_BYTES}").tolist()
        return frozenset(filter(any, starts)) | (gone - staying)


def standing_rules(config: BuildConfig, base: BuiltDataset | None) -> Lineage:
    """The lineage of the dataset that is appended to, or else the rules of that of `--reuse`."""
    lent = lent_lineage(config)
    if not (base or config.drop_filters):
        return replace(lent, files=())
    own = base.lineage if base else Lineage()
    return own.extended(Lineage(excluded=lent.excluded))


def lent_lineage(config: BuildConfig) -> Lineage:
    """That of the dataset which `--reuse` names, if any."""
    lender = _lender(config)
    return lender.lineage if lender else Lineage()


def spared_rows(config: BuildConfig) -> Counter[tuple[str, bytes]]:
    """By file and content, how many copies of an excluded row the dataset of `--reuse` has kept."""
    lender = _lender(config)
    if not (lender and lender.lineage.excluded):
        return Counter()
    keys, gone = lender.catalog.keys, lender.lineage.excluded
    contents = keys_in(keys)["content"].astype("V8").tolist()
    rows = zip(keys.column("file").tolist(), contents, strict=True)
    return Counter((keys.files[n], each) for n, each in rows if each[:ROW_CONTENT_BYTES] in gone)


def _lender(config: BuildConfig) -> BuiltDataset | None:
    return BuiltDataset.find(open_store(config.reuse)) if config.reuse else None


def rules_of(config: BuildConfig, held_out: Sequence[BuiltDataset]) -> Lineage:
    """What the flags `--where`, `--dedupe` and `--decontaminate` mean."""
    return Lineage(
        where=() if config.where is None else (where_filter(config.where),),
        dedupe=config.dedupe,
        held_out=held_out_keys(held_out),
    )


def where_filter(where: Any) -> Any:
    """The command's conditions, or a Python caller's, in pyarrow's notation and as JSON."""
    if not isinstance(where, list | tuple):
        return where
    conditions: list[Any] = []
    for given in where:
        conditions += parse_where(given) if isinstance(given, str) else [given]
    return _as_json(conditions)


def _as_json(value: Any) -> Any:
    """A filter as JSON that is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value), key=repr)
    if isinstance(value, list | tuple | range):
        return [_as_json(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _check_comparable(dataset: BuiltDataset, other: BuiltDataset) -> None:
    """Refuse two datasets whose images would never be found equal, even if they were."""

    def encoding(each: BuiltDataset) -> tuple[object, ...]:
        settings = each.manifest.settings
        return each.manifest.vision, settings.get("max_long_edge"), settings.get("crop")

    both = (dataset, other)
    by_pictures = not any(is_outdated(each.manifest) for each in both)
    by_codes = encoding(dataset) == encoding(other)
    by_files = all(each.kept_images or not each.splits.group_by for each in both)
    if dataset.has_images and other.has_images and not (by_pictures or by_codes or by_files):
        raise UsageError(
            f"--decontaminate cannot compare the images of {dataset.store.url} and "
            f"{other.store.url}: one was built with --group-by, so build the second with the first "
            "one's encoder and --max-long-edge"
        )
