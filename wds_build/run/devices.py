"""What a process takes from its machine and its launcher: devices, dtype, threads, and its units.

torch is imported only for an encoder that uses it.
"""

import heapq
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from wds_build.config import BuildConfig
from wds_build.encoders.protocol import Encoder, Pixels, is_out_of_memory
from wds_build.run.job import Job
from wds_load.errors import DatasetError
from wds_load.format.progress import Unit

# Beyond this, threads mostly wait for the interpreter.
MAX_IMAGE_WORKERS = 16
# Without a torch encoder the GIL limits a build, so it starts a process for each core. A process
# repays its start from about this many rows.
ROWS_A_PROCESS = 2000
# Each process holds a tokenizer, of up to some hundreds of megabytes.
MAX_PROCESSES = 32


def choose_devices(job: Job, rows: int = 0) -> list[str]:
    """A device for each process that this command should run, to build that many rows."""
    names = _device_names(job.config.device)
    if job.model.vision.uses_torch:
        devices = expand_devices(job.config.device)
    elif job.config.device or job.config.workers or job.needs_this_process:
        devices = ["cpu"] * len(names)
    else:
        processes = min(usable_cores(), MAX_PROCESSES, rows // ROWS_A_PROCESS)
        devices = ["cpu"] * max(1, processes)
    # Under a launcher such as torchrun, each process takes one of the machine's devices.
    rank = local_rank()
    return devices if rank is None else [devices[rank % len(devices)]]


def expand_devices(option: str | None) -> list[str]:
    """This machine's devices that `--device` stands for, for an encoder that uses torch."""
    return [device for name in _device_names(option) for device in _expand(name)]


def take_device(devices: Sequence[str]) -> str:
    """The first of the devices that the fewest of this machine's workers have taken.

    So workers that all see every GPU spread over them. Each holds a lock on a file until it exits.
    """
    if len(devices) == 1 or not all(device.startswith("cuda") for device in devices):
        return devices[0]
    import fcntl

    import torch

    turns = ((turn, device) for turn in count() for device in devices)
    while True:
        turn, device = next(turns)
        # Its number differs from worker to worker, by CUDA_VISIBLE_DEVICES.
        gpu = torch.cuda.get_device_properties(device).uuid
        path = Path(tempfile.gettempdir(), f"wds-build-{os.getuid()}-{gpu}-{turn}.lock")
        lock = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return device
        except BlockingIOError:
            os.close(lock)


def choose_dtype(job: Job, recorded: str | None) -> str | None:
    """The encoder's dtype: the flag's, else that of the build so far, else the device's."""
    if not job.model.vision.uses_torch:
        return None
    return job.config.dtype or recorded or dtype_for(choose_devices(job))


def dtype_for(devices: Sequence[str]) -> str:
    return "bfloat16" if all(map(_has_bfloat16, devices)) else "float32"


def choose_workers(config: BuildConfig, processes: int, at_least: int = 1) -> int:
    """Image workers for one of this many processes that share the cores."""
    sharing = max(processes, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return config.workers or min(MAX_IMAGE_WORKERS, max(at_least, usable_cores() // sharing))


def load_encoder(job: Job, device: str, dtype: str | None) -> Encoder | None:
    """The job's encoder, loaded on `device`. `None` if the job makes no codes."""
    load = job.model.vision.load
    if load is None:
        return None
    dtype = dtype or "float32"
    if device.startswith("cuda"):
        return GpuEncoder(load, device, dtype)
    return load(device, dtype)


class GpuEncoder:
    """An encoder whose passes run on one GPU, under the torch settings that a build needs."""

    def __init__(self, load: Callable[[str, str], Encoder], device: str, dtype: str) -> None:
        import torch

        self._device = device
        self._dtype = dtype
        self._ran_out_of_memory = False
        try:
            with torch.cuda.device(device):
                self._encoder = load(device, dtype)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise DatasetError(f"{device} has too little free memory for the encoder") from None

    def __call__(self, images: Sequence[Pixels]) -> Any:
        import torch

        # Each thread has its own current device, which is otherwise the first GPU.
        with torch.cuda.device(self._device), ExitStack() as settings:
            if self._ran_out_of_memory:
                # cuBLAS and cuDNN cannot use the memory that torch has kept from the failed pass.
                torch.cuda.empty_cache()
                self._ran_out_of_memory = False
            # cuDNN, torch's first choice on an H100, compiles a plan for every new size of image.
            cuda = torch.backends.cuda
            settings.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
            if self._dtype == "float32":
                _switch_off_tf32(settings)
            try:
                return self._encoder(images)
            except RuntimeError as error:
                self._ran_out_of_memory = is_out_of_memory(error)
                raise


def _switch_off_tf32(until: ExitStack) -> None:
    """Make float32 convolutions and matrix products keep all their bits. TF32 keeps 10 of 23."""
    import torch

    def switch(backends: list[Any], setting: str, on: object, off: object) -> None:
        for backend in backends:
            if getattr(backend, setting) == on:
                until.callback(setattr, backend, setting, on)
                setattr(backend, setting, off)

    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        # From torch 2.9, reading `allow_tf32` is an error once a program has set this instead.
        switch([cudnn.conv, torch.backends.cuda.matmul], "fp32_precision", on="tf32", off="ieee")
    else:
        switch([cudnn, torch.backends.cuda.matmul], "allow_tf32", on=True, off=False)


def peak_gpu_bytes(device: str) -> int:
    if not device.startswith("cuda"):
        return 0
    import torch

    return torch.cuda.max_memory_allocated(device)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _has_bfloat16(device: str) -> bool:
    """Whether it is an Ampere GPU or later. `is_bf16_supported` also counts slow emulation."""
    if not device.startswith("cuda"):
        return False
    import torch

    return torch.cuda.get_device_capability(device)[0] >= 8


def _device_names(option: str | None) -> list[str]:
    names = [name.strip() for name in (option or "auto").split(",")]
    for name in names:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
            raise DatasetError(f"--device {name}: choose cpu, cuda, cuda:N, mps or a list of those")
    return names


def _expand(name: str) -> list[str]:
    """The devices that one name in `--device` stands for."""
    if name == "cpu":
        return [name]
    import torch

    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if name == "auto":
        return gpus if torch.cuda.is_available() else ["cpu"]
    if name == "cuda" and gpus:
        return gpus
    if name in gpus or (name == "mps" and torch.backends.mps.is_available()):
        return [name]
    raise DatasetError(f"--device {name}: this machine has {', '.join(['cpu', *gpus])}")


# A command's part of the build, as torchrun, Slurm or `--part` tells it.


@dataclass(frozen=True)
class BuildPart:
    """One of `count` shares of a build's units.

    With `gaps`, some shares may have no process, so each process goes on to the others' units.
    """

    index: int = 0
    count: int = 1
    gaps: bool = False

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def units(self, units: Sequence[Unit]) -> list[int]:
        """The numbers of this part's units. Each unit goes to the least loaded part.

        Assigned in order, every part has some of every file, so errors in the costs cancel out,
        and what a killed build leaves divides evenly among any other number of parts.
        """
        loads = [(0, index) for index in range(min(self.count, len(units)))]
        own: list[int] = []
        others: list[int] = []
        for number, unit in enumerate(units):
            load, index = loads[0]
            heapq.heapreplace(loads, (load + unit.cost, index))
            (own if index == self.index else others).append(number)
        if not self.gaps:
            return own
        # Each part starts elsewhere in the others' units, so that they seldom build the same.
        start = len(others) * self.index // self.count
        return own + others[start:] + others[:start]


def find_part(given: tuple[int, int] | None) -> BuildPart:
    """This process's part. `--part` or a job array divides the build, and ranks divide that."""
    outer = BuildPart(*given) if given else _array_task()
    rank, world = _rank_and_world()
    if rank >= world:
        raise DatasetError(f"the environment gives this process rank {rank} of only {world}")
    return BuildPart(outer.index * world + rank, outer.count * world, outer.gaps)


def local_rank() -> int | None:
    """This process's rank on its machine, if a launcher has started one for each device."""
    if "LOCAL_RANK" in os.environ:
        return _environ_int("LOCAL_RANK", 0)
    if _environ_int("SLURM_STEP_NUM_TASKS", 1) > _environ_int("SLURM_STEP_NUM_NODES", 1):
        return _environ_int("SLURM_LOCALID", 0)
    return None


def _rank_and_world() -> tuple[int, int]:
    # A batch script has SLURM_NTASKS too, though it runs once. Only srun makes a step.
    tasks = _environ_int("SLURM_STEP_NUM_TASKS", 1)
    world = _environ_int("WORLD_SIZE", 1)
    # A script may export WORLD_SIZE, and even its own RANK, to all of srun's tasks alike.
    by_srun = tasks > 1 and world == tasks and "LOCAL_WORLD_SIZE" not in os.environ
    if os.environ.get("RANK") and "WORLD_SIZE" in os.environ and not by_srun:
        return _environ_int("RANK", 0), world
    return (_environ_int("SLURM_PROCID", 0), tasks) if tasks > 1 else (0, 1)


def _array_task() -> BuildPart:
    count = _environ_int("SLURM_ARRAY_TASK_COUNT", 1)
    if count < 2:
        return BuildPart()
    first = _environ_int("SLURM_ARRAY_TASK_MIN", 0)
    step = _environ_int("SLURM_ARRAY_TASK_STEP", 1) or 1
    last = _environ_int("SLURM_ARRAY_TASK_MAX", first + step * (count - 1))
    task = _environ_int("SLURM_ARRAY_TASK_ID", first)
    if not first <= task <= last:
        raise DatasetError(f"SLURM_ARRAY_TASK_ID is {task}, outside {first} to {last}: use --part")
    if last - first == step * (count - 1):
        return BuildPart((task - first) // step, count)
    return BuildPart(task - first, last - first + 1, gaps=True)


def _environ_int(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise DatasetError(f"the environment's {name} is {text!r}, not a whole number")
    return int(text)
