"""A mixture's keys: its weights, checked against what its sources can serve."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from wds_load.errors import DatasetError
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.compatible import check_compatible
from wds_load.index.selection import Names, select_rows
from wds_load.views import VIEWS
from wds_load.views.stored import Stored
from wds_load.views.view import Context, Examples, View, ViewSettings


@dataclass(frozen=True)
class Opened:
    """A source, with its rows of every split."""

    catalog: Catalog
    rows: Ints

    def rows_of(self, split: Names) -> Ints:
        """None, and no error, where the dataset lacks the split."""
        present = {shard.split for shard in self.catalog.shards}
        wanted = present if split is None else {split} if isinstance(split, str) else set(split)
        return select_rows(self.catalog, self.rows, split=wanted & present)


@dataclass(frozen=True)
class Key:
    source: Opened
    view: View
    speaker: Catalog

    def examples(self, split: Names, settings: ViewSettings) -> Examples | None:
        catalog, rows = self.source.catalog, self.source.rows_of(split)
        rows = rows[self.view.serves(catalog.counts, rows)]
        context = Context(catalog, self.speaker, settings)
        return self.view.examples(context, rows) if len(rows) else None


def shares_of(weights: Mapping[str, float]) -> dict[str, float]:
    """The weights above 0, as shares. Rounded, so that their scale and order do not matter."""
    if not isinstance(weights, Mapping):
        raise ValueError("weights maps keys to numbers, as in {'cot': 1, 'photos/t2i': 3}")
    for key, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of {key!r} is {weight!r}: it must be a number, 0 or more")
    if not (total := math.fsum(weights.values())):
        raise ValueError("no key has a weight above 0")
    return {key: float(f"{float(w) / total:.12g}") for key, w in weights.items() if w}


def find_keys(sources: Mapping[str, Opened], wanted: list[str], split: Names) -> dict[str, Key]:
    """Refuses a key that has no example in that split, and sources of different models."""
    known: dict[str, tuple[str, View]] = {
        f"{name}/{view}": (name, VIEWS[view]) for name in sources for view in VIEWS
    }
    known |= {name: (name, Stored()) for name in sources}
    rows = {name: source.rows_of(split) for name, source in sources.items()}

    def served(key: str) -> bool:
        name, view = known[key]
        return bool(view.serves(sources[name].catalog.counts, rows[name]).any())

    keys: dict[str, Key] = {}
    speakers: dict[int, Catalog] = {}
    for key in wanted:
        if key not in known or not served(key):
            empty = key in known and not len(rows[known[key][0]])
            cause = f", since its source has no sample in the split {split!r}" if empty else ""
            others = ", ".join(sorted(filter(served, known))) or "none"
            raise DatasetError(f"the key {key!r} cannot be served{cause}. These can: {others}")
        name, view = known[key]
        catalog = sources[name].catalog
        speaker = speakers.setdefault(catalog.manifest.tokenizer.eos_id, catalog)
        check_compatible(next(iter(speakers.values())).datasets[0], catalog.datasets[0])
        keys[key] = Key(sources[name], view, speaker)
    return keys
