"""A mixture's keys, checked against what its sources can serve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from wds_load.errors import DatasetError
from wds_load.format.manifest import SPLITS
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.compatible import check_compatible
from wds_load.index.selection import Names, select_rows
from wds_load.views import VIEWS
from wds_load.views.stored import Stored
from wds_load.views.view import Context, Examples, View, ViewSettings


@dataclass(frozen=True)
class Key:
    """One key of a mixture: a view of a source's `rows`, of every split.

    `speaker` is the catalog whose loaded tokenizer it shares with other keys.
    """

    source: str
    catalog: Catalog
    rows: Ints
    view: View
    speaker: Catalog

    def within(self, extent: Sequence[int]) -> "Key":
        """The key as it was before shards were appended, or datasets added to its source."""
        now = self.catalog.extent
        shards = self.catalog.shards_within([*extent, *[0] * len(now)][: len(now)])
        return replace(self, rows=self.rows[shards[self.catalog.shard_of(self.rows)]])

    def examples(self, split: Names, settings: ViewSettings) -> Examples | None:
        rows = _rows_in(self.catalog, self.rows, split)
        rows = rows[self.view.serves(self.catalog.counts, rows)]
        context = Context(self.catalog, self.speaker, settings)
        return self.view.examples(context, rows) if len(rows) else None


def find_keys(
    sources: Mapping[str, tuple[Catalog, Ints]], wanted: list[str], split: Names
) -> dict[str, Key]:
    """Look up the wanted keys.

    It refuses one with no example in that split, and a mix of models.
    """
    known: dict[str, tuple[str, View]] = {
        f"{name}/{view}": (name, VIEWS[view]) for name in sources for view in VIEWS
    }
    known |= {name: (name, Stored()) for name in sources}
    rows = {name: _rows_in(*source, split) for name, source in sources.items()}

    def served(key: str) -> bool:
        name, view = known[key]
        return bool(view.serves(sources[name][0].counts, rows[name]).any())

    keys: dict[str, Key] = {}
    speakers: dict[int, Catalog] = {}
    for key in wanted:
        if key not in known or not served(key):
            empty = key in known and not len(rows[known[key][0]])
            cause = f", since its source has no sample in the split {split!r}" if empty else ""
            others = ", ".join(sorted(filter(served, known))) or "none"
            raise DatasetError(f"the key {key!r} cannot be served{cause}. These can: {others}")
        name, view = known[key]
        catalog = sources[name][0]
        speaker = speakers.setdefault(catalog.manifest.tokenizer.eos_id, catalog)
        check_compatible(next(iter(speakers.values())).datasets[0], catalog.datasets[0])
        keys[key] = Key(name, *sources[name], view, speaker)
    return keys


def _rows_in(catalog: Catalog, rows: Ints, split: Names) -> Ints:
    """The rows in that split. A source may lack it, but a name that is no split's is refused."""
    if split is None:
        return rows
    absent = set(SPLITS) - set(catalog.names("split"))
    wanted = {split} if isinstance(split, str) else set(split)
    return select_rows(catalog, rows, split=wanted - absent)
