"""A loader's batches as the steps of transformers' `Trainer`, and its place in checkpoints."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
import transformers

from wds_load.batch.batch import Batch
from wds_load.errors import StateError
from wds_load.frameworks.totals import with_totals
from wds_load.loader import Loader

# Among the callbacks' states in `trainer_state.json`.
_SAVED_AS = "wds_load"


def _inputs(batch: Batch, device: torch.device, scale: int) -> dict[str, Any]:
    """A step's inputs. `scale` undoes Trainer's averaging, and it counts tokens in the tensors."""
    batch = batch.to(device)
    tensors = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    return {"batch": batch, "scale": scale, **tensors}


class TrainingSteps:
    """The loader's epochs as one stream, cut wherever Trainer expects an epoch to end.

    Those are the loader's own ends unless the world size or the dataset has changed. Then Trainer's
    counts are off, and obeying its `set_epoch` would skip samples or repeat them.
    """

    def __init__(self, loader: Any, trainer: transformers.Trainer) -> None:
        self.loader, self._trainer = loader, trainer
        self._stream = _all_epochs(loader, trainer.args.device)

    def __len__(self) -> int:
        if not isinstance(self.loader, Loader):
            raise TypeError("a mixture has no length")
        return self.loader.epoch_steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Resumed from a finished run, Trainer would take one more update before it looked.
        if self._trainer.state.global_step >= self._trainer.state.max_steps:
            return iter(())
        if not isinstance(self.loader, Loader):
            return self._stream
        taken = self._trainer.state.global_step * self._trainer.args.gradient_accumulation_steps
        return islice(self._stream, len(self) - taken % len(self))


def _all_epochs(loader: Any, device: torch.device) -> Iterator[dict[str, Any]]:
    while True:
        for batch in with_totals(loader, device):
            yield _inputs(batch, device, loader.world_size * loader.accumulate)
        # A mixture with `max_epochs` has ended for good.
        if not isinstance(loader, Loader):
            return


class EvaluationSteps:
    """One epoch, taken as a single update."""

    def __init__(self, loader: Loader, device: torch.device) -> None:
        self.loader, self._device = loader, device
        #: What a trainer's loss needs to know of the whole epoch. Each step's inputs have it too.
        self.counts: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        loader = self.loader
        totals = [
            int(loader.source.catalog.counts.column(name, loader.source.rows).sum())
            for name in ("text_targets", "visual_targets")
        ]
        scale = loader.world_size * len(loader)
        for batch in loader:
            batch.update_text_targets, batch.update_visual_targets = totals
            yield _inputs(batch, self._device, scale) | self.counts


class Resume(transformers.TrainerCallback):
    """Saves the loader's state in each checkpoint, and restores it when training resumes.

    It is not an `ExportableState`, which Trainer may rebuild from JSON, without the loader.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if not state.global_step:
            return
        if _SAVED_AS not in state.stateful_callbacks:
            raise StateError("the checkpoint has no loader's state: another Trainer saved it")
        self._loader.load_state_dict(state.stateful_callbacks[_SAVED_AS])
        if args.max_steps <= 0 and not self._in_step(state):
            raise StateError(
                "the world size, the accumulation or the dataset has changed since training began, "
                "so Trainer would miscount epochs: set max_steps in place of num_train_epochs"
            )

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        # Trainer fetches one update's batches at a time, so here it has none in hand.
        state.stateful_callbacks[_SAVED_AS] = self._loader.state_dict()
        if isinstance(self._loader, Loader):
            # Its own figure starts from the epoch's beginning again after a resume.
            steps = self._loader.epoch_steps
            state.epoch = state.global_step * self._loader.accumulate / steps

    def _in_step(self, state: Any) -> bool:
        """Whether dividing the updates by today's epoch length still gives the loader's place."""
        loader = self._loader
        position, steps = loader.position, loader.epoch_steps
        counted = state.global_step * loader.accumulate
        return (
            len(loader) == steps
            and (counted - position.steps_before - position.steps) % steps == 0
            and math.isclose(counted / steps, state.epoch)
        )
