"""Lightning's data module for loaders.

Lightning restores a bare loader's state only from a checkpoint taken inside an epoch, and only
after it has asked for the length. A data module's state is always restored, and before that; and
its loaders are made after the process group.
"""

from collections.abc import Callable
from typing import Any

import lightning

from wds_load.batch.batch import Batch
from wds_load.errors import StateError, UsageError
from wds_load.frameworks.totals import with_totals
from wds_load.loader import Loader

# Saved beside the keys of the loader's own state.
_ACCUMULATE = "lightning_accumulate"


class DataModule(lightning.LightningDataModule):
    """`train()` makes a `Loader` or a `Mixture`, and `validation()` a `Loader`."""

    def __init__(
        self,
        train: Callable[[], Any],
        validation: Callable[[], Loader] | None = None,
    ) -> None:
        super().__init__()
        self._make_train, self._make_validation = train, validation
        self._loader: Any = None
        # The state that holds until a batch has been trained on.
        self._saved: dict[str, Any] = {}
        self._last: Batch | None = None

    def train_dataloader(self) -> Any:
        trainer: Any = self.trainer
        if self._loader is None:
            self._loader = self._make_train()
        loader, steps = self._loader, trainer.accumulate_grad_batches
        if trainer.lightning_module.automatic_optimization and loader.accumulate != steps:
            raise UsageError(
                f"accumulate_grad_batches is {steps}, and the loader's accumulate "
                f"{loader.accumulate}: its totals of targets would be wrong"
            )
        if self._last is None and self._saved:
            state = dict(self._saved)
            before = state.pop(_ACCUMULATE, loader.accumulate)
            loader.load_state_dict(state)
            if before != loader.accumulate:
                _recount_batches(trainer, loader, before)
            if isinstance(loader, Loader):
                _follow_resize(trainer, loader)
        elif self._last is None:
            self._saved = loader.state_dict()
        elif not isinstance(loader, Loader):
            loader.load_state_dict(loader.state_dict(after=self._last))
        return _Training(loader, trainer)

    def val_dataloader(self) -> Any:
        return self._make_validation() if self._make_validation else []

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        trainer: Any = self.trainer
        if trainer.training:
            self._check(batch, trainer.fit_loop.batch_idx + 1)
            self._last = batch
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._last is None:
            return self._saved
        # Lightning reads a batch ahead of a mixture, which has no length.
        return {**self._loader.state_dict(after=self._last), _ACCUMULATE: self._loader.accumulate}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved, self._last = state_dict, None

    def _check(self, batch: Batch, index: int) -> None:
        """Refuse a batch that is out of step with the count by which Lightning ends updates."""
        cut_short = isinstance(self._loader, Loader) and index > (batch.step or 0)
        if cut_short or index % self._loader.accumulate != batch.micro_step:
            raise StateError(
                f"Lightning is at batch {index} and the loader at step {batch.step} (step "
                f"{batch.micro_step} of an update), so batches would be lost or wrongly weighted: "
                "resume on the saved world size and accumulation, or from an epoch's end"
            )


def _recount_batches(trainer: Any, loader: Any, before: int) -> None:
    """Correct Lightning's count of the epoch's batches, made under the old accumulation."""
    count = trainer.fit_loop.epoch_loop.batch_progress.current
    if isinstance(loader, Loader):
        taken = loader.position.steps_before + loader.position.steps
    else:
        taken = count.ready // before * loader.accumulate
    count.increment_by(taken - count.ready)


def _follow_resize(trainer: Any, loader: Loader) -> None:
    """Make Lightning follow a change of epoch length. It would keep the first that it sees."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if progress.is_last_batch:
        # It knows that a saved epoch was over only if its count has reached today's length.
        progress.current.increment_by(len(loader) - progress.current.ready)
    if len(loader) != loader.epoch_steps:
        trainer.reload_dataloaders_every_n_epochs = 1


class _Training:
    """The training loader as Lightning sees it. Its empty state only keeps Lightning quiet."""

    def __init__(self, loader: Any, trainer: Any) -> None:
        self._loader, self._trainer = loader, trainer

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        yield from with_totals(self._loader, self._trainer.strategy.root_device)
        # A mixture with `max_epochs` has ended, and Lightning would begin empty epochs for ever.
        if not isinstance(self._loader, Loader):
            self._trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
