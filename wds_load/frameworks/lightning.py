"""Lightning's data module for loaders.

Lightning restores a bare loader's state only from a checkpoint taken inside an epoch, and only
after it has asked for the length. A data module's state is always restored, and before that; and
its loaders are made after the process group.
"""

from collections.abc import Callable, Iterator
from typing import Any

import lightning

from wds_load.batch.batch import Batch, require_batches
from wds_load.errors import StateError, UsageError
from wds_load.loader import Loader

# The key under which the loader's accumulation is saved, beside the keys of its own state.
_ACCUMULATE_KEY = "lightning_accumulate"


class DataModule(lightning.LightningDataModule):
    """`train()` makes a `Loader` or a `Mixture`, and `validation()` a `Loader`.

    Training batches have the `loss_scale` that undoes Lightning's averaging, so `training_step`
    returns `batch.loss(text, visual)`.
    """

    def __init__(
        self,
        train: Callable[[], Any],
        validation: Callable[[], Loader] | None = None,
    ) -> None:
        super().__init__()
        self._make_train = train
        self._make_validation = validation
        self._loader: Any = None
        self._last_trained: Batch | None = None
        # The loader's state until a batch has been trained on.
        self._initial_state: dict[str, Any] = {}

    def train_dataloader(self) -> Any:
        trainer: Any = self.trainer
        if self._loader is None:
            self._loader = self._make_train()
        loader = self._loader
        steps = trainer.accumulate_grad_batches
        if trainer.lightning_module.automatic_optimization and loader.accumulate != steps:
            raise UsageError(
                f"accumulate_grad_batches is {steps}, and the loader's accumulate "
                f"{loader.accumulate}: its totals of targets would be wrong"
            )
        if not any(isinstance(callback, _SetUpDataAgain) for callback in trainer.callbacks):
            trainer.callbacks = [_SetUpDataAgain(), *trainer.callbacks]

        if self._last_trained is not None:
            if not isinstance(loader, Loader):
                # Lightning has read a batch ahead of a mixture, which has no length.
                loader.load_state_dict(loader.state_dict(after=self._last_trained))
        elif self._initial_state:
            self._restore(trainer)
        else:
            self._initial_state = loader.state_dict()
        return _TrainingBatches(loader, self._training_epoch)

    def val_dataloader(self) -> Any:
        return self._make_validation() if self._make_validation else []

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        trainer: Any = self.trainer
        if trainer.training:
            self._check_in_step(batch, trainer.fit_loop.batch_idx + 1)
            self._last_trained = batch
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._last_trained is None:
            return self._initial_state
        state = self._loader.state_dict(after=self._last_trained)
        return {**state, _ACCUMULATE_KEY: self._loader.accumulate}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._initial_state = state_dict
        self._last_trained = None

    def _training_epoch(self) -> Iterator[Batch]:
        """The batches of one of Lightning's epochs."""
        trainer: Any = self.trainer
        loader = self._loader
        if isinstance(loader, Loader) and self._last_trained is not None:
            # Lightning may have left the last epoch early, as under `limit_train_batches`.
            loader.set_epoch((self._last_trained.epoch or 0) + 1)
        for batch in require_batches(loader):
            # Under manual optimization Lightning accumulates nothing, and keeps its count at 1.
            batch.loss_scale = loader.world_size * trainer.accumulate_grad_batches
            yield batch
        # A mixture with `max_epochs` has ended, and Lightning would begin empty epochs for ever.
        if not isinstance(loader, Loader):
            trainer.should_stop = True

    def _restore(self, trainer: Any) -> None:
        """Load the checkpoint's state, and fit Lightning's count of the epoch's batches to it."""
        loader = self._loader
        state = dict(self._initial_state)
        saved_accumulate = state.pop(_ACCUMULATE_KEY, loader.accumulate)
        loader.load_state_dict(state)

        progress = trainer.fit_loop.epoch_loop.batch_progress
        count = progress.current.ready
        if not isinstance(loader, Loader):
            if saved_accumulate != loader.accumulate:
                count = count // saved_accumulate * loader.accumulate
        elif progress.is_last_batch:
            # Lightning knows that a saved epoch was over only if its count is today's length.
            count = len(loader)
        elif saved_accumulate != loader.accumulate:
            count = loader.step
        progress.current.increment_by(count - progress.current.ready)
        if isinstance(loader, Loader) and len(loader) != loader.epoch_steps:
            # Lightning would keep the first length that it sees for all epochs.
            trainer.reload_dataloaders_every_n_epochs = 1

    def _check_in_step(self, batch: Batch, index: int) -> None:
        """Refuse a batch that is out of step with `index`, by which Lightning ends updates."""
        epoch_would_end_early = isinstance(self._loader, Loader) and index > (batch.step or 0)
        if epoch_would_end_early or index % self._loader.accumulate != batch.micro_step:
            raise StateError(
                f"Lightning is at batch {index} and the loader at step {batch.step} (step "
                f"{batch.micro_step} of an update), so batches would be lost or wrongly weighted: "
                "resume on the saved world size and accumulation, or from an epoch's end"
            )


class _SetUpDataAgain(lightning.Callback):
    """Makes Lightning ask for the training loader again, once it has restored a checkpoint.

    `estimated_stepping_batches` asks for it from `configure_optimizers`. By then Lightning has not
    restored its count of batches and, under FSDP, not the data module's state either.
    """

    def on_fit_start(self, trainer: lightning.Trainer, _: lightning.LightningModule) -> None:
        trainer.fit_loop._combined_loader = None


class _TrainingBatches:
    """The training loader as Lightning sees it. Its empty state only keeps Lightning quiet."""

    def __init__(self, loader: Any, epoch: Callable[[], Iterator[Batch]]) -> None:
        self._loader = loader
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        return self._epoch()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
