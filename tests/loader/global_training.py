"""Under torchrun: some updates of a tiny model with `global_batches`, from and to a checkpoint."""

import sys
from itertools import islice

import torch
from torch import distributed

from scripts.train_example import Toy
from wds_load import Loader

SETTINGS = {"token_budget": 400, "pack": True, "global_batches": 12, "pool_bytes": 100_000}


def new_model():
    torch.manual_seed(0)
    return Toy()


def train(model, loaders, updates):
    """The loaders are ranks of this process. Gradients are summed over those of others too."""
    optimizer, streams = torch.optim.SGD(model.parameters(), 0.5), [*map(iter, loaders)]
    for _ in range(updates):
        for stream in streams:
            for batch in islice(stream, loaders[0].accumulate):
                text, _ = model(batch)
                (text / batch.update_text_targets * (not batch.repeated)).backward()
        for weight in model.parameters() if distributed.is_initialized() else ():
            distributed.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    return model


def go_on(dataset, checkpoint, updates):
    model, loader, saved = new_model(), Loader(dataset, **SETTINGS), torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
    train(model, [loader], int(updates))
    if loader.rank == 0:
        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
    return model


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    go_on(*sys.argv[1:])
    distributed.destroy_process_group()
