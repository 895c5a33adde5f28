"""A source of examples, and the steps that a sampler makes of it.

A `Source` is some selected samples, a view that makes examples of them, and the order's settings.
A large one is cut into *partitions*, which are indexed and planned one at a time, so that memory
does not grow with the dataset. Most sources are a single partition.
"""

import copy
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, UsageError
from wds_load.format import tar
from wds_load.format.lazy import cached_property
from wds_load.format.spans import Ints
from wds_load.format.tables import MIXED_GRIDS
from wds_load.index.catalog import Catalog
from wds_load.index.selection import STRICT, Damage, Selection
from wds_load.sampling.batching import (
    BatchList,
    Costs,
    ExampleIndex,
    Limits,
    generator,
    permutation,
)
from wds_load.sampling.filling import Filler
from wds_load.sampling.shuffle import CostFunction, OrderSettings, Planner

if TYPE_CHECKING:
    from wds_load.format.sample import Sample
    from wds_load.views.view import Examples, Fill

T = TypeVar("T")

NO_SAMPLES = "no sample is left to load: check split, tasks, subset, where and limit"
# Part of the order. Above this, one partition's batches are counted and the others' estimated.
COUNTED_SAMPLES = 100_000_000
_ESTIMATE_MARGIN = 1.015
# A partition is counted after all if it seems to fill batches so much worse than the first.
_DOUBTED_LOOSENESS = _ESTIMATE_MARGIN
# Each ring may cost a partition two more index chunks, so the smallest tasks share the last.
_MAX_RINGS = 16
# The samples whose costs stand for a `balance` function in a state.
_COSTS_COMPARED = 1 << 14
_COST_COLUMNS = (
    "tokens",
    "rejected_tokens",
    "positions",
    "images",
    "text_targets",
    "visual_targets",
)


class Recent(Generic[T]):
    """The latest few of some values that take long to make. Any thread may ask for one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self._values.get(key)
        if value is None:
            # The oldest goes first, so that it is not held while the new one is made.
            newest_first = islice(reversed(self._values.items()), self._size - 1)
            self._values = dict(reversed(list(newest_first)))
            value = make()
            self._values = self._values | {key: value}
        return value


class ExampleMaker(Protocol):
    """A view, as one key of a mixture applies it."""

    @property
    def key(self) -> str: ...

    def examples(self, catalog: Catalog, rows: Ints) -> "Examples | None":
        """The examples that those rows give, or `None` if they give none."""

    def make(
        self, partition: "Partition", records: Sequence[tuple["Sample", int]], epoch: int, slot: int
    ) -> list["Sample"]:
        """Each numbered example from its record, with the random choices of that epoch and slot."""


class LengthLimit(NamedTuple):
    """No example may pass `tokens`. With `per_batch`, a pair's two sides count together."""

    tokens: int
    name: str
    remedy: str
    per_batch: bool = False
    is_users: bool = False


class Runs(NamedTuple):
    """Some of a selection's samples, by their numbers in it: `starts[i]:ends[i]` of `shards[i]`."""

    starts: Ints
    ends: Ints
    shards: Ints

    @property
    def lengths(self) -> Ints:
        return self.ends - self.starts


@dataclass(frozen=True, eq=False)
class Partition:
    """A partition's examples. Example `i` comes from row `rows[i]` of `catalog`.

    `examples` is `None` where they are the stored samples as they are.
    """

    number: int
    catalog: Catalog
    rows: Ints
    index: ExampleIndex
    examples: "Examples | None" = None

    @cached_property
    def shares_record(self) -> NDArray[np.bool_]:
        """Which examples have a record in common with others, as a document's windows do."""
        return _examples_a_record(self.rows) > 1

    @property
    def fill(self) -> "Fill | None":
        return self.examples.fill if self.examples else None

    def sample_ids(self, examples: Ints) -> list[str]:
        return self.catalog.keys_of(self.rows[examples]).sample_ids()


