"""Which rank this process is."""

import os
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch.distributed

from wds_load.errors import UsageError
from wds_load.order.limits import whole_number


class Rank:
    """The `rank` and `world_size` that a loader was made for."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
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
    """Arguments beat `torch.distributed`, which beats `RANK` and `WORLD_SIZE`."""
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


def _process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.strip().isdecimal():
        raise UsageError(f"the variable {name} is {text!r}: it must be a whole number")
    return int(text)
