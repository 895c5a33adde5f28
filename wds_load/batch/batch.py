"""`Batch`, which is samples placed in a grid of tokens, and the functions that make one.

Each sample has a row and a first column. Padding on the right or the left, filler rows and packing
are all just placements, so every field is computed in one way. What most steps need is made at
once; the rest is made when it is first read, on the batch's device.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, chain, filterfalse, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wds_load.batch.grids import (
    Grids,
    Placement,
    needed_widths,
    packed_edges,
    three_axis_positions,
    token_grids,
)
from wds_load.batch.transfer import BuiltFor, from_state, pinned, to_state, upload
from wds_load.batch.visual import FIELDS, TARGET_GENERATED, Visuals, select_events, unpack_codes
from wds_load.errors import DatasetError, UsageError
from wds_load.format.batch_arrays import BatchArrays, arrays_of, tables_of
from wds_load.format.lazy import Displayed, cached_property
from wds_load.format.manifest import Geometry
from wds_load.format.sample import IGNORE_INDEX, Sample
from wds_load.format.spans import TEXT_TO_VISUAL, VISUAL_TO_TEXT, Ints, Span, Transition
from wds_load.sampling.batching import Limits

T = TypeVar("T")

_VISUAL_FIELDS = frozenset(FIELDS)
# What a loader says of a batch, which is as true of its rejected side and of its prompts.
_MARKS = (
    *("totals", "loss_scale", "run_has_images", "max_sequence_tokens", "skipped_ids"),
    *("epoch", "step", "micro_step", "key", "geometry", "_dataset", "lookahead", "lookahead_work"),
)
# These are passed on only if they were read or set: reading the totals may be a collective call.
_LAZY_MARKS = ("update_text_targets", "update_visual_targets", "built_for")
# torch's check of a type is slow where the answer is no, so a move does not ask it of these.
_NO_TENSORS = frozenset(
    (*_MARKS, *_LAZY_MARKS, "sample_ids", "packed", "code_spec", "origin", "step_cost")
) | {"_starts", "_source", "_settled_labels", "_moved_labels"}


class Totals(Protocol):
    """The targets of one update, over all its steps and ranks. Reading may be a collective call."""

    @property
    def text(self) -> int: ...

    @property
    def visual(self) -> int: ...


class Batch(Displayed):
    """`input_ids`, `labels` and `token_mask` are int64 `[rows, length]`.

    `samples[i]` starts at `places[i]`, a row and a column.
    """

    _rejected: "Batch | None" = None
    _repeated = False
    _settled_labels: int | None = None
    _moved_labels: tuple[Tensor, Tensor] | None = None
    #: True for the result of `prompts()`.
    for_generation: bool = False
    #: The samples that were planned for it and left out: damaged ones, and those in `skip=`.
    skipped_ids: tuple[str, ...] = ()
    #: The source of `update_text_targets` and `update_visual_targets`. Set by a loader.
    totals: Totals | None = None
    #: The factor that undoes the framework's averaging of gradients: under DDP, the world size.
    loss_scale: float = 1
    #: Whether any batch of this batch's loader may have images, on any rank.
    run_has_images: bool = False
    #: The loader's own, if it was given one: a sample that long may pass a model's context.
    max_sequence_tokens: int | None = None
    #: Where a loader was: the epoch, this rank's step in it, and the step within its update.
    epoch: int | None = None
    step: int | None = None
    micro_step: int | None = None
    #: The key of a mixture that this batch is of.
    key: str | None = None
    #: What the dataset's model asks of its images. Set by a loader.
    geometry: Geometry | None = None
    #: For `state_dict(after=)`: where in its loader's order it came from.
    origin: tuple[Any, ...] | None = None
    #: For `stats()`: what its step's samples cost on all ranks, and what the step takes of them.
    step_cost: tuple[float, float] | None = None
    #: Its stream's `Lookahead`, and the `Work` done there for it: see `reading/prefetch.py`.
    lookahead: Any = None
    lookahead_work: Any = None

    def __init__(self, arrays: BatchArrays, number: int, grids: Grids, visuals: Visuals) -> None:
        """Batch `number` of those arrays."""
        first, end = arrays.bounds[number : number + 2]
        codes = arrays.codes(number)
        self.sample_ids = arrays.ids[first:end]
        self.packed = visuals.placement.packed
        self.code_spec = arrays.code_spec
        self.input_ids, self.labels, self.token_mask = map(torch.from_numpy, grids)
        self.visual_codes_packed = torch.from_numpy(codes)
        self._starts = visuals.placement.starts[first:end]
        self._source: Any = arrays.samples, visuals, number, codes

    def __len__(self) -> int:
        return len(self._starts)

    def __repr__(self) -> str:
        return f"Batch({len(self)} samples, shape={list(self.input_ids.shape)})"

    def __getstate__(self) -> dict[str, Any]:
        self.prepare()
        made = {"held_samples": self.held_samples, "built_for": self.built_for}
        # The source has the samples of other batches too, and the rest belongs to this process.
        own = ("_source", "_dataset", "_moved_labels", "lookahead", "lookahead_work")
        dropped = dict.fromkeys(own)
        return to_state(vars(self) | made | dropped)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(from_state(state))

    # The loss

    @cached_property
    def update_text_targets(self) -> int | None:
        """The labels with loss in this batch's whole update, over all ranks."""
        return None if self.totals is None else self.totals.text

    @cached_property
    def update_visual_targets(self) -> int | None:
        """The generated image positions in this batch's whole update, over all ranks."""
        return None if self.totals is None else self.totals.visual

    def count_labels(self) -> int:
        """The labels with loss. Of a pair, those of this side."""
        return 0 if self.repeated else self._count(self.labels)

    def _count(self, labels: Tensor) -> int:
        return int((self.within_samples(labels)[:, 1:] != IGNORE_INDEX).sum())

    def within_samples(self, labels: Tensor) -> Tensor:
        """Those labels, less any that a packed sample would be asked to predict of the next."""
        if not self.packed:
            return labels
        starts = upload(torch.tensor(self._starts), labels.device)
        return labels.index_fill(1, starts, IGNORE_INDEX)

    def settle_labels(self) -> None:
        """After a transform: the labels as they now are will be the ones that the totals count."""
        self.labels = self.within_samples(self.labels)
        self._settled_labels = self.count_labels()
        if self._rejected is not None:
            self._rejected.settle_labels()

    def _true_text_targets(self) -> int | None:
        """`update_text_targets`, mended or refused if the loop has changed which labels count."""
        targets = self.update_text_targets
        if self.totals is None or self.repeated:
            return targets
        counted = self._settled_labels
        if counted is None:
            spans = chain.from_iterable(sample.loss_spans for sample in self.held_samples)
            counted = sum(span.end - max(1, span.start) for span in spans)
        now = self._count(self._nearest_labels())
        # Totals that the loop has set are its own affair.
        if now == counted or targets != self.totals.text:
            return targets
        if targets == counted:
            return now
        raise UsageError(
            f"this batch had {counted:,} labels with loss when its update's targets were counted, "
            f"and now has {now:,}: change the labels in the loader's transform=, not in the loop"
        )

    def _nearest_labels(self) -> Tensor:
        """`labels` or, if they are unchanged since a move, their source, which needs no wait."""
        source, moved = self._moved_labels or (None, None)
        if source is not None and moved is self.labels and _is_unedited(moved):
            return source
        return self.labels

    def count_targets(self) -> tuple[int, int]:
        """This batch's own text and visual targets, as it now is. A pair counts both sides."""
        if self.repeated:
            return 0, 0
        sides = [self] if self._rejected is None else [self, self._rejected]
        text = sum(side.count_labels() for side in sides)
        visual = sum(int(side.generated_flat_mask.sum()) for side in sides)
        return text, visual

    def loss(self, text: Tensor | float = 0.0, visual: Tensor | float = 0.0) -> Tensor:
        """The loss to call `backward` on, from sums over this batch's text and visual targets.

        Its gradient is that of the means over the whole update, on any number of ranks.
        """
        text_targets = self._true_text_targets()
        visual_targets = self.update_visual_targets
        if text_targets is None or visual_targets is None:
            text_targets, visual_targets = self.count_targets()
        share = text / max(1, text_targets) + visual / max(1, visual_targets)
        return torch.as_tensor(share) * (0 if self.repeated else self.loss_scale)

    def loss_divisor(self) -> Tensor:
        """What a sum over the text targets is divided by to give the loss, on the batch's device.

        Both sides of a pair have their update's, so that their losses add up to its mean. With no
        totals it is this side's own count.
        """
        targets = self._true_text_targets()
        if targets is not None:
            return torch.full((), max(1, targets) / self.loss_scale, device=self.device)
        return (self.labels[:, 1:] != IGNORE_INDEX).sum().clamp(min=1) / self.loss_scale

    @property
    def repeated(self) -> bool:
        """True for a copy that only keeps this rank in step: see `mark_repeated`."""
        return self._repeated

    @repeated.setter
    def repeated(self, repeated: bool) -> None:
        if repeated:
            self.mark_repeated()
        elif self._repeated:
            raise UsageError("a repeated batch has lost its labels, and cannot be made to count")

    def mark_repeated(self) -> None:
        """Leave nothing to learn from or to score: no labels, generated positions or `samples`.

        A model can still run it. `held_samples` and `held_places` say what its rows hold.
        """
        if self._repeated:
            return
        self._repeated = True
        self.labels = torch.full_like(self.labels, IGNORE_INDEX)
        for name in (*FIELDS, "columns", "visual_code_spans", "transitions"):
            vars(self).pop(name, None)
        if self._rejected is not None:
            self._rejected.mark_repeated()

    # The samples

    @cached_property
    def held_samples(self) -> list[Sample]:
        """The samples in its rows, also if it is repeated."""
        decode, _, number, codes = self._source
        samples = decode(number, codes)
        return [sample._read_from(sample._dataset or self._dataset) for sample in samples]

    @cached_property
    def held_places(self) -> list[tuple[int, int]]:
        width = self.input_ids.shape[1]
        return [divmod(start, width) for start in self._starts.tolist()]

    @property
    def samples(self) -> list[Sample]:
        return [] if self._repeated else self.held_samples

    @property
    def places(self) -> list[tuple[int, int]]:
        return [] if self._repeated else self.held_places

    @property
    def tasks(self) -> list[str]:
        return [sample.task for sample in self.samples]

    @cached_property
    def columns(self) -> dict[str, list[Any]]:
        """Each kept column's value for each of `samples`, which is `None` for one that lacks it."""
        held = [sample.columns for sample in self.held_samples]
        names = dict.fromkeys(name for columns in held for name in columns)
        counted = [] if self._repeated else held
        return {name: [columns.get(name) for columns in counted] for name in names}

    @cached_property
    def built_for(self) -> BuiltFor | None:
        return None if self._dataset is None else BuiltFor.of(self._dataset[1])

    @property
    def rejected(self) -> "Batch | None":
        """For preference pairs, the rejected sequences: sample for sample, in the same shape."""
        return None if self._rejected is None else self.pass_on(self._rejected)

    @rejected.setter
    def rejected(self, batch: "Batch | None") -> None:
        self._rejected = batch

    def prompts(self) -> "Batch":
        """The prefixes with their images, padded on the left, for generation."""
        prompts = [sample.prompt() for sample in self.held_samples]
        if empty := [prompt.sample_id for prompt in prompts if not len(prompt)]:
            raise UsageError(f"sample {empty[0]} has no prompt: its loss starts at its first token")
        (batch,) = batches_of(arrays_of(prompts), Limits(), pad_left=True)
        batch.for_generation = True
        return self.pass_on(batch).to(self.device)

    def pass_on(self, other: "Batch") -> "Batch":
        """Give what a loader said of this batch to one made from its samples, and return that."""
        for name in _MARKS:
            setattr(other, name, getattr(self, name))
        for name in _LAZY_MARKS:
            vars(other).pop(name, None)
            if name in vars(self):
                setattr(other, name, getattr(self, name))
        if self._repeated:
            other.mark_repeated()
        return other

    # Attention and positions

    @property
    def attention_mask(self) -> Tensor:
        """`token_mask`, unless the batch is packed."""
        if self.packed:
            raise UsageError(
                "a packed batch has no attention_mask, since with one its samples would see each "
                "other: give a model transformers_inputs(batch, model=model), or text_position_ids "
                "and cu_seqlens. To find the padding, use token_mask"
            )
        return self.token_mask

    @attention_mask.setter
    def attention_mask(self, mask: Tensor) -> None:
        self.token_mask = mask

    @cached_property
    def position_ids(self) -> Tensor:
        """Qwen3-VL's three axes, `[3, rows, length]`. They restart with every sample."""
        grid = np.tile(self._padding_positions(), (3, 1, 1))
        return self._placed(grid, lambda sample: three_axis_positions(sample, self.geometry))

    @cached_property
    def text_position_ids(self) -> Tensor:
        """Plain positions, `[rows, length]`. They restart with every sample."""
        return self._placed(self._padding_positions(), lambda sample: np.arange(len(sample)))

    @cached_property
    def cu_seqlens(self) -> Tensor | None:
        """For a packed row, int32 edges of its samples. Any padding is one more sequence."""
        if not self.packed:
            return None
        return self._tensor(packed_edges(self.held_samples, self.input_ids.shape[1]))

    def _placed(self, grid: NDArray[Any], values: Callable[[Sample], NDArray[Any]]) -> Tensor:
        for sample, (row, column) in zip(self.held_samples, self.held_places, strict=True):
            grid[..., row, column : column + len(sample)] = values(sample)
        return self._tensor(grid)

    def _padding_positions(self) -> NDArray[np.int64]:
        """A packed row's padding counts up, so that it is one sequence and not many."""
        grid = np.zeros(self.input_ids.shape, np.int64)
        if self.packed:
            used = sum(map(len, self.held_samples))
            grid[0, used:] = np.arange(grid.shape[1] - used)
        return grid

    # Images

    @property
    def has_images(self) -> bool:
        return any(sample.images for sample in self.held_samples)

    @property
    def visual_codes(self) -> Tensor:
        """Unpacked on the batch's device: bits as uint8 zeros and ones, indices as int64."""
        return unpack_codes(self.visual_codes_packed, self.code_spec)

    @cached_property
    def visual_code_spans(self) -> list[Span]:
        """Each sample's rows of `visual_codes`."""
        edges = accumulate((sample.positions for sample in self.samples), initial=0)
        return [Span(start, end) for start, end in pairwise(edges)]

    @cached_property
    def image_grid_thw(self) -> Tensor:
        return self._visual_field("image_grid_thw")

    @cached_property
    def generated_flat_mask(self) -> Tensor:
        return self._visual_field("generated_flat_mask")

    @cached_property
    def generated_sequence_mask(self) -> Tensor:
        return self._visual_field("generated_sequence_mask")

    @cached_property
    def image_sequence_mask(self) -> Tensor:
        """The positions of all images, given and generated, in the order of `visual_codes`."""
        return self._tensor(self._from_visuals(Visuals.image_mask))

    @cached_property
    def transition_spans(self) -> Tensor:
        """All spans of `transitions`, int64 `[spans, 7]`.

        The columns are the sample, its row, the transition's index, its direction (0 for text to
        visual), the part, start and end. Part 0 is source tokens, 1 target tokens, 2 target rows of
        `visual_codes`, and 3 that same target among the generated codes alone.
        """
        return self._visual_field("transition_spans")

    @cached_property
    def transitions(self) -> list[list[Transition]]:
        """Each sample's events, with spans that index its row and `visual_codes`."""
        *_, spans = self._from_visuals(Visuals.of_batch)
        generated: dict[tuple[int, int], list[Span]] = {}
        for number, _, index, _, part, start, end in spans.tolist():
            if part == TARGET_GENERATED:
                generated.setdefault((number, index), []).append(Span(start, end))

        def place(event: Transition, number: int) -> Transition:
            row, column = self.places[number]
            first_code = self.visual_code_spans[number].start
            placed = event.placed(self.sample_ids[number], number, column, first_code)
            targets = tuple(generated.get((number, event.index), ()))
            return replace(placed, row=row, target_generated_spans=targets)

        return [
            [place(event, number) for event in sample.transitions]
            for number, sample in enumerate(self.samples)
        ]

    def selected_events(
        self,
        *,
        seed: int,
        update: int,
        max_text_to_visual: int | None = None,
        max_visual_to_text: int | None = None,
    ) -> list[list[Transition]]:
        """For each sample, a subset of its events that rotates with `update`."""
        limits = {TEXT_TO_VISUAL: max_text_to_visual, VISUAL_TO_TEXT: max_visual_to_text}
        return [select_events(events, seed, update, limits) for events in self.transitions]

    def _visual_field(self, name: str) -> Tensor:
        self._make_visual_fields()
        tensor: Tensor = vars(self)[name]
        return tensor

    def _make_visual_fields(self) -> None:
        fields = self.__dict__
        if fields.keys() >= _VISUAL_FIELDS:
            return
        arrays = self._from_visuals(Visuals.of_batch)
        if self._repeated:
            tokens, codes, grids, spans = arrays
            arrays = np.zeros_like(tokens), np.zeros_like(codes), grids, spans[:0]
        tensors = map(torch.from_numpy if self.input_ids.is_cpu else self._tensor, arrays)
        # One that the user has set stays.
        for name in FIELDS:
            fields.setdefault(name, next(tensors))

    def _from_visuals(self, take: Callable[[Visuals, int], T]) -> T:
        """From the arrays shared with other batches or, if those are gone or damaged, its own."""
        if self._source:
            _, visuals, number, _ = self._source
            try:
                return take(visuals, number)
            except ValueError:
                pass
        samples = self.held_samples
        rows, width = self.input_ids.shape
        lengths = np.array([len(sample) for sample in samples], np.int64)
        bounds = [0, len(samples)]
        placement = Placement(bounds, lengths, [(rows, width)], self.packed, self.for_generation)
        with _naming_damage(self.sample_ids, samples):
            return take(Visuals(lambda: tables_of(samples), placement), 0)

    # Devices

    @property
    def device(self) -> torch.device:
        return self.input_ids.device

    @property
    def nbytes(self) -> int:
        """About the memory that its tokens, codes and image files take."""
        files = sum(len(data) for sample in self.held_samples for data in sample.record["pixels"])
        own = 3 * self.input_ids.nbytes + self.visual_codes_packed.nbytes + files
        return own if self._rejected is None else own + self._rejected.nbytes

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> "Batch":
        """A batch whose tensors are on that device. This one stays where it is.

        A copy to a GPU is from pinned memory and does not block, unless `non_blocking` is `False`.
        The loader then pins the batches that follow, ahead of the loop.
        """
        target, kind = _device_and_type(device)
        if kind != "cuda" or non_blocking is False:
            arguments = (target, None, True) if non_blocking else (target,)
            return self._mapped(Tensor.to, arguments, leaves_cpu=kind != "cpu")
        moved = self._mapped(upload, (target,), leaves_cpu=True)
        if self.lookahead is not None:
            self.lookahead.demand.device = moved.device
        return moved

    def pin_memory(self) -> "Batch":
        return self._mapped(Tensor.pin_memory, (), leaves_cpu=True)

    def prepare(self) -> None:
        """Decode the records, and make what `to` would make. A loader does so ahead of the loop."""
        # A damaged field raises when it is read, however fast the loop is.
        with suppress(DatasetError):
            self._make_visual_fields()
            _ = self.held_samples
            if self._rejected is not None:
                self._rejected.prepare()
            if self.lookahead is not None and self.lookahead.demand.device is not None:
                device = self.lookahead.demand.device
                vars(self).update(vars(self._mapped(pinned, (device,), leaves_cpu=False)))

    def _mapped(self, change: Callable[..., Tensor], arguments: Any, leaves_cpu: bool) -> "Batch":
        """A copy in which each tensor is `change(tensor, *arguments)`."""
        if leaves_cpu:
            self._make_visual_fields()
        other = object.__new__(type(self))
        fields = other.__dict__ = self.__dict__.copy()
        for name in filterfalse(_NO_TENSORS.__contains__, fields):
            value = fields[name]
            if isinstance(value, Tensor):
                fields[name] = change(value, *arguments)
        if leaves_cpu and self.labels.is_cpu:
            other._moved_labels = self.labels, other.labels
        if self._rejected is not None:
            other._rejected = self._rejected._mapped(change, arguments, leaves_cpu)
        return other

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return upload(torch.from_numpy(array), self.device)


