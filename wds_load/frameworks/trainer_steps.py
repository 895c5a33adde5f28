"""A loader's batches as the steps of transformers' `Trainer`, and its state in checkpoints.

A step's inputs are a dict. `batch` is the `Batch` on the device, and `scale` is the factor by
which the trainer multiplies the batch's share of the loss, to undo `Trainer`'s own averaging.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import transformers

from wds_load.batch.batch import Batch, require_batches
from wds_load.errors import StateError
from wds_load.format.lazy import cached_property
from wds_load.frameworks.distributed import sum_over_ranks
from wds_load.loader import BaseLoader, Loader

# The key of the loader's state among the callbacks' states in `trainer_state.json`.
_STATE_KEY = "wds_load"


def _step_inputs(batch: Batch, device: torch.device, scale: int) -> dict[str, Any]:
    batch = batch.to(device)
    # The trainer applies `scale`, so `batch.loss` must give the bare share.
    batch.loss_scale = 1
    return {
        "batch": batch,
        "scale": scale,
        # Trainer counts operations in the first of these, and tokens seen in either.
        "input_ids": batch.input_ids,
        "attention_mask": batch.input_ids.new_ones(count_tokens(batch)),
    }


def count_tokens(batch: Batch) -> int:
    """The tokens that a batch trains on: both sides of pairs, no padding, and none of a repeat."""
    return sum(len(sequence) for sample in batch.samples for sequence in sample.sequences)


class TrainingSteps:
    """The loader's epochs as one stream, cut wherever `Trainer` expects an epoch to end.

    Those are the loader's own ends unless the world size or the dataset has changed. Then Trainer's
    counts are off, and obeying its `set_epoch` would skip samples or repeat them.
    """

    def __init__(self, loader: Any, trainer: transformers.Trainer, state: "LoaderState") -> None:
        self.loader = loader
        self._trainer = trainer
        self._loader_state = state
        self._stream = self._all_epochs()

    def __len__(self) -> int:
        if not isinstance(self.loader, Loader):
            raise TypeError("a mixture has no length")
        return self.loader.epoch_steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self._trainer.is_in_train:
            self._loader_state.begin_preview()
            return self._rest_of_epoch()
        state = self._trainer.state
        # Resumed from a finished run, Trainer would take one more update before it looked.
        if state.global_step >= state.max_steps:
            return iter(())
        if not isinstance(self.loader, Loader):
            return self._stream
        steps_taken = state.global_step * self.loader.accumulate
        return islice(self._stream, len(self) - steps_taken % len(self))

    def _all_epochs(self) -> Iterator[dict[str, Any]]:
        yield from self._rest_of_epoch()
        # A mixture that ends, by `max_epochs`, has ended for good.
        while isinstance(self.loader, Loader):
            yield from self._rest_of_epoch()

    def _rest_of_epoch(self) -> Iterator[dict[str, Any]]:
        device = self._trainer.args.device
        scale = self.loader.world_size * self.loader.accumulate
        for batch in require_batches(self.loader):
            yield _step_inputs(batch, device, scale)


class EvaluationTotals(NamedTuple):
    """What an evaluation has over all ranks, and the steps that each takes."""

    text_targets: int
    visual_targets: int
    samples: int
    pairs: int
    steps: int


class EvaluationSteps:
    """All of a loader's evaluation batches, taken as a single update."""

    def __init__(self, loader: BaseLoader[Any], device: torch.device) -> None:
        self.loader = loader
        self._device = device
        #: Totals of the epoch that a trainer's loss needs. They are added to each step's inputs.
        self.extra_totals: dict[str, int] = {}
        #: Whether to take no step, as where there is no loss to find.
        self.is_skipped = False

    def __len__(self) -> int:
        return self.totals.steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Trainer takes the mean over the steps and the ranks.
        scale = self.loader.world_size * len(self)
        for batch in () if self.is_skipped else self.whole_epoch():
            batch.update_text_targets = self.totals.text_targets
            batch.update_visual_targets = self.totals.visual_targets
            yield _step_inputs(batch, self._device, scale) | self.extra_totals

    def whole_epoch(self) -> Iterator[Batch]:
        return require_batches(self.loader.evaluation_batches())

    @cached_property
    def totals(self) -> EvaluationTotals:
        """Where the index cannot know them, they take a pass and a collective call."""
        loader = self.loader
        if isinstance(loader, Loader) and loader.totals_from_index:
            source = loader.source
            column = partial(source.catalog.counts.column, rows=source.rows)
            text, visual = (int(column(name).sum()) for name in ("text_targets", "visual_targets"))
            pairs = int((column("rejected_tokens") > 0).sum())
            return EvaluationTotals(text, visual, len(source), pairs, loader.epoch_steps)
        counts = []
        for batch in self.whole_epoch():
            pairs = 0 if batch.rejected is None else len(batch.samples)
            counts.append((*batch.count_targets(), len(batch.samples), pairs))
        own_totals = [sum(column) for column in zip(*counts, strict=True)]
        text, visual, samples, pairs = sum_over_ranks(own_totals, loader.world_size, self._device)
        return EvaluationTotals(text, visual, samples, pairs, len(counts))


