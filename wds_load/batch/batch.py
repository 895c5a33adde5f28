"""`Batch`: samples placed in a grid of tokens.

Each sample has a row and a first column. Padding on the right or the left, filler rows and packing
are all just placements, so every field is computed in one way. What most steps need is made at
once; the rest is made when it is first read, on the batch's device.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wds_load.batch.codes import unpack_codes
from wds_load.batch.events import select_events
from wds_load.batch.grids import Placement, needed_widths, token_cells
from wds_load.batch.pickling import from_state, to_state
from wds_load.batch.positions import three_axis_positions
from wds_load.batch.visual import FIELDS, TARGET_GENERATED, Visuals
from wds_load.errors import DatasetError, UsageError
from wds_load.format.bundle import Bundle, bundle_samples, tables_of
from wds_load.format.display import Displayed
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import Geometry
from wds_load.format.sample import IGNORE_INDEX, Sample
from wds_load.format.spans import TEXT_TO_VISUAL, VISUAL_TO_TEXT, Ints, Span, Transition
from wds_load.sampling.limits import Limits

T = TypeVar("T")

_INT64, _VISUAL_FIELDS = np.dtype(np.int64), frozenset(FIELDS)
# What a loader says of a batch, which is as true of its rejected side and of its prompts.
_MARKS = (
    "repeated",
    "skipped_ids",
    "totals",
    "loss_scale",
    "run_has_images",
    "max_sequence_tokens",
    "epoch",
    "step",
    "micro_step",
    "key",
    "geometry",
    "_dataset",
)
_NO_TENSORS = frozenset(
    (*_MARKS, "sample_ids", "_starts", "packed", "code_spec", "_source", "origin", "step_cost")
)


class Totals(Protocol):
    """The targets of one update, over all its steps and ranks. Reading may be a collective call."""

    @property
    def text(self) -> int: ...

    @property
    def visual(self) -> int: ...


@dataclass(frozen=True)
class BuiltFor:
    """What a batch knows of its dataset's tokenizer. Unlike the dataset, it is pickled with it."""

    model: str
    vocab_size: int
    control_ids: dict[str, int]
    special_ids: frozenset[int]
    has_inline_codes: bool