@cache
def _device_and_type(device: torch.device | str | int) -> tuple[torch.device, str]:
    """Cached, since torch takes as long over these as over moving a small tensor."""
    target = torch.device(device)
    return target, target.type


def _is_unedited(tensor: Tensor) -> bool:
    # torch counts a tensor's changes in place, except under `inference_mode`.
    return tensor.is_inference() or tensor._version == 0


def collate(samples: Iterable[Sample]) -> Batch:
    """Rows padded on the right. As a webdataset stage: `.batched(8, collation_fn=collate)`."""
    samples = list(samples)
    if not samples:
        raise UsageError("a batch needs at least one sample")
    if len({(sample.code_spec, sample.record["pad_id"]) for sample in samples}) > 1:
        raise DatasetError("samples with different tokenizers or codes cannot share a batch")
    batch = shape_batch(samples, Limits())
    if dataset := samples[0]._dataset:
        batch._read_from(dataset)
        batch.geometry = dataset[1].vision.geometry
    return batch


def require_batches(loader: Iterable[Any]) -> Iterator[Batch]:
    """A loader's batches, for a trainer that can take no other result of a transform."""
    for batch in loader:
        if not isinstance(batch, Batch):
            raise UsageError(
                f"the loader's transform returned a {type(batch).__name__}, and the trainer needs "
                "a Batch: set your results as attributes of the batch, and return it"
            )
        yield batch


