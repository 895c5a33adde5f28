"""A mixture's keys: each is a `Source`, made of one dataset and one view of it."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wds_load.errors import DatasetError, UsageError
from wds_load.format.lazy import cached_property
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.compatible import check_compatible
from wds_load.index.selection import Damage, Selection
from wds_load.sampling.filling import row_lengths
from wds_load.sampling.schedule import KeySnapshot
from wds_load.sampling.shuffle import OrderSettings
from wds_load.sampling.source import LengthLimit, Partition, Source, length_limits
from wds_load.views.registry import VIEWS, StoredView
from wds_load.views.view import (
    Draw,
    ExampleRequest,
    Examples,
    View,
    ViewContext,
    ViewSettings,
    uniforms,
)

#: Reads the records at some rows. The id of one that is left out stands in its place.
RecordReader = Callable[[Catalog, Ints, Damage], Iterable[Sample | str]]

# How many examples are made to learn how far the bounds are above the true lengths.
_PROBES = 64


@dataclass(frozen=True)
class KeyView:
    """How one key makes examples. `tokenizer_owner` is the catalog whose tokenizer it shares."""

    key: str
    view: View
    settings: ViewSettings
    tokenizer_owner: Catalog
    seed: int

    def examples(self, catalog: Catalog, rows: Ints) -> Examples | None:
        rows = rows[self.view.serves(catalog.counts, rows)]
        context = ViewContext(catalog, self.tokenizer_owner, self.settings, self.key)
        return self.view.examples(context, rows) if len(rows) else None

    def make(
        self,
        partition: Partition,
        records: Sequence[tuple[Sample, int]],
        epoch: int,
        slot: int,
        direction: float | None = None,
    ) -> list[Sample]:
        if direction is None:
            # All ranks of a slot draw the same, so that they use the same heads.
            direction = uniforms("turn", self.seed, self.key, slot)[0]
        assert partition.examples is not None
        in_partition = (partition.number,) if partition.number else ()
        wanted = []
        for record, number in records:
            name = self.seed, self.key, epoch, number, *in_partition
            caption, dropout, wording, task = uniforms(*name)
            draw = Draw(caption, dropout, wording, task, direction, uniforms("images", *name)[0])
            wanted.append(ExampleRequest(record, number, draw))
        return partition.examples.make(wanted)


@dataclass(frozen=True)
class MixtureDatasets:
    """What a mixture's keys are made from. `selections` and `damage` are by a dataset's name."""

    selections: Mapping[str, Selection]
    damage: Mapping[str, Damage]
    order: OrderSettings
    viewing: ViewSettings
    max_sequence_tokens: int | None
    #: Whether a source that has samples with loss gives its prompts too.
    with_prompts: bool

    def serves(self, key: str) -> bool:
        """Whether that is a key, and has at least one example."""
        if key not in self._known:
            return False
        name, view = self._known[key]
        stretches = self.selections[name].stretches()
        return any(view.serves(catalog.counts, rows).any() for catalog, rows in stretches)

    def check(self, keys: Iterable[str], split: object = "train") -> None:
        """Refuse a key that has no example, and datasets of different models."""
        first = None
        for key in keys:
            if not self.serves(key):
                is_empty = key in self._known and not len(self.selections[self._known[key][0]])
                cause = f", since its source has no sample in the split {split!r}"
                cause = cause if is_empty else ""
                others = ", ".join(sorted(filter(self.serves, self._known))) or "none"
                raise DatasetError(f"the key {key!r} cannot be served{cause}. These can: {others}")
            dataset = self.selections[self._known[key][0]].catalog.datasets[0]
            first = first or dataset
            check_compatible(first, dataset)

    def check_settings_apply(self, keys: Sequence[str], worded: Collection[str]) -> None:
        """Refuse a `fill`, or wordings of the kinds `worded`, that those keys would ignore."""
        views = [(name, key[len(name) + 1 :]) for key in keys for name in self._known[key][:1]]
        fill = self.viewing.fill
        texts = [f"{name}/text" for name, view in views if view == "text"]
        if fill and not (texts if fill is True else set(fill) <= set(texts)):
            known = f"give True, or a list from {texts}" if texts else "there is none"
            raise UsageError(f"fill fills the rows of a key such as 'books/text': {known}")
        used = set()
        for kind in worded:
            own = _worded_view(kind)
            takers = (own,) if kind == "chat_text" else (own, "chat_mm")
            if any(view in takers and self.serves(f"{name}/{own}") for name, view in views):
                used.add(kind)
        for kind in (kind for kind in worded if kind not in used):
            own = _worded_view(kind)
            if not used or any(f"chat_{view}" == own for _, view in views):
                raise UsageError(
                    f"no key takes the wordings of {kind}, since a plain view has none: give a "
                    f"weight to a key 'SOURCE/{own}', or leave those wordings out"
                )

    def sources(self, keys: Iterable[str]) -> dict[str, Source]:
        """The source of each of those keys, each with a whole shuffle buffer."""
        order, sources = self.order, {}
        tokenizer_owners: dict[int, Catalog] = {}
        for key in keys:
            name, view = self._known[key]
            catalog = self.selections[name].catalog
            owner = tokenizer_owners.setdefault(catalog.manifest.tokenizer.eos_id, catalog)
            own_seed = int(uniforms("order", order.seed, key)[0] * (1 << 32)) + (order.seed << 32)
            sources[key] = Source(
                self.selections[name],
                replace(order, seed=own_seed),
                self.damage[name],
                KeyView(key, view, self.viewing, owner, order.seed),
                self._length_limits(catalog),
            )
        return sources

    def _length_limits(self, catalog: Catalog) -> list[LengthLimit]:
        limits = length_limits(catalog, self.order.limits.token_budget, self.max_sequence_tokens)
        window = self.viewing.longest
        if window and self.max_sequence_tokens is None:
            remedy = (
                "The view chat_text cuts chats that have no image. For others, raise window, build "
                "with a lower --max-sequence-length, or let them through with max_sequence_tokens=."
            )
            limits.append(LengthLimit(window, f"window={window}", remedy))
        return limits

    @cached_property
    def _known(self) -> dict[str, tuple[str, View]]:
        """Every possible key, with its dataset's name and its view."""
        names = self.selections
        viewed = {f"{name}/{view}": (name, VIEWS[view]) for name in names for view in VIEWS}
        return viewed | {name: (name, self._stored_view(name)) for name in names}

    def _stored_view(self, name: str) -> StoredView:
        stretches = self.selections[name].stretches()
        has_loss = any(StoredView().serves(own.counts, rows).any() for own, rows in stretches)
        return StoredView(with_prompts=self.with_prompts or not has_loss)


