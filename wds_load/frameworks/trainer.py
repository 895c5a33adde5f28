"""transformers' `Trainer`, fed by loaders.

The stock one would split the batches again, replay an epoch to resume, and average losses over
batches of unequal sizes.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor

from wds_load.batch.batch import Batch
from wds_load.errors import UsageError
from wds_load.frameworks.totals import with_totals
from wds_load.loader import Loader
from wds_load.order.position import StateError

# Among the callbacks' states in `trainer_state.json`.
_SAVED_AS = "wds_load"


class Trainer(transformers.Trainer):
    """`train_dataset` is a `Loader` or a `Mixture`, and `eval_dataset` a `Loader`.

    `batch_loss(model, batch)` returns the batch's share of its update's loss: sums over targets,
    divided by `batch.update_text_targets` and `batch.update_visual_targets`. Ranks, accumulation
    and repeated batches are seen to here. In evaluation the whole epoch is one update.
    """

    def __init__(
        self, *args: Any, batch_loss: Callable[[Any, Batch], Tensor], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.compute_loss_func or self.compute_metrics:
            raise UsageError(
                "compute_loss_func and compute_metrics would never be called: there is batch_loss"
            )
        if self.args.n_gpu > 1:
            raise UsageError("a batch cannot be split among GPUs: start one process a GPU")
        self.args.ignore_data_skip = True
        self._batch_loss = batch_loss
        self.add_callback(_Resume(self.train_dataset))

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        steps = self.args.gradient_accumulation_steps
        if getattr(loader, "accumulate", None) != steps:
            raise UsageError(f"train_dataset must be a Loader or a Mixture with accumulate={steps}")
        return _Training(loader, self)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given: Any = self.eval_dataset
        loader = given if eval_dataset is None else eval_dataset
        loader = given[loader] if isinstance(loader, str) else loader
        if not isinstance(loader, Loader) or loader.tail == "drop":
            raise UsageError('eval_dataset must be a Loader, and its tail not "drop"')
        return _Evaluation(loader, self.args.device)

    def num_examples(self, dataloader: Any) -> int:
        """For the logs. Trainer would multiply the steps by a batch size that is not used."""
        return len(dataloader.loader.source)

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        batch = inputs["batch"]
        return self._batch_loss(model, batch) * float(0 if batch.repeated else inputs["scale"])

    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, inputs), None, None


def _inputs(batch: Batch, device: torch.device, scale: int) -> dict[str, Any]:
    """A step's inputs. `scale` undoes Trainer's averaging, and it counts tokens in the tensors."""
    batch = batch.to(device)
    tensors = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    return {"batch": batch, "scale": scale, **tensors}


class _Training:
    """The loader's epochs as one stream, cut wherever Trainer expects an epoch to end.

    Those are the loader's own ends unless the world size has changed. Then Trainer's counts are
    off, and obeying its `set_epoch` would skip samples or repeat them.
    """

    def __init__(self, loader: Any, trainer: Trainer) -> None:
        self.loader, self._trainer = loader, trainer
        self._stream = _endless(loader, trainer.args.device)

    def __len__(self) -> int:
        if not isinstance(self.loader, Loader):
            raise TypeError("a mixture has no length")
        return self.loader.epoch_steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not isinstance(self.loader, Loader):
            return self._stream
        taken = self._trainer.state.global_step * self._trainer.args.gradient_accumulation_steps
        return islice(self._stream, len(self) - taken % len(self))


def _endless(loader: Any, device: torch.device) -> Iterator[dict[str, Any]]:
    while True:
        for batch in with_totals(loader, device):
            yield _inputs(batch, device, loader.world_size * loader.accumulate)


class _Evaluation:
    def __init__(self, loader: Loader, device: torch.device) -> None:
        self.loader, self._device = loader, device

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
            yield _inputs(batch, self._device, scale)


class _Resume(transformers.TrainerCallback):
    """Not an `ExportableState`, which Trainer may rebuild from JSON, without the loader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if not state.global_step:
            return
        if _SAVED_AS not in state.stateful_callbacks:
            raise StateError("the checkpoint has no loader's state: another Trainer saved it")
        self._loader.load_state_dict(state.stateful_callbacks[_SAVED_AS])
        if args.max_steps <= 0 and not self._in_step(state.global_step):
            raise StateError(
                "the world size or the accumulation has changed since training began, so Trainer "
                "would miscount epochs: set max_steps in place of num_train_epochs"
            )

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        # Trainer fetches one update's batches at a time, so here it has none in hand.
        state.stateful_callbacks[_SAVED_AS] = self._loader.state_dict()
        if isinstance(self._loader, Loader):
            # Its own figure starts from the epoch's beginning again after a resume.
            steps = self._loader.epoch_steps
            state.epoch = state.global_step * self._loader.accumulate / steps

    def _in_step(self, updates: int) -> bool:
        loader = self._loader
        position, steps = loader.position, loader.epoch_steps
        return not position.past and (updates * loader.accumulate - position.steps) % steps == 0
