"""The mark of the CUDA tests. As a plug-in, `pytest -p tests.gpu`, it leaves out all others."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def pytest_collection_modifyitems(items):
    """A CUDA test's cases for the CPU stay, to rehearse it and to show whose a fault is."""
    kept = {item.function for item in items if needs_cuda.mark in item.iter_markers()}
    items[:] = [item for item in items if item.function in kept]
