"""Which rank this process is."""

import os
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import torch.distributed

from wds_load.errors import UsageError, whole_number

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Names of a mesh's dimensions. Along the first kind ranks take different batches, and along the
# second the same ones.
_DATA_PARALLEL = (
    *("dp", "dp_replicate", "dp_shard", "ddp", "fsdp"),
    *("replicate", "shard", "batch", "data", "data_parallel"),
)
_MODEL_PARALLEL = ("tp", "cp", "sp", "pp", "model", "tensor_parallel")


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
        self._asked, self.found = (rank, world_size), find_rank(rank, world_size)

    def check(self) -> None:
        """Refuse to go on if a process group that has started since then says otherwise."""
        if _process_group() and (now := find_rank(*self._asked)) != self.found:
            raise UsageError(
                f"the loader was made as rank {self.found[0]} of {self.found[1]}, and this process "
                f"is now rank {now[0]} of {now[1]}, so ranks would load the same samples: make it "
                "after the process group has started, or pass rank= and world_size="
            )

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to check against.
        if get_spawning_popen():
            self.check()
        return vars(self)


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size: as given, else from `torch.distributed`, else the environment."""
    group = _process_group()
    if world_size is None:
        world_size = group[1] if group else _variable("WORLD_SIZE", 1)
        if rank is None and not group and world_size > 1 and not os.environ.get("RANK"):
            raise UsageError(
                f"WORLD_SIZE is {world_size} and RANK is not set: make the loader after the "
                "process group has started, or pass rank= and world_size="
            )
    world_size = whole_number("world_size", world_size)
    if rank is None:
        rank = 0 if world_size == 1 else group[0] if group else _variable("RANK", 0)
    if whole_number("rank", rank, 0) >= world_size:
        raise UsageError(f"rank is {rank}, and world_size only {world_size}")
    return int(rank), world_size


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


def _process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.strip().isdecimal():
        raise UsageError(f"the variable {name} is {text!r}: it must be a whole number")
    return int(text)