class Batch(Displayed):
    """`input_ids`, `labels` and `attention_mask` are int64 `[rows, length]`.

    `samples[i]` starts at `places[i]`, a row and a column.
    """

    _rejected: "Batch | None" = None
    #: True for the result of `prompts()`.
    for_generation: bool = False
    #: True for a batch that only keeps this rank in step. Give it weight 0.
    repeated: bool = False
    #: The samples that were planned for it and left out: damaged ones, and those in `skip=`.
    skipped_ids: tuple[str, ...] = ()
    #: The source of `update_text_targets` and `update_visual_targets`. Set by a loader.
    totals: Totals | None = None
    #: The factor that undoes the framework's averaging of gradients: under DDP, the world size.
    loss_scale: float = 1
    #: Whether any batch of this batch's loader may have images, on any rank.
    run_has_images: bool = False
    #: The loader's own, if it was given one: samples so long may pass a model's context.
    max_sequence_tokens: int | None = None
    #: Where a loader was: the epoch, this rank's step in it, and the step within its update.
    epoch: int | None = None
    step: int | None = None
    micro_step: int | None = None
    #: The key of a mixture that this batch is of.
    key: str | None = None
    #: What the dataset's model asks of its images. Set by a loader.
    geometry: Geometry | None = None
    #: For `state_dict(after=)`: what made it, where that began, and the steps taken.
    origin: tuple[Any, Any, int] | None = None
    #: For `stats()`: what its step's samples cost on all ranks, and what the step takes of them.
    step_cost: tuple[float, float] | None = None

    def __init__(
        self, bundle: Bundle, number: int, grids: NDArray[np.int64], visuals: Visuals
    ) -> None:
        first, last = bundle.bounds[number : number + 2]
        self.sample_ids, self._starts = bundle.ids[first:last], visuals.placement.starts[first:last]
        self.packed, self.code_spec = visuals.placement.packed, bundle.code_spec
        codes = bundle.codes(number)
        self._source: Any = bundle.samples, visuals, number, codes
        self.input_ids = torch.from_numpy(grids[0])
        self.labels = torch.from_numpy(grids[1])
        self.attention_mask = torch.from_numpy(grids[2])
        self.visual_codes_packed = torch.from_numpy(codes)

    def __len__(self) -> int:
        return len(self._starts)

    def __repr__(self) -> str:
        return f"Batch({len(self)} samples, shape={list(self.input_ids.shape)})"

    def __getstate__(self) -> dict[str, Any]:
        self.prepare()
        _ = self.built_for
        # The source has the samples of other batches too.
        return to_state(vars(self) | {"samples": self.samples, "_source": None, "_dataset": None})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(from_state(state))

    @property
    def rejected(self) -> "Batch | None":
        """For preference pairs, the rejected sequences: sample for sample, in the same shape."""
        return None if self._rejected is None else self._marked(self._rejected)

    @rejected.setter
    def rejected(self, batch: "Batch | None") -> None:
        self._rejected = batch

    @cached_property
    def update_text_targets(self) -> int | None:
        """The labels with loss in this batch's whole update, over all ranks."""
        return None if self.totals is None else self.totals.text

    @cached_property
    def update_visual_targets(self) -> int | None:
        """The generated image positions in this batch's whole update, over all ranks."""
        return None if self.totals is None else self.totals.visual

    def count_targets(self) -> tuple[int, int]:
        """This batch's own text and visual targets, as it now is. A pair counts both sides."""
        if self.repeated:
            return 0, 0
        sides = [self] if self._rejected is None else [self, self._rejected]
        text = sum(int((side.labels[:, 1:] != IGNORE_INDEX).sum()) for side in sides)
        visual = sum(int(side.generated_flat_mask.sum()) for side in sides)
        return text, visual

    def loss(self, text: Tensor | float = 0.0, visual: Tensor | float = 0.0) -> Tensor:
        """The loss to call `backward` on, from sums over this batch's text and visual targets.

        Its gradient is that of the means over the whole update, on any number of ranks.
        """
        text_targets, visual_targets = self.update_text_targets, self.update_visual_targets
        if text_targets is None or visual_targets is None:
            text_targets, visual_targets = self.count_targets()
        share = text / max(1, text_targets) + visual / max(1, visual_targets)
        return torch.as_tensor(share) * (0 if self.repeated else self.loss_scale)

    def count_labels(self) -> int:
        """The labels with loss. Of a pair, those of this side."""
        return 0 if self.repeated else int((self.labels[:, 1:] != IGNORE_INDEX).sum())

    def loss_divisor(self) -> Tensor:
        """What a sum over the text targets is divided by to give `loss`, on the batch's device."""
        targets = self.update_text_targets
        if targets is not None:
            return torch.full((), max(1, targets) / self.loss_scale, device=self.device)
        return (self.labels[:, 1:] != IGNORE_INDEX).sum().clamp(min=1) / self.loss_scale

    @property
    def has_images(self) -> bool:
        return any(sample.images for sample in self.samples)

    @cached_property
    def built_for(self) -> BuiltFor | None:
        if self._dataset is None:
            return None
        manifest = self._dataset[1]
        tokens = manifest.tokenizer
        special = {tokens.eos_id, tokens.pad_id, *tokens.bos_ids, *tokens.control_ids.values()}
        inline = manifest.layout.get("code_offset") is not None
        return BuiltFor(
            manifest.model, tokens.vocab_size, tokens.control_ids, frozenset(special), inline
        )

    def mark_repeated(self) -> None:
        """Make this a batch that only keeps its rank in step."""
        self.repeated = True

    @property
    def device(self) -> torch.device:
        return self.input_ids.device

    @cached_property
    def samples(self) -> list[Sample]:
        decode, _, number, codes = self._source
        samples: list[Sample] = decode(number, codes)
        return [sample._read_from(self._dataset) for sample in samples]

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        return [divmod(start, self.input_ids.shape[1]) for start in self._starts.tolist()]

    @property
    def tasks(self) -> list[str]:
        return [sample.task for sample in self.samples]

    @cached_property
    def columns(self) -> dict[str, list[Any]]:
        """Each kept column's value for each sample, which is `None` for one that lacks it."""
        each = [sample.columns for sample in self.samples]
        names = dict.fromkeys(name for own in each for name in own)
        return {name: [own.get(name) for own in each] for name in names}

    @cached_property
    def visual_code_spans(self) -> list[Span]:
        """Each sample's rows of `visual_codes`."""
        edges = accumulate((sample.positions for sample in self.samples), initial=0)
        return [Span(start, end) for start, end in pairwise(edges)]

    @property
    def visual_codes(self) -> Tensor:
        """Unpacked on the batch's device: bits as uint8 zeros and ones, indices as int64."""
        return unpack_codes(self.visual_codes_packed, self.code_spec)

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
    def transition_spans(self) -> Tensor:
        """All spans of `transitions`, int64 `[spans, 7]`.

        The columns are the sample, its row, the transition's index, its direction (0 for text to
        visual), the part, start and end. Part 0 is source tokens, 1 target tokens, 2 target rows of
        `visual_codes`, and 3 that same target among the generated codes alone.
        """
        return self._visual_field("transition_spans")

    @cached_property
    def image_sequence_mask(self) -> Tensor:
        """The positions of all images, given and generated, in the order of `visual_codes`."""
        return self._tensor(self._visual(Visuals.image_mask))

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
        edges = [0, *accumulate(map(len, self.samples)), self.input_ids.shape[1]]
        return self._tensor(np.unique(np.array(edges, np.int32)))

    @cached_property
    def transitions(self) -> list[list[Transition]]:
        """Each sample's events, with spans that index its row and `visual_codes`."""
        generated: dict[tuple[int, int], tuple[Span, ...]] = {}
        for i, _, index, _, part, start, end in self._visual(Visuals.of_batch)[-1].tolist():
            if part == TARGET_GENERATED:
                generated[i, index] = (*generated.get((i, index), ()), Span(start, end))
        placed = zip(self.samples, self.places, self.visual_code_spans, strict=True)
        return [
            [
                replace(
                    event.placed(sample.sample_id, i, column, codes.start),
                    row=row,
                    target_generated_spans=generated.get((i, event.index), ()),
                )
                for event in sample.transitions
            ]
            for i, (sample, (row, column), codes) in enumerate(placed)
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

    def prompts(self) -> "Batch":
        """The prefixes with their images, padded on the left, for generation."""
        prompts = [sample.prompt() for sample in self.samples]
        if empty := [prompt.sample_id for prompt in prompts if not len(prompt)]:
            raise UsageError(f"sample {empty[0]} has no prompt: its loss starts at its first token")
        (batch,) = batches_of(bundle_samples(prompts), Limits(), pad_left=True)
        self._marked(batch)
        batch.for_generation = True
        return batch.to(self.device)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """A batch whose tensors are on that device. This one stays where it is."""
        target = torch.device(device)
        return self._mapped(Tensor.to, (target, None, non_blocking), target.type != "cpu")

    def pin_memory(self) -> "Batch":
        return self._mapped(Tensor.pin_memory, (), True)

    def prepare(self) -> None:
        """Decode the records, and make what `to` would make. A loader does so ahead of the loop."""
        # A damaged field raises when it is read, however fast the loop is.
        with suppress(DatasetError):
            self._make_visual_fields()
            _ = self.samples
            if self._rejected is not None:
                self._rejected.prepare()

    def _mapped(self, change: Callable[..., Tensor], arguments: Any, leaving: bool) -> "Batch":
        # A later copy to a GPU, from memory that is not pinned, would wait for the GPU.
        if leaving:
            self._make_visual_fields()
        other = object.__new__(type(self))
        fields = other.__dict__ = self.__dict__.copy()
        for name, value in self.__dict__.items():
            # torch's check of a type is slow where the answer is no.
            if name not in _NO_TENSORS and isinstance(value, Tensor):
                fields[name] = change(value, *arguments)
        if self._rejected is not None:
            other._rejected = self._rejected._mapped(change, arguments, leaving)
        return other

    def _visual_field(self, name: str) -> Tensor:
        self._make_visual_fields()
        tensor: Tensor = vars(self)[name]
        return tensor

    def _make_visual_fields(self) -> None:
        fields = self.__dict__
        if not fields.keys() >= _VISUAL_FIELDS:
            make = torch.from_numpy if self.input_ids.is_cpu else self._tensor
            made = zip(FIELDS, map(make, self._visual(Visuals.of_batch)), strict=True)
            fields.update([field for field in made if field[0] not in fields])

    def _visual(self, take: Callable[[Visuals, int], T]) -> T:
        """From the arrays of its bundle or, if that is gone or has damage, from its own samples."""
        if self._source:
            try:
                return take(self._source[1], self._source[2])
            except ValueError:
                pass
        samples, (rows, width) = self.samples, self.input_ids.shape
        lengths = np.array([len(sample) for sample in samples], np.int64)
        shape = [(rows, width)], self.packed, self.for_generation
        alone = Visuals(lambda: tables_of(samples), Placement([0, len(samples)], lengths, *shape))
        with _naming_damage(self.sample_ids, samples):
            return take(alone, 0)

    def _marked(self, other: "Batch") -> "Batch":
        for name in _MARKS:
            setattr(other, name, getattr(self, name))
        # Only if they were read or set: reading them may be a collective call.
        for name in vars(self).keys() & {
            "update_text_targets",
            "update_visual_targets",
            "built_for",
        }:
            setattr(other, name, getattr(self, name))
        return other

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _placed(self, grid: NDArray[Any], values: Callable[[Sample], NDArray[Any]]) -> Tensor:
        for sample, (row, column) in zip(self.samples, self.places, strict=True):
            grid[..., row, column : column + len(sample)] = values(sample)
        return self._tensor(grid)

    def _padding_positions(self) -> NDArray[np.int64]:
        """A packed row's padding counts up, so that it is one sequence and not many."""
        grid = np.zeros(self.input_ids.shape, np.int64)
        if self.packed:
            used = sum(map(len, self.samples))
            grid[0, used:] = np.arange(grid.shape[1] - used)
        return grid


def batches_of(
    bundle: Bundle, limits: Limits, *, pair_widths: Ints | None = None, pad_left: bool = False
) -> Iterator[Batch]:
    """A bundle's batches, shaped as `limits` ask. `pair_widths` serve both sides of pairs."""
    sides, widths = (1, needed_widths(bundle, limits)) if pair_widths is None else (2, pair_widths)
    asked = zip(pairwise(bundle.bounds), widths.tolist(), strict=True)
    shapes = [limits.shape(last - first, width, sides) for (first, last), width in asked]
    decoded = (bundle.samples(number, bundle.codes(number)) for number in range(len(shapes)))
    with _naming_damage(bundle.ids, chain.from_iterable(decoded)):
        placement = Placement(bundle.bounds, bundle.lengths, shapes, limits.pack, pad_left)
        cells = token_cells(bundle, placement)
    visuals = Visuals(bundle.tables, placement)
    for number, (start, end) in enumerate(pairwise(placement.edges)):
        grids = cells[:, start:end].astype(_INT64).reshape(3, *shapes[number])
        yield Batch(bundle, number, grids, visuals)


@contextmanager
def _naming_damage(ids: list[str], samples: Iterable[Sample]) -> Iterator[None]:
    """Records are read raw, for speed. Their own checks then name the one at fault."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        for sample in samples:
            sample.check()
        raise DatasetError(f"{ids[:8]} do not make a batch: {error}") from None