class LoaderState(transformers.TrainerCallback):
    """Saves the loader's state in each checkpoint, and restores it when training resumes.

    It is not an `ExportableState`, which Trainer may rebuild from JSON, without the loader.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._before_preview: dict[str, Any] | None = None

    def begin_preview(self) -> None:
        """Note the loader's position before batches are looked at, for training to start there."""
        self._undo_preview()
        self._before_preview = self._loader.state_dict()

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._undo_preview()
        if state.global_step == 0:
            return
        if _STATE_KEY not in state.stateful_callbacks:
            raise StateError("the checkpoint has no loader's state: another Trainer saved it")
        self._loader.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        if args.max_steps <= 0 and not self._epochs_agree(state):
            raise StateError(
                "the world size, the accumulation or the dataset has changed since training began, "
                "so Trainer would miscount epochs: set max_steps in place of num_train_epochs"
            )

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        # Trainer fetches one update's batches at a time, so here it has none in hand.
        state.stateful_callbacks[_STATE_KEY] = self._loader.state_dict()
        if isinstance(self._loader, Loader):
            # Trainer's own figure starts from the epoch's beginning again after a resume.
            state.epoch = state.global_step * self._loader.accumulate / self._loader.epoch_steps

    def _undo_preview(self) -> None:
        if self._before_preview is not None:
            self._loader.load_state_dict(self._before_preview)
            self._before_preview = None

    def _epochs_agree(self, state: Any) -> bool:
        """Whether Trainer's count of updates, in today's epochs, gives the loader's position."""
        loader = self._loader
        steps_taken = state.global_step * loader.accumulate
        return (
            len(loader) == loader.epoch_steps
            and (steps_taken - loader.step) % loader.epoch_steps == 0
            and math.isclose(steps_taken / loader.epoch_steps, state.epoch)
        )


class TrlBase(transformers.Trainer):
    """What the subclasses of TRL's trainers share. It precedes TRL's class among their bases."""

    # TRL's own types are wider than those that transformers declares.
    args: Any
    model: Any
    train_dataset: Any
    _metrics: dict[str, dict[str, list[float]]]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint and getattr(self.args, "sync_ref_model", False):
            raise StateError(
                "sync_ref_model changes the reference model, which no checkpoint holds, so this "
                "run cannot be resumed: start a new one from the checkpoint's weights"
            )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """TRL would log every dataset's metrics as `eval_`, and mix `predict`'s into the next."""
        output = super().evaluation_loop(*args, **kwargs)
        prefix = kwargs.get("metric_key_prefix", "eval")
        means = {}
        for name, values in self._metrics["eval"].items():
            # A reward function may pass over all the rows of a step.
            if known := [value for value in values if not math.isnan(value)]:
                means[f"{prefix}_{name}"] = sum(known) / len(known)
        self._metrics["eval"].clear()
        return output._replace(metrics=means | (output.metrics or {}))