class Source:
    """The examples of a selection. It holds no position, so samplers and threads may share it."""

    def __init__(
        self,
        selection: Selection,
        settings: OrderSettings,
        damage: Damage = STRICT,
        view: ExampleMaker | None = None,
        length_limits: Sequence[LengthLimit] = (),
    ) -> None:
        self.selection = selection
        self.settings = settings
        self.damage = damage
        self.view = view
        self._length_limits = length_limits
        self._loaded = Recent[Partition](1)
        self._checked: set[int] = set()
        #: Whether its view makes other examples than the stored ones, in a partition loaded so far.
        self.is_viewed = False
        #: Each dataset's number of shards. Appends only add shards, so it names a point in time.
        self.shard_counts = selection.catalog.shard_counts
        self.partitions = cut_partitions(selection, settings)

    def as_of(self, shard_counts: Sequence[int], settings: OrderSettings) -> "Source":
        """This source when its datasets had that many shards, under the settings of that time."""
        catalog = self.selection.catalog
        # A dataset that has joined the source since then had none.
        counts = [*shard_counts, *[0] * len(catalog.datasets)][: len(catalog.datasets)]
        selection = self.selection.within(catalog.shards_within(counts))
        earlier = Source(selection, settings, self.damage, self.view, self._length_limits)
        earlier.shard_counts = tuple(shard_counts)
        return earlier

    def with_buffer(self, buffer_bytes: int) -> "Source":
        """This source with another size of shuffle buffer. It must not have been planned yet."""
        resized = copy.copy(self)
        resized.settings = replace(self.settings, buffer_bytes=buffer_bytes)
        return resized

    def partition(self, number: int) -> Partition:
        return self._loaded.get(number, lambda: self._load(number))

    def planner(self, partition: Partition) -> Planner:
        if len(self.partitions) == 1:
            return self._only_planner
        count = self.batch_counts[partition.number]
        return Planner(partition.index, self.settings, partition.number, count)

    def epoch(self, partition: Partition, epoch: int) -> "Fetch":
        """All of a partition's batches in that epoch. Under `fill`, its examples are new too."""
        if not partition.fill:
            return Fetch(self, partition, self.planner(partition).epoch(epoch))
        examples, batches = self._filler(partition).epoch(epoch)
        index = _index_of(partition.catalog, examples.rows, examples, self.settings.cost)
        pieces = replace(partition, rows=examples.rows, index=index, examples=examples)
        return Fetch(self, pieces, batches)

    @cached_property
    def batch_counts(self) -> tuple[int, ...]:
        """The number of batches in each partition, which is the same in every epoch."""
        limits, selection = self.settings.limits, self.selection
        if len(self.partitions) == 1:
            return (self._count(0),)
        # The manifest knows of stored samples only, and has the tokens of whole shards only.
        is_plain = self.view is None and not limits.same_grid
        if is_plain and limits.batch_size and not limits.token_budget:
            size = limits.batch_size
            return tuple(math.ceil(runs.lengths.sum() / size) for runs in self.partitions)
        if is_plain and may_be_estimated(selection):
            return self._estimated_counts()
        return tuple(self._count(number) for number in range(len(self.partitions)))

    def all_partitions(self) -> Iterator[Partition]:
        """The partitions that have examples, each read when it is reached."""
        loaded = map(self.partition, range(len(self.partitions)))
        return (partition for partition in loaded if len(partition.rows))

    def check_lengths(self) -> None:
        """Refuse a long example now, and not only when its partition is planned."""
        for number in range(len(self.partitions)):
            if number not in self._checked:
                self.partition(number)

    @cached_property
    def example_count(self) -> int:
        return sum(len(partition.rows) for partition in self.all_partitions())

    @cached_property
    def has_images(self) -> bool:
        if len(self.partitions) > 1:
            datasets = self.selection.catalog.datasets
            return any(manifest.statistics.get("images", 1) for _, manifest in datasets)
        partition = self.partition(0)
        return bool(partition.catalog.counts.column("images", partition.rows).any())

    def costs_digest(self) -> str:
        """Names the user's `balance` function, by what it makes of the first samples."""
        assert self.settings.cost is not None
        rows = self.selection.rows_at(np.arange(min(len(self.selection), _COSTS_COMPARED)))
        costs = _user_costs(self.selection.catalog, rows, self.settings.cost)
        return hashlib.sha256(costs.data).hexdigest()[:12]

    @cached_property
    def _only_planner(self) -> Planner:
        return Planner(self.partition(0).index, self.settings)

    def _filler(self, partition: Partition) -> Filler:
        assert partition.examples is not None
        planner = Planner(partition.index, self.settings, partition.number)
        return Filler(planner, partition.catalog, partition.examples)

    def _count(self, number: int) -> int:
        partition = self.partition(number)
        if not len(partition.rows):
            return 0
        if partition.fill:
            return self._filler(partition).count
        if len(self.partitions) == 1:
            return self._only_planner.count
        return Planner(partition.index, self.settings, number).count

    def _estimated_counts(self) -> tuple[int, ...]:
        """From the first partition's count, in proportion to the tokens that each holds.

        A count is raised only if its batches would not fit, so checking it changes no other order.
        """
        catalog, limits = self.selection.catalog, self.settings.limits
        mean_tokens = catalog.shard_tokens / np.diff(catalog.shard_starts)
        least_share = 1 / (limits.batch_size or math.inf)
        batch_shares = np.clip(mean_tokens / (limits.token_budget or 1), least_share, 1)

        def batches(shares: NDArray[Any]) -> NDArray[Any]:
            return np.array([math.fsum(shares[r.shards] * r.lengths) for r in self.partitions])

        full_batches = batches(batch_shares)
        scale = _ESTIMATE_MARGIN * self._count(0) / full_batches[0]
        sizes = [runs.lengths.sum() for runs in self.partitions]
        counts = np.minimum(sizes, np.ceil(scale * full_batches)).astype(np.int64).tolist()

        # A batch holds whole samples, so lengths that do not divide the budget leave room unused.
        looseness = batches(1 / np.floor(1 / batch_shares)) / full_batches
        in_doubt = looseness > looseness[0] * _DOUBTED_LOOSENESS
        # A user's own limit has every partition read in any case.
        in_doubt |= any(limit.is_users for limit in self._length_limits)
        for number in np.flatnonzero(in_doubt & self.settings.rule.checks_estimates).tolist():
            planner = Planner(self.partition(number).index, self.settings, number)
            counts[number] = max(counts[number], len(planner.shuffled(0, 0)))
        return tuple(counts)

    def _load(self, number: int) -> Partition:
        runs = self.partitions[number]
        catalog, rows = self.selection.part(runs.starts, runs.ends)
        catalog.counts.load(rows)
        examples = None
        if self.view is not None:
            examples = self.view.examples(catalog, rows)
            rows = rows[:0] if examples is None else examples.rows
            if examples is not None and examples.lengths is None:
                examples = None
        index = _index_of(catalog, rows, examples, self.settings.cost)
        if self.settings.limits.same_grid:
            index = replace(index, grids=_generated_grids(catalog, rows, examples))
        partition = Partition(number, catalog, rows, index, examples)
        self.is_viewed |= examples is not None
        for limit in self._length_limits:
            self._refuse_longer(partition, limit)
        self._checked.add(number)
        return partition

    def _refuse_longer(self, partition: Partition, limit: LengthLimit) -> None:
        index = partition.index
        lengths = index.lengths * index.sides if limit.per_batch else index.lengths
        over = np.flatnonzero(lengths > limit.tokens)
        if not len(over):
            return
        named = zip(partition.sample_ids(over[:5]), lengths[over], strict=False)
        listed = ", ".join(f"{sample_id} ({length} tokens)" for sample_id, length in named)
        subject = "samples" if self.view is None else f"examples of {self.view.key}"
        verb = "are" if partition.examples is None else "may be"
        raise DatasetError(
            f"{len(over)} {subject} {verb} longer than {limit.name}, such as {listed}; the longest "
            f"has {lengths.max()}. {limit.remedy}"
        )


