"""Refusing the wrappers that would lose batches or regroup them without a word.

A dataset is never told what wraps it, so the only evidence is who is calling.
"""

import sys
from traceback import walk_stack

from torch.utils.data import get_worker_info

from wds_load.errors import UsageError


def refuse_wrappers(loader: object) -> None:
    """Call this from `__iter__` and from `set_epoch`, which alone runs outside the workers."""
    name = type(loader).__name__
    for frame, _ in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == "accelerate.data_loader":
            raise UsageError(
                f"Accelerate has prepared a DataLoader around this {name}, which already splits "
                "by rank: it would split again and read ahead of the saved state. Leave it out of "
                "accelerator.prepare; with transformers, use wds_load.frameworks.trainer.Trainer."
            )
        if module == "torch.utils.data._utils.fetch":
            fetcher = frame.f_locals.get("self")
            if getattr(fetcher, "dataset", None) is loader and getattr(
                fetcher, "auto_collation", False
            ):
                raise UsageError(
                    f"a {name} yields whole batches: give its DataLoader batch_size=None"
                )


def refuse_workers(loader: object) -> None:
    if get_worker_info() is not None:
        raise UsageError(
            f"a {type(loader).__name__} cannot run in a DataLoader's workers, which would each "
            "repeat its batches. It reads ahead on threads: iterate it directly, or pass "
            "num_workers=0"
        )


def refuse_resize_by_lightning() -> None:
    """Call this on restoring a state of another world size or accumulation."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").endswith(".utilities.combined_loader"):
            raise UsageError(
                "the world size or the accumulation has changed, and Lightning would cut epochs "
                "to the wrong length: use wds_load.frameworks.lightning.DataModule"
            )
