"""Training on batches that are pinned ahead of the loop and moved without blocking."""

import pytest
import torch

from scripts.train_example import Toy
from tests.gpu import on_each_device
from tests.making import build, thinkmorph_source
from wds_load import Batch, Loader


def losses(batches, device):
    """Of each step of the example model, from the same first weights."""
    torch.manual_seed(0)
    toy, found = Toy().to(device), []
    optimizer = torch.optim.SGD(toy.parameters(), 1.0)
    for batch in batches:
        moved = batch.to(device, non_blocking=True)
        loss = toy(moved).sum() / moved.token_mask.sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found).tolist()


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("shape", [{"batch_size": 4}, {"token_budget": 1024, "pack": True}])
def test_the_losses_are_those_of_plain_batches_on_the_cpu(tmp_path, device, shape):
    dataset = build(thinkmorph_source(tmp_path / "rows", Mazes=32), tmp_path / "out")
    # Without an accelerator nothing can be pinned.
    pin = Batch.pin_memory if device == "cuda" else lambda batch: batch
    found = losses(Loader(dataset, **shape, transform=pin), device)
    print(f"\nlosses on {device}:", *(f"{loss:.3f}" for loss in found))
    assert found == pytest.approx(losses(list(Loader(dataset, **shape)), "cpu"), rel=1e-3)
    assert found[-1] < found[0]
