"""An encoder for `--encoder tests.builder.encoders:Fake`, which tests steer."""

import os
import time
from pathlib import Path

import numpy as np

NAME = "tests.builder.encoders:Fake"


class Fake:
    position_pixels = 32
    codebook_size = 4096
    version = "1"

    def load(self, device, dtype):
        return self.encode

    def encode(self, images):
        """`FAKE_NOISE` stands for the bits in which two GPUs differ."""
        if folder := os.environ.get("FAKE_PIDS"):
            Path(folder, str(os.getpid())).touch()
        time.sleep(float(os.environ.get("FAKE_SECONDS", 0)))
        noise = int(os.environ.get("FAKE_NOISE", 0))
        return [image[::32, ::32, 0].astype(np.int64) + noise for image in images]
