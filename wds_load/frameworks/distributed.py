"""What a loader runs in: which rank and worker this process is, and what is iterating it.

A dataset is never told what wraps it, so the only evidence of a framework is who is calling.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed
from torch.utils.data import get_worker_info

from wds_load.errors import UsageError, whole_number

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

# Names of a mesh's dimensions. Along the first kind ranks take different batches, and along the
# second the same ones.
_DATA_PARALLEL = (
    *("dp", "dp_replicate", "dp_shard", "ddp", "fsdp"),
    *("replicate", "shard", "batch", "data", "data_parallel"),
)
_MODEL_PARALLEL = ("tp", "cp", "sp", "pp", "model", "tensor_parallel")
_FRAMEWORKS = ("accelerate.", "torch.utils.data", "lightning.", "pytorch_lightning.")


class Rank:
    """The `rank` and `world_size` that a loader was made for."""

    def __init__(
        self, rank: int | None, world_size: int | None, mesh: "DeviceMesh | None" = None
    ) -> None:
        if mesh is not None:
            if rank is not None or world_size is not None:
                raise UsageError("mesh= gives the rank and the world size: leave those two out")
            # The mesh is not kept, since a loader may be pickled.
            rank, world_size = data_parallel_rank(mesh)
        self._asked = rank, world_size
        self.rank, self.world_size = find_rank(rank, world_size)

    def check(self) -> None:
        """Refuse to go on if a process group that has started since then says otherwise."""
        if _process_group() is None:
            return
        rank, world_size = find_rank(*self._asked)
        if (rank, world_size) != (self.rank, self.world_size):
            raise UsageError(
                f"the loader was made as rank {self.rank} of {self.world_size}, and this process "
                f"is now rank {rank} of {world_size}, so ranks would load the same samples: make "
                "it after the process group has started, or pass rank= and world_size="
            )


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size: as given, else the process group's, torchrun's or Slurm's."""
    found_rank, found_size = rank, world_size
    if rank is None or world_size is None:
        found_rank, found_size = _process_group() or _launcher_rank()
    world_size = whole_number("world_size", found_size if world_size is None else world_size)
    if rank is None:
        rank = 0 if world_size == 1 else found_rank
    if rank is None:
        raise UsageError(
            f"the world size is {world_size} and RANK is not set: make the loader after the "
            "process group has started, or pass rank= and world_size="
        )
    if whole_number("rank", rank, 0) >= world_size:
        raise UsageError(f"rank is {rank}, and world_size only {world_size}")
    return int(rank), world_size


def _launcher_rank() -> tuple[int | None, int]:
    """The rank, if it is known, and the world size in the variables that torchrun and srun set."""
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    # Only srun sets this one. A batch script's own process has SLURM_NTASKS, and is no task.
    tasks = _variable("SLURM_STEP_NUM_TASKS")
    if tasks and world_size in (None, tasks):
        return _variable("SLURM_PROCID") if rank is None else rank, tasks
    if world_size is None:
        return rank or 0, 1
    return rank, world_size


def data_parallel_rank(mesh: "DeviceMesh") -> tuple[int, int]:
    """This process's rank over the data-parallel dimensions of `mesh`, and their joint size."""
    if not hasattr(mesh, "mesh_dim_names"):
        raise UsageError(f"mesh is a {type(mesh).__name__}: give a DeviceMesh")
    if (place := mesh.get_coordinate()) is None:
        raise UsageError(f"this process is not in {mesh}: give a mesh that holds it")
    names = mesh.mesh_dim_names or (("dp",) if mesh.ndim == 1 else ("",) * mesh.ndim)
    rank, world_size = 0, 1
    for name, index, size in zip(names, place, mesh.shape, strict=True):
        if name in _DATA_PARALLEL:
            rank, world_size = rank * size + index, world_size * size
        elif name not in _MODEL_PARALLEL and size > 1:
            raise UsageError(
                f"the mesh has a dimension named {name!r}, which may or may not be data-parallel: "
                f"name it as one that is ({', '.join(_DATA_PARALLEL)}) or is not "
                f"({', '.join(_MODEL_PARALLEL)}), or pass rank= and world_size= instead"
            )
    if not set(names) & set(_DATA_PARALLEL) and mesh.size() < torch.distributed.get_world_size():
        raise UsageError(
            f"the mesh has only {', '.join(names)}, so every process would load the same samples: "
            "give the whole mesh, or its data-parallel dimensions"
        )
    return rank, world_size


def can_sum_over_ranks(world_size: int) -> bool:
    """Whether the process group holds that many data-parallel ranks."""
    group = _process_group()
    return world_size == 1 or (group is not None and group[1] % world_size == 0)


def sum_over_ranks(
    counts: Sequence[int], world_size: int, device: torch.device | str | None = None
) -> list[int]:
    """Each of this rank's counts, summed over the `world_size` data-parallel ranks."""
    if world_size == 1:
        return list(counts)
    if not can_sum_over_ranks(world_size):
        raise UsageError(f"counting targets on {world_size} ranks needs a process group")
    if device is None:
        on_cpu = "gloo" in torch.distributed.get_backend_config()
        device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
    summed = torch.tensor(counts, device=device)
    torch.distributed.all_reduce(summed)
    # Under tensor parallelism, several processes hold each batch.
    copies = torch.distributed.get_world_size() // world_size
    return [count // copies for count in summed.tolist()]


def gather_from_ranks(value: T, world_size: int) -> list[T]:
    """Each process's value, where a loader is split among `world_size` data-parallel ranks."""
    if world_size == 1:
        return [value]
    if not can_sum_over_ranks(world_size):
        raise UsageError(f"gathering the results of {world_size} ranks needs a process group")
    values = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def worker_place() -> tuple[int, int]:
    """This process's number among a rank's DataLoader workers, and how many there are."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


def in_worker() -> bool:
    return get_worker_info() is not None


def is_spawning() -> bool:
    """Whether what is being pickled is for a process that is being started, such as a worker."""
    return get_spawning_popen() is not None


def _process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _variable(name: str) -> int | None:
    text = os.environ.get(name)
    if not text:
        return None
    if not text.strip().isdecimal():
        raise UsageError(f"the variable {name} is {text!r}: it must be a whole number")
    return int(text)


def _callers() -> Iterator[tuple[str, Any]]:
    """The module and the `self` of each caller, nearest first."""
    for frame, _ in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_FRAMEWORKS):
            yield module, frame.f_locals.get("self")


def calling_iterators() -> Iterator[Any]:
    """The iterators of the DataLoaders that are asking for an item in this process."""
    for module, caller in _callers():
        if module == "torch.utils.data.dataloader" and isinstance(caller, Iterator):
            yield caller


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