def shape_batch(samples: Sequence[Sample], limits: Limits) -> Batch:
    """One batch of samples or of preference pairs, in the shape that `limits` ask for."""
    rejected = [sample.rejected for sample in samples if sample.rejected is not None]
    if not rejected:
        return next(batches_of(arrays_of(samples), limits))
    if len(rejected) < len(samples):
        raise DatasetError("preference pairs and other samples cannot share a batch")
    chosen_arrays = arrays_of(samples)
    rejected_arrays = arrays_of(rejected)
    widths = np.maximum(
        needed_widths(chosen_arrays, limits), needed_widths(rejected_arrays, limits)
    )
    batch = next(batches_of(chosen_arrays, limits, pair_widths=widths))
    batch.rejected = next(batches_of(rejected_arrays, limits, pair_widths=widths))
    return batch


def batches_of(
    arrays: BatchArrays,
    limits: Limits,
    *,
    pair_widths: Ints | None = None,
    pad_left: bool = False,
    thread: Executor | None = None,
) -> Iterator[Batch]:
    """The batches of those arrays, shaped as `limits` ask. A `thread` begins to fill them now.

    For one side of pairs, `pair_widths` has each batch's width, which serves both sides.
    """
    sides = 1 if pair_widths is None else 2
    widths = needed_widths(arrays, limits) if pair_widths is None else pair_widths
    shapes = [
        limits.shape(end - first, width, sides)
        for (first, end), width in zip(pairwise(arrays.bounds), widths.tolist(), strict=True)
    ]
    decoded = (arrays.samples(number, arrays.codes(number)) for number in range(len(shapes)))
    naming_damage = partial(_naming_damage, arrays.ids, chain.from_iterable(decoded))
    with naming_damage():
        placement = Placement(arrays.bounds, arrays.lengths, shapes, limits.pack, pad_left)
        all_grids = token_grids(arrays, placement, thread)

    def batches() -> Iterator[Batch]:
        visuals = Visuals(arrays.tables, placement)
        with naming_damage():
            for number, grids in enumerate(all_grids):
                yield Batch(arrays, number, grids, visuals)

    return batches()


@contextmanager
def _naming_damage(ids: list[str], samples: Iterable[Sample]) -> Iterator[None]:
    """Records are read raw, for speed. Their own checks then name the one at fault."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        for sample in samples:
            sample.check()
        raise DatasetError(f"{ids[:8]} do not make a batch: {error}") from None