def _worded_view(kind: str) -> str:
    return kind if kind == "chat_text" else f"chat_{kind}"


def share_buffer(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Those sources with one buffer's bytes between them. With `global_batches`, one serves all."""
    settings = next(iter(sources.values())).settings
    if settings.global_batches:
        return dict(sources)
    needs = dict.fromkeys(sources, settings.buffer_bytes)
    for key, source in sources.items():
        if len(source.partitions) == 1:
            needs[key] = int(source.partition(0).index.sizes.sum(dtype=np.int64))
    shares = share_out(settings.buffer_bytes, needs)
    return {key: source.with_buffer(shares[key]) for key, source in sources.items()}


def share_out(total: int, needs: Mapping[str, int]) -> dict[str, int]:
    """Equal parts of `total`, except that what a small key does not need goes to the others."""
    shares = {}
    for done, key in enumerate(sorted(needs, key=lambda key: (needs[key], key))):
        shares[key] = max(1, min(needs[key], total // (len(needs) - done)))
        total -= shares[key]
    return shares


def snapshot_of(source: Source) -> KeySnapshot:
    """It names the key's records, and a user's costs for them, which decide the order too."""
    if len(source.partitions) > 1:
        samples = source.selection.digest
        if source.settings.cost:
            samples += f":{source.costs_digest()}"
    else:
        partition = source.partition(0)
        records = partition.rows[np.diff(partition.rows, prepend=-1) > 0]
        samples = Selection.of(partition.catalog, records).digest
        if partition.index.user_costs is not None:
            samples += f":{hashlib.sha256(partition.index.user_costs.data).hexdigest()[:8]}"
        if partition.examples is not None and partition.examples.cut_to:
            samples += f", with chats cut to {partition.examples.cut_to} tokens"
    settings = source.settings
    return KeySnapshot(
        samples,
        source.shard_counts,
        settings.rule.version,
        settings.buffer_bytes,
        source.batch_counts,
    )


def mean_batch_tokens(source: Source, read_records: RecordReader) -> float:
    """A batch's mean tokens without padding, in the source's first partition.

    Where the planned lengths are only bounds, a few examples are made to see by how much.
    """
    partition = next(source.all_partitions())
    rows, lengths = partition.rows, partition.index.lengths
    batches = source.batch_counts[partition.number]
    if partition.examples is None:
        tokens = partition.catalog.counts.column("tokens", rows).sum()
        rejected_tokens = partition.catalog.counts.column("rejected_tokens", rows).sum()
        return int(tokens + rejected_tokens) / batches
    if partition.fill:
        return sum(row_lengths(source.settings.limits, partition.fill.window))

    # One record may hold thousands of examples, whose lengths are all but exact.
    numbers = np.arange(_PROBES) * len(rows) // _PROBES
    numbers = numbers[~partition.shares_record[numbers]]
    # Samples in `skip=` are read too, so that skipping one does not move the shares.
    damage = source.damage
    if damage.skip:
        damage = replace(damage, skip=frozenset(), on_damage="skip")
    assert isinstance(source.view, KeyView)
    records = read_records(partition.catalog, rows[numbers], damage)
    unused = 0
    for probe, (record, number) in enumerate(zip(records, numbers.tolist(), strict=True)):
        if not isinstance(record, str):
            direction = 0.5 if probe % 2 else 0.0
            (example,) = source.view.make(partition, [(record, number)], probe, 0, direction)
            unused += int(lengths[number]) - len(example)
    return (int(lengths.sum()) - unused * len(rows) / _PROBES) / batches
