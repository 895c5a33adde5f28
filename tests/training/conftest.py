import pytest
from accelerate.state import AcceleratorState, GradientState

from tests.loader.conftest import cot as cot
from tests.loader.conftest import source as source
from tests.loader.conftest import train_ids as train_ids


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its precision and accumulation for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
