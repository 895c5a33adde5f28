"""Wrappers that let an encoder's forward passes overlap. A wrapped encoder returns futures."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from wds_build.encoders.protocol import Encoder, Pixels

# The pipeline keeps no more passes than this under way.
MAX_PASSES = 4


def side_by_side(encoder: Encoder) -> Encoder:
    """Run passes in parallel on a CPU, each on its share of the cores. They must be thread-safe.

    The threads of one pass meet after every operation, so all of them wait whenever an image worker
    has taken one's core. Separate passes never wait for each other.
    """
    cores = torch.get_num_threads()
    passes = min(cores, MAX_PASSES)
    pool = ThreadPoolExecutor(passes, "wds-encoder", torch.set_num_threads, (cores // passes,))
    return lambda images: pool.submit(encoder, images)


def end_to_end(encoder: Encoder) -> Encoder:
    """Queue passes on a GPU, each followed at once by the copy of its codes to the host.

    A copy made when the codes are wanted would wait for every later pass, and leave the GPU idle.
    """
    waiter = ThreadPoolExecutor(1, "wds-encoder")

    def arrived(codes: Tensor, copied: torch.cuda.Event) -> Tensor:
        copied.synchronize()
        return codes

    def encode(images: Sequence[Pixels]) -> Future[Tensor]:
        # A blocking event sleeps. Any other keeps a core busy.
        made, copied = encoder(images), torch.cuda.Event(blocking=True)
        codes = made.to("cpu", non_blocking=True)
        copied.record(torch.cuda.current_stream(made.device))
        return waiter.submit(arrived, codes, copied)

    return encode
