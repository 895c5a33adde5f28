"""An encoder that does on each Dask worker what the file `STEERING/orders.json` says."""

import json
import os
import signal
import time
from pathlib import Path

from tests.builder.encoders import Fake
from wds_build.run.job import UnitReader

NAME = "tests.builder.steered:Steered"
#: The side of the image that the orders `crash` and `kill at poison` wait for.
POISON = 160


def events(folder, kind):
    """The worker and the process of each event of that kind, in order."""
    path = Path(folder, kind)
    lines = path.read_text().splitlines() if path.exists() else []
    return [(name, int(pid)) for name, pid in map(str.split, lines)]


class Steered(Fake):
    def __init__(self):
        self.worker = os.environ.get("WORKER")
        self.version = os.environ.get("WEIGHTS", "1")
        self.passes = 0

    def load(self, device, dtype):
        if not self.worker:
            return self.encode
        self.folder = Path(os.environ["STEERING"])
        self.order = json.loads((self.folder / "orders.json").read_text()).get(self.worker)
        self.note("load")
        rows = UnitReader.rows
        UnitReader.rows = lambda *given: self.note("read") or rows(*given)
        return self.obey

    def obey(self, images):
        self.note("pass")
        self.passes += 1
        is_poison = any(image.shape[:2] == (POISON, POISON) for image in images)
        if self.order == "kill" or (self.order == "kill at poison" and is_poison):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        elif self.order == "crash" and is_poison:
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.order == "stop" and self.passes == 1:
            os.kill(os.getppid(), signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
        elif self.order == "hang" and self.passes > 2:
            time.sleep(600)
        elif self.order == "wait for the next unit":
            self.wait(lambda: events(self.folder, "read").count((self.worker, os.getpid())) > 1)
        elif self.order == "slow" and self.passes > 4:
            # However busy the machine, some work is left for the late worker.
            self.wait(lambda: "late" in dict(events(self.folder, "pass")))
        time.sleep(0.3 if self.order == "slow" else 0.03)
        return self.encode(images)

    def note(self, kind):
        with (self.folder / kind).open("a") as file:
            print(self.worker, os.getpid(), file=file)

    def wait(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)