def may_be_estimated(selection: Selection) -> bool:
    """Whether counting all its partitions' batches would take too long for a start."""
    return len(selection) > COUNTED_SAMPLES and selection.listed is None


def length_limits(
    catalog: Catalog, token_budget: int | None, max_sequence_tokens: int | None
) -> list[LengthLimit]:
    """The user's own limit or, without one, the token budget and the model's context."""
    shorten = "build with a lower --max-sequence-length"
    if max_sequence_tokens is not None:
        name = f"max_sequence_tokens={max_sequence_tokens}"
        return [
            LengthLimit(max_sequence_tokens, name, f"Raise the limit, or {shorten}.", is_users=True)
        ]
    remedy = (
        "Cut documents into windows with a Mixture's `text` view, as in Mixture({'books': URL}, "
        f"{{'books/text': 1}}), cut chats with its `chat_text` view and window=, or {shorten}. "
        "max_sequence_tokens= lets longer ones through"
    )
    limits = []
    if token_budget:
        remedy_of_budget = f"{remedy}, each alone in its batch. Or raise the budget."
        name = f"token_budget={token_budget}"
        limits.append(LengthLimit(token_budget, name, remedy_of_budget, per_batch=True))
    for _, manifest in catalog.datasets:
        context = manifest.context_length
        if context:
            name = f"the context of {manifest.model}, which is {context} tokens"
            limits.append(LengthLimit(context, name, f"{remedy}."))
    return limits


