"""Several passes at once on a CPU, each on its share of the cores.

The threads of one pass meet after every operation, so all of them wait whenever an image worker has
taken one's core. Separate passes never wait for each other.
"""

from concurrent.futures import ThreadPoolExecutor

import torch

from wds_build.vision.protocol import Encoder

# The pipeline keeps no more passes than this under way.
MAX_PASSES = 4


def side_by_side(encoder: Encoder) -> Encoder:
    """For an encoder that is safe to call from several threads. Each call returns a future."""
    cores = torch.get_num_threads()
    passes = min(cores, MAX_PASSES)
    pool = ThreadPoolExecutor(passes, "wds-encoder", torch.set_num_threads, (cores // passes,))
    return lambda images: pool.submit(encoder, images)
