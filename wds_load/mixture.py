"""`Mixture`: one rank's stream of batches from several sources and views."""

import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from wds_load.batch.batch import Batch
from wds_load.dataset import NOT_NAMED, Dataset, DatasetSource, Splits
from wds_load.errors import DatasetError, UsageError, whole_number
from wds_load.format.manifest import SPLITS
from wds_load.frameworks.distributed import Rank
from wds_load.frameworks.totals import transformed
from wds_load.index.selection import Names, Selection
from wds_load.loader import BaseLoader
from wds_load.reading.augmentation import ImageTransform
from wds_load.reading.ranges import reader_threads
from wds_load.reading.reader import read_batches
from wds_load.reading.samples import read_records
from wds_load.sampling.batching import Limits
from wds_load.sampling.keys import MixtureDatasets
from wds_load.sampling.mixing import MixturePosition, MixtureSampler, first_steps
from wds_load.sampling.ranks import UpdateShape
from wds_load.sampling.shuffle import DEFAULT_BUFFER_BYTES, CostFunction, OrderSettings
from wds_load.sampling.source import Source
from wds_load.sampling.weights import Shares, Weights, normalised
from wds_load.terminal import table
from wds_load.views.view import Rates, ViewSettings, rates_by_key
from wds_load.views.wordings import Wordings

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Mixture(BaseLoader[MixturePosition]):
    """Each batch is of one key of `weights`: a source (`"cot"`) or a view of one (`"photos/t2i"`).

    A key's weight is its share of the batches, or with `weigh="tokens"` of the tokens. `weights`
    may also map steps to weights. A `step` is one update. A loop goes on where `state_dict` says,
    and ends only when `max_epochs` has retired every key: see `docs/reference/mixtures.md`.
    """

    _sampler: MixtureSampler

    def __init__(
        self,
        sources: Mapping[str, DatasetSource],
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]],
        *,
        ramp: bool = False,
        weigh: str = "batches",
        max_epochs: int | Mapping[str, int] | None = None,
        reweight: bool = False,
        token_budget: int | None = None,
        batch_size: int | None = None,
        pack: bool = False,
        buckets: bool | Sequence[int] = False,
        same_grid: bool = False,
        balance: bool | CostFunction | None = None,
        seed: int | None = None,
        start_step: int = 0,
        accumulate: int = 1,
        global_batches: int | None = None,
        split: Splits = NOT_NAMED,
        caption_dropout: float = 0.1,
        text_dropout: Rates = None,
        image_dropout: Rates = None,
        window: int | None = None,
        fill: bool | list[str] = False,
        wordings: Mapping[str, Wordings] | None = None,
        first_caption: bool = False,
        lanes: int | None = None,
        pool_bytes: int = DEFAULT_BUFFER_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: "DeviceMesh | None" = None,
        max_sequence_tokens: int | None = None,
        transform: Callable[[Batch], Any] | None = None,
        image_transform: ImageTransform | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        own_rank = Rank(rank, world_size, mesh)
        shape = UpdateShape.of(own_rank.world_size, accumulate, global_batches)
        limits = Limits.of(batch_size, token_budget, pack, buckets, same_grid)
        order = OrderSettings.of(limits, seed, True, lanes, pool_bytes, balance, global_batches)
        self._start_step = whole_number("start_step", start_step, 0)
        self._weights = Weights.of(weights, ramp, weigh, max_epochs)
        viewing = ViewSettings.of(
            window, caption_dropout, wordings, limits.token_budget, first_caption
        )
        self._viewing = replace(
            viewing,
            text_dropout=rates_by_key("text_dropout", text_dropout, self._weights.named),
            image_dropout=rates_by_key("image_dropout", image_dropout, self._weights.named),
            fill=sorted(fill) if isinstance(fill, Collection) else bool(fill),
            longest=viewing.longest and (max_sequence_tokens or viewing.longest),
        )
        self._worded = list(wordings or ())
        self._reweight = bool(reweight)
        self._split = _listed(split)
        if not isinstance(sources, Mapping):
            raise UsageError("sources maps names to datasets, as in {'cot': 's3://bucket/cot'}")
        self._datasets = {
            name: Dataset(source, storage_options=storage_options)
            for name, source in sources.items()
        }
        super().__init__(
            own_rank,
            shape,
            order,
            is_seed_given=seed is not None,
            max_sequence_tokens=max_sequence_tokens,
            transform=transform,
            image_transform=image_transform,
        )

    def _make_sampler(self, order: OrderSettings) -> MixtureSampler:
        datasets = self._datasets_in(self._split, order, self._viewing)
        datasets.check(self._weights.named, "train" if self._split is NOT_NAMED else self._split)
        datasets.check_settings_apply(self._weights.named, self._worded)
        return MixtureSampler(datasets, self._weights, self._shape, self._start_step, read_records)

    def load_state_dict(self, state: Mapping[str, Any], *, reweight: bool = False) -> None:
        """Go on with the next batch, on this or any other world size and accumulation.

        With `reweight` the state may be of other weights and keys. Each key goes on where it stood.
        """
        self._cursor.load(self._sampler.load(state, reweight or self._reweight), state)

    def samples_at(self, step: int) -> dict[str, list[str]]:
        """For each key in that update, the ids of its samples on all ranks, from the index."""
        return self._sampler.sample_ids(self._cursor.current(), whole_number("step", step, 0))

    def fixed_batches(self, count: int, *, split: Names = "validation") -> dict[str, list[Batch]]:
        """For each key, this rank's `count` held-out batches, or fewer if the split runs out.

        They do not depend on the seed, the weights or the step. They have no guidance dropout,
        and no transform is applied.
        """
        count = whole_number("count", count)
        sources = self._held_out(split)
        batches: dict[str, list[Batch]] = {key: [] for key in sources}
        for key, batch in self._first_batches(sources, count):
            batches[key].append(batch)
        return batches

    def evaluation_sources(self) -> Mapping[Any, Source]:
        """Each key's examples in the split that the mixture names, or else in `validation`."""
        return self._held_out("validation" if self._split is NOT_NAMED else self._split)

    def evaluation_batches(self) -> Iterator[Batch]:
        for _, batch in self._first_batches(self.evaluation_sources(), sys.maxsize):
            if self._transform is None:
                yield batch
            else:
                yield transformed(self._transform, self._shape, batch).result

    def _held_out(self, split: Splits) -> dict[str, Source]:
        listed = _listed(split)
        viewing = replace(self._viewing, caption_dropout=0.0, text_dropout={}, image_dropout={})
        datasets = self._datasets_in(listed, OrderSettings(self._order.limits), viewing)
        served = [key for key in self._weights.keys if datasets.serves(key)]
        if missing := [key for key in self._weights.keys if key not in served]:
            message = (
                f"there is nothing in the split {listed!r} for {', '.join(missing)}: build with "
                "--validation-fraction, and give the mixture sources that keep that split"
            )
            if not served:
                raise DatasetError(message)
            warnings.warn(message, stacklevel=3)
        return datasets.sources(served)

    def _first_batches(
        self, sources: Mapping[str, Source], count: int
    ) -> Iterator[tuple[str, Batch]]:
        has_images = any(source.has_images for source in sources.values())
        with reader_threads(self.catalogs) as threads:
            for key, source in sources.items():
                steps = first_steps(source, count, self.rank, self.world_size)
                for batch in read_batches(steps, threads):
                    batch.run_has_images = has_images
                    batch.max_sequence_tokens = self._max_sequence_tokens
                    yield key, batch

    def token_shares(self, step: int | None = None) -> dict[str, float]:
        """Each key's share of all tokens, padding aside, at that step or at the next."""
        position = self._cursor.current()
        step = position.step // self.accumulate if step is None else whole_number("step", step, 0)
        return self._in_tokens(self._sampler.schedule(position).shares_at(step))

    def report(self) -> str:
        """For each stage, a table of the keys' shares, examples, and steps until they repeat."""
        stages = list(self._sampler.schedule(self._cursor.current()).stages())
        parts = []
        for heading, shares in stages:
            tokens = self._in_tokens(shares)
            rows = [["key", "batches", "tokens", "examples", "steps an epoch"]] if shares else []
            for key, share in shares.items():
                source = self._sampler.by_key[key]
                steps = sum(source.batch_counts) / (share * self._shape.batches)
                examples = f"{source.example_count:,}"
                rows.append([key, f"{share:.1%}", f"{tokens[key]:.1%}", examples, f"{steps:,.1f}"])
            headings = [heading] if len(stages) > 1 else []
            parts.append("\n".join([*headings, *table(rows)]))
        return "\n\n".join(parts)

    def _in_tokens(self, shares: Shares) -> Shares:
        position = self._cursor.current()
        tokens = {key: self._sampler.batch_tokens(position, key) for key in shares}
        return normalised({key: share * tokens[key] for key, share in shares.items()})

    def _datasets_in(
        self, split: Splits, order: OrderSettings, viewing: ViewSettings
    ) -> MixtureDatasets:
        datasets = self._datasets
        selections = {name: _in_split(dataset, split) for name, dataset in datasets.items()}
        damage = {name: dataset.damage for name, dataset in datasets.items()}
        longest = self._max_sequence_tokens
        return MixtureDatasets(selections, damage, order, viewing, longest, self._is_for_prompts)


def _in_split(dataset: Dataset, split: Splits) -> Selection:
    """A source may lack a split, but a name that is no split's is refused."""
    names = dataset.splits_for(split)
    if names is None:
        return dataset.in_all_splits
    wanted = {names} if isinstance(names, str) else set(names)
    absent = set(SPLITS) - set(dataset.catalog.names("split"))
    return dataset.in_all_splits.narrowed(split=wanted - absent)


def _listed(split: Splits) -> Splits:
    """The splits in a form that can be read twice, as an iterator of names cannot."""
    return split if split is None or split is NOT_NAMED or isinstance(split, str) else list(split)