def cut_partitions(selection: Selection, settings: OrderSettings) -> list[Runs]:
    """The samples of each partition. They are the same in every epoch, and so is their count.

    Each task's index chunks are shuffled into a ring, and every partition takes an equal slice of
    every ring. So a partition has the tasks' proportions, and needs few chunks.
    """
    shards = np.flatnonzero(selection.sizes)
    whole = Runs(selection.edges[shards], selection.edges[shards + 1], shards)
    count = selection.partition_count
    if count <= 1 or not settings.rule.partitioned:
        return [whole]
    rings = [np.arange(len(shards))]
    if settings.shuffle:
        # Numbered among those selected, so that shards which are not selected change nothing.
        catalog = selection.catalog
        _, tasks = np.unique(catalog.shard_tasks[shards], return_inverse=True)
        chunks = catalog.chunk_shards.searchsorted(shards, "right")
        _, chunks = np.unique(chunks, return_inverse=True)
        tasks_by_size = np.argsort(-np.bincount(tasks, whole.lengths), kind="stable")
        ring_numbers = np.minimum(np.argsort(tasks_by_size), _MAX_RINGS - 1)[tasks]
        chunk_order = permutation(int(chunks.max()) + 1, generator("eras", settings.seed))
        order = np.lexsort((chunk_order[chunks], ring_numbers))
        rings = np.split(order, np.flatnonzero(np.diff(ring_numbers[order])) + 1)
    runs = np.concatenate([_slices(whole, ring, count) for ring in rings], axis=1)
    runs = runs[:, np.lexsort((runs[1], runs[0]))]
    by_partition = np.split(runs, np.flatnonzero(np.diff(runs[0])) + 1, axis=1)
    return [Runs(starts, ends, shards) for _, starts, ends, shards in by_partition]


def _slices(whole: Runs, ring: Ints, count: int) -> Ints:
    """A ring of runs cut into `count` slices: `[4, runs]` of slice, start, end and shard."""
    lengths = whole.lengths[ring]
    ends = np.cumsum(lengths)
    cuts = np.arange(1, count + 1) * ends[-1] // count
    edges = np.union1d(np.append(0, ends), cuts)
    runs = ends.searchsorted(edges[:-1], "right")
    starts = whole.starts[ring][runs] + edges[:-1] - (ends - lengths)[runs]
    slices = cuts.searchsorted(edges[:-1], "right")
    return np.stack((slices, starts, starts + np.diff(edges), whole.shards[ring][runs]))


