# MOVED
import sys

from wds_build.run.report import HELD_BYTES as HELD_BYTES

sys.modules[__name__] = sys.modules["wds_build.run.report"]  # for tests that patch this module
