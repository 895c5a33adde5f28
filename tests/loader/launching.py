"""Several ranks under the real torchrun, on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@contextmanager
def started(*words, ranks=None):
    """A Python process or, with `ranks`, torchrun. It is ended if the test leaves it running."""
    launcher = []
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [sys.executable, *launcher, *map(str, words)],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(*words, ranks=None):
    with started(*words, ranks=ranks) as process:
        output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output[-6000:]
    return output