def _index_of(
    catalog: Catalog, rows: Ints, examples: "Examples | None", cost: CostFunction | None
) -> ExampleIndex:
    """What the planner needs of those rows, which must be in rising order."""
    pairs = 0
    if examples is None or examples.lengths is None:
        lengths = catalog.counts.column("rejected_tokens", rows)
        pairs = int(np.count_nonzero(lengths))
        np.maximum(lengths, catalog.counts.column("tokens", rows), out=lengths)
    else:
        lengths = examples.lengths
    if 0 < pairs < len(rows):
        raise DatasetError(
            f"{pairs} of the {len(rows)} samples are preference pairs, which cannot share batches "
            "with the others: choose one kind with tasks= or subset="
        )
    # The narrower type saves a tenth of a large plan's memory. Sizes only balance the buffers.
    lengths = lengths.astype(np.int32)
    sizes = tar.member_bytes(catalog.counts.column("size", rows))
    sizes = sizes.clip(None, (1 << 31) - 1, sizes).astype(np.int32)
    costs = _user_costs(catalog, rows, cost) if cost and len(rows) else None
    if examples is not None:
        # The examples of one record share its bytes and its cost.
        siblings = _examples_a_record(rows)
        sizes = ((sizes + siblings - 1) // siblings).astype(np.int32)
        costs = None if costs is None else (costs / siblings).astype(np.float32)
    edges = np.searchsorted(rows, catalog.shard_starts)
    used = np.diff(edges) > 0
    shard_edges = np.append(edges[:-1][used], len(rows))
    sides = 2 if pairs else 1
    return ExampleIndex(lengths, sizes, shard_edges, catalog.shard_tasks[used], sides, costs)


def _generated_grids(catalog: Catalog, rows: Ints, examples: "Examples | None") -> Ints:
    """For `same_grid`: the grid of the images that each example generates, or 0 with none."""
    if examples is not None and examples.generates:
        generates = np.ones(len(rows), np.bool_)
    else:
        generates = catalog.counts.column("visual_targets", rows) > 0
    grids = np.where(generates, catalog.counts.column("grid", rows), 0)
    faults = {
        0: "are from a release whose index has no grids: copy the dataset by `wds-build OLD NEW`",
        MIXED_GRIDS: "generate images of several grids: build with a --canvas, or with one --crop",
    }
    for value, fault in faults.items():
        found = rows[generates & (grids == value)]
        if len(found):
            (first,) = catalog.keys_of(found[:1]).sample_ids()
            raise DatasetError(f"same_grid=True, and {len(found)} samples such as {first} {fault}")
    return grids.astype(np.int32)


def _user_costs(catalog: Catalog, rows: Ints, cost: CostFunction) -> NDArray[np.float32]:
    counts = {name: catalog.counts.column(name, rows) for name in _COST_COLUMNS}
    costs = np.asarray(cost(counts), np.float32)
    if costs.shape != rows.shape or not (np.isfinite(costs) & (costs >= 0)).all():
        shown = np.array2string(costs, threshold=6)
        raise UsageError(
            f"balance gave {shown}, of shape {costs.shape}, for {len(rows)} samples: it must "
            f"give each a finite cost of 0 or more, from the arrays {', '.join(_COST_COLUMNS)}"
        )
    return costs


def _examples_a_record(rows: Ints) -> Ints:
    """For each example, how many its record has."""
    counts = np.diff(np.flatnonzero(np.diff(rows, prepend=-1, append=-1)))
    return np.repeat(counts, counts)


@dataclass(frozen=True, eq=False)
class Fetch:
    """Some batches of one partition that are read together, and then taken in their order."""

    source: Source
    partition: Partition
    batches: BatchList

    @property
    def limits(self) -> Limits:
        """What shapes the batches. Filled rows have a bucket of their own length."""
        limits, fill = self.source.settings.limits, self.partition.fill
        return replace(limits, buckets=(fill.window,)) if limits.buckets and fill else limits

    def costs(self) -> tuple[Costs, Costs]:
        """Each batch's cost without its padding, and with it."""
        useful, padded = self.batches.costs(self.partition.index, self.limits)
        return useful, useful if self.partition.fill else padded


# These two are made for every step, which takes a fifth of the time that a named tuple would.
class IndexTotals(msgspec.Struct, frozen=True, gc=False):
    """An update's targets on all ranks, as the index has them."""

    text: int
    visual: int


class Step(msgspec.Struct, frozen=True):
    """One rank's step: it takes batch `number` of `fetch`."""

    fetch: Fetch
    number: int
    epoch: int | None = None
    #: The batch's `step` and `micro_step`.
    step: int | None = None
    micro_step: int | None = None
    #: Whether the batch only keeps its rank in step.
    repeated: bool = False
    #: What this step's examples cost on all ranks, and what the ranks spend on it.
    cost: tuple[float, float] | None = None
    #: The update's text and visual targets, where the index knows them.
    totals: Any = None
    #: How many slots the batch's key has had before. It seeds what all ranks must draw alike.
    slot: int = 0
    #: The fetches whose reading begins with this step.
    read_ahead: tuple[Fetch, ...] = ()


class Window(NamedTuple):
    """Consecutive steps and their fetches. The next window is requested after `delay` steps."""

    fetches: tuple[Fetch, ...]
    steps: Iterator[Step]
    delay: int = 0


def with_read_ahead(windows: Iterator[Window]) -> Iterator[Step]:
    """Those windows' steps, marked so that each window is read while the one before is used."""
    window = next(windows, None)
    unrequested = window.fetches if window else ()
    while window:
        following = None
        for number, step in enumerate(window.steps):
            if number == window.delay:
                following = next(windows, None)
                unrequested += following.fetches if following else ()
            if unrequested:
                step = msgspec.structs.replace(step, read_ahead=unrequested)
                unrequested = ()
            yield step
        window = following
