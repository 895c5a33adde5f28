"""The feeds that a mixture's sources give, as they are today or as a saved state knew them."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from wds_load.errors import DatasetError, StateError
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.selection import Names
from wds_load.reading.damage import Damage
from wds_load.reading.mixture.feed import Feed, Stock, items_for
from wds_load.sampling.epoch import CostFunction, OrderSettings
from wds_load.sampling.mixture.places import Edition
from wds_load.views.keys import Key, find_keys
from wds_load.views.view import ViewSettings


@dataclass(frozen=True)
class Supply:
    """What feeds are made from. `sources` and `damage` are by a source's name."""

    sources: Mapping[str, tuple[Catalog, Ints]]
    damage: Mapping[str, Damage]
    keys: Mapping[str, Key]
    split: Names
    viewing: ViewSettings
    cost: CostFunction | None

    def stocks(self, names: Iterable[str]) -> list[Stock]:
        """The stock of each of those keys that has examples in the split."""
        return [stock for name in names if (stock := self._stock(name, self.keys[name]))]

    def feeds(self, names: Iterable[str], order: OrderSettings) -> dict[str, Feed]:
        return _sharing(self.stocks(names), order)

    def earlier(self, present: Feed, edition: Edition, order: OrderSettings) -> Feed:
        """The feed that plans that edition of a key, from which today's must have grown."""
        if edition._replace(extent=present.edition.extent) == present.edition:
            return present
        name, settings = present.key, order.in_version(edition.plan)
        supply = self if settings.balance else replace(self, cost=None)
        stock = supply._stock(name, self.keys[name].within(edition.extent))
        feed = stock and Feed(stock, replace(settings, pool_bytes=edition.pool_bytes))
        if not feed or feed.edition._replace(extent=edition.extent) != edition:
            raise _other_samples(name, edition.samples, present.samples)
        return feed

    def first_release(self, saved: Mapping[str, str], order: OrderSettings) -> dict[str, Edition]:
        """The editions of a state that has only a hash for each key's dataset and rows."""
        try:
            keys = find_keys(self.sources, list(saved), self.split)
        except DatasetError as error:
            raise StateError(
                "the saved state is of an earlier release, and needs the sources of all its keys "
                f"this once, even of those that now have no weight: {error}"
            ) from None
        stocks, extents = [], {}
        for name, key in keys.items():
            # Such a dataset had one piece of index, and an append adds others.
            catalog, first = key.catalog, tuple(m.index[0].shards for _, m in key.catalog.datasets)
            same = str(saved[name]).startswith(catalog.fingerprint)
            extent = extents[name] = catalog.extent if same else first
            stock = replace(self, cost=None)._stock(name, key.within(extent))
            if not stock or (found := _first_name(stock, extent)) != saved[name]:
                raise _other_samples(name, saved[name], found if stock else "empty")
            stocks.append(stock)
        feeds = _sharing(stocks, order.in_version(1))
        return {name: feed.edition._replace(extent=extents[name]) for name, feed in feeds.items()}

    def _stock(self, name: str, key: Key) -> Stock | None:
        if not (examples := key.examples(self.split, self.viewing)):
            return None
        items = items_for(key.catalog, examples, self.cost)
        return Stock(name, key.catalog, self.damage[key.source], examples, items)


def _sharing(stocks: list[Stock], order: OrderSettings) -> dict[str, Feed]:
    """Feeds that share `pool_bytes`. With `global_batches`, one buffer serves all of them."""
    needs = {stock.key: int(stock.items.sizes.sum(dtype=np.int64)) for stock in stocks}
    pools = {} if order.global_batches else share_out(order.pool_bytes, needs)
    sizes = (pools.get(stock.key, order.pool_bytes) for stock in stocks)
    return {
        stock.key: Feed(stock, replace(order, pool_bytes=size))
        for stock, size in zip(stocks, sizes, strict=True)
    }


def share_out(total: int, needs: Mapping[str, int]) -> dict[str, int]:
    """Equal parts of `total`, except that what a small key does not need goes to the others."""
    parts = {}
    for done, key in enumerate(sorted(needs, key=lambda key: (needs[key], key))):
        parts[key] = max(1, min(needs[key], total // (len(needs) - done)))
        total -= parts[key]
    return parts


def _first_name(stock: Stock, extent: tuple[int, ...]) -> str:
    """The first release's name for those examples, whose rows it numbered within that extent."""
    catalog, rows = stock.catalog, stock.examples.rows
    shards = catalog.shards_within(extent)
    appended = np.cumsum(np.diff(catalog.shard_starts) * ~shards)
    then = rows - appended[catalog.shard_of(rows)]
    return f"{catalog.fingerprint_of(shards)}:{hashlib.sha256(then.data).hexdigest()[:12]}"


def _other_samples(key: str, then: str, now: str) -> StateError:
    return StateError(
        f"the saved state is of another dataset: what {key!r} takes from its datasets was {then!r} "
        f"and is now {now!r}, and no append explains that. Use the saved dataset, split and "
        "balance function, or give the source another name and load with reweight=True to begin "
        "it anew."
    )
