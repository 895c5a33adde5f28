"""Which framework is iterating a loader: to refuse the wrong wrappers, and to scale the loss.

A dataset is never told what wraps it, so the only evidence is who is calling.
"""

import sys
from collections.abc import Iterator
from traceback import walk_stack
from typing import Any

from wds_load.errors import UsageError

_FRAMEWORKS = ("accelerate.", "torch.utils.data", "lightning.", "pytorch_lightning.")


def _callers() -> Iterator[tuple[str, Any]]:
    """The module and the `self` of each caller, nearest first."""
    for frame, _ in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_FRAMEWORKS):
            yield module, frame.f_locals.get("self")


def refuse_wrappers(loader: object) -> None:
    """Refuse the wrappers that would lose batches or regroup them without a word.

    Call this from `__iter__` and from `set_epoch`, which alone runs outside the workers.
    """
    name = type(loader).__name__
    for module, caller in _callers():
        if module == "accelerate.data_loader":
            raise UsageError(
                f"Accelerate has prepared a DataLoader around this {name}, which already splits "
                "by rank: it would split again and read ahead of the saved state. Leave it out of "
                "accelerator.prepare; with transformers, use wds_load.frameworks.trainer.Trainer."
            )
        is_fetcher = module == "torch.utils.data._utils.fetch"
        if is_fetcher and getattr(caller, "dataset", None) is loader and caller.auto_collation:
            raise UsageError(f"a {name} yields whole batches: give its DataLoader batch_size=None")


def averages_accumulation(accumulate: int) -> bool:
    """Whether Lightning or Accelerate is going to divide each loss by that many steps."""
    for module, caller in _callers():
        if module.endswith((".loops.evaluation_loop", ".loops.prediction_loop")):
            return False
        if module.endswith((".loops.training_epoch_loop", ".loops.fit_loop")):
            return bool(caller.trainer.accumulate_grad_batches == accumulate)
    accelerate = sys.modules.get("accelerate.state")
    return accelerate is not None and accelerate.GradientState().num_steps == accumulate


def load_lightnings_state() -> None:
    """Make Lightning load the checkpoint's state of a bare loader, if it has not yet.

    It forgets to where `estimated_stepping_batches` made it ask for the loader early.
    """
    for module, caller in _callers():
        if module.endswith(".loops.fit_loop"):
            caller._load_combined_loader_states()
            return
        if ".loops." in module:
            return


def refuse_resize_by_lightning() -> None:
    """Call this on restoring a state of another world size or accumulation."""
    if any(module.endswith(".utilities.combined_loader") for module, _ in _callers()):
        raise UsageError(
            "the world size or the accumulation has changed, and Lightning would cut epochs "
            "to the wrong length: use wds_load.frameworks.lightning.DataModule"
        )
