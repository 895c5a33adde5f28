"""What a location is: a dataset, an unfinished build, or one tar, perhaps within either.

Each is opened as a `Catalog`, so that subcommands need not care.
"""

import argparse
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format.manifest import Manifest
from wds_load.format.progress import BuildProgress
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.build_files import read_progress, with_piles
from wds_load.index.catalog import Catalog
from wds_load.index.dataset_files import read_manifest
from wds_load.index.selection import Selection
from wds_load.index.where import parse_where
from wds_load.inspect.catalogs import catalog_from_sidecars, lone_catalog
from wds_load.inspect.invariants import check_identity
from wds_load.layout.vocabulary import Vocabulary
from wds_load.reading.prefetch import read_samples
from wds_load.storage import Store, open_parent, open_store, redact, scheme_of

_SHARD_PATH = re.compile(r"(.*)/(shards/[^/]+/[^/]+/[^/]+\.tar)")


@dataclass(frozen=True)
class Inspected:
    """A tar that no dataset lists has `tar`, its name in `store`, in place of a manifest."""

    url: str
    state: str
    store: Store
    manifest: Manifest | None
    tar: str = ""
    progress: BuildProgress | None = None

    @property
    def units(self) -> tuple[int, int] | None:
        """How many of an unfinished build's units are done, and how many it has."""
        done = self.progress
        return (len(done.markers), len(done.plan.units)) if done else None

    @property
    def may_have_columns(self) -> bool:
        """Only a finished dataset's manifest says whether any were kept."""
        if self.manifest and self.state == "finished":
            return "columns" in self.manifest.statistics
        return True

    @cached_property
    def catalog(self) -> Catalog:
        if self.manifest is None:
            return lone_catalog(self.store, self.tar)
        if self.state == "finished":
            return Catalog([(self.store, self.manifest)])
        if not self.manifest.shards:
            raise DatasetError(f"the build in {self.url} has not yet finished any sample")
        return catalog_from_sidecars(self.store, self.manifest)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return self.catalog.vocabulary if self.manifest else None

    def select(self, flags: argparse.Namespace, usual_split: str | None = None) -> Selection:
        """The samples that `add_selection_flags` ask for. One tar is taken whatever its split."""
        split = flags.split or (None if self.state == "tar" else usual_split)
        where = [condition for text in flags.where or () for condition in parse_where(text)]
        chosen = Selection.of(self.catalog).narrowed(
            split=split, tasks=flags.task, subset=flags.subset, where=where or None
        )
        if not len(chosen):
            raise DatasetError("no sample is left: check --split, --task, --subset and --where")
        return chosen

    def samples(self, rows: Ints) -> Iterator[Sample]:
        """Those samples, with every check of their structure. A loader trusts the checksums."""
        shards, starts, _ = self.catalog.members(rows)
        for shard, start, sample in zip(
            shards, starts, read_samples(self.catalog, rows), strict=True
        ):
            name = f"the sample at byte {start} of {self.catalog.describe(shard)}"
            sample.check()
            yield check_identity(sample, name)


def add_selection_flags(parser: argparse.ArgumentParser, usual_split: str = "all") -> None:
    add = parser.add_argument_group("which samples").add_argument
    add("--split", action="append", help=f"may be repeated (default: {usual_split})")
    add("--task", action="append", help="may be repeated (default: all)")
    add("--subset", metavar="FILE", help="only the samples that this subset file lists")
    add(
        "--where",
        action="append",
        metavar="CONDITION",
        help="on a kept column, as 'difficulty>=3'; may be repeated, and all must hold",
    )


def selection_text(flags: argparse.Namespace) -> str:
    """The flags that chose samples, less a subset file's folder. Empty if there were none."""
    subset = [redact(flags.subset).rpartition("/")[2]] if flags.subset else []
    given = {"task": flags.task, "split": flags.split, "subset": subset, "where": flags.where}
    return " ".join(f"--{name} {shlex.quote(v)}" for name in given for v in given[name] or ())


def open_target(location: str) -> Inspected:
    if _address(location)[0].endswith(".tar") and not os.path.isdir(location):
        return _open_tar(location)
    store = open_store(location)
    try:
        return Inspected(store.url, "finished", store, read_manifest(store))
    except MissingFileError:
        if (progress := read_progress(store)) is None:
            raise
    plan, shards = progress.plan, sorted(progress.shards, key=lambda s: (s.task, s.split))
    manifest = Manifest(
        **plan.recipe(),
        sources=plan.sources,
        shards=tuple(shards),
        index=(),
        statistics=_statistics(progress),
        package_version="",
    )
    whole = with_piles(store, progress.markers)
    return Inspected(store.url, "unfinished", whole, manifest, progress=progress)


def _statistics(progress: BuildProgress) -> dict[str, Any]:
    """The rejects and notices so far, as a manifest will have them."""
    notices: dict[str, dict[str, Any]] = {}
    for notice in (notice for marker in progress.markers for notice in marker.notices):
        notices.setdefault(notice.kind, asdict(notice) | {"count": 0})["count"] += notice.count
    rejects = Counter(reject.kind for reject in progress.rejects)
    return {"rejects": dict(rejects), "notices": [*notices.values()]}


def _address(location: str) -> tuple[str, str]:
    """A whole path or URL, and a URL's query."""
    if not scheme_of(location):
        return os.path.abspath(os.path.expanduser(location)), ""
    address, mark, query = location.partition("?")
    return address, mark + query


def _open_tar(location: str) -> Inspected:
    store, name = open_parent(location)
    url = store.describe(name)
    address, query = _address(location)
    if inside := _SHARD_PATH.fullmatch(address):
        try:
            above = open_target(f"{inside[1]}/{query}")
        except (MissingFileError, StoreError):
            # Access to one shard is no promise of access to what lies above it.
            above = None
        if above and above.manifest:
            shards = tuple(s for s in above.manifest.shards if s.tar.path == inside[2])[:1]
            if shards:
                manifest = replace(above.manifest, shards=shards, rejects=None, statistics={})
                return Inspected(url, "tar", above.store, manifest)
    return Inspected(url, "tar", store, None, name)
