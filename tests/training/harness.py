"""Train one way, and compare with one process that takes each update whole.

`on_two_ranks` runs a function under torchrun. `train_whole_updates` is the reference: it knows
nothing of totals, shares or scales.
"""

import importlib
import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from tests.loader.launching import run
from wds_load import collate
from wds_load.adapters import transformers_inputs


def on_two_ranks(job, folder, *arguments):
    """Each rank's result of `job(folder, *arguments)`, which calls `start_ranks`.

    The arguments arrive as strings.
    """
    run("-m", __name__, job.__module__, job.__name__, folder, *arguments, ranks=2)
    return [torch.load(folder / f"rank-{rank}") for rank in range(2)]


def start_ranks(minutes=2):
    """Ranks that fall out of step fail after so many minutes, where they would wait for thirty."""
    dist.init_process_group("gloo", timeout=timedelta(minutes=minutes))


def updates_of(loaders, epochs=1):
    """The batches of each update, over all those ranks' loaders and without the repeats."""
    updates = []
    accumulate = loaders[0].accumulate
    for _ in range(epochs):
        runs = [list(loader) for loader in loaders]
        for step in range(0, len(runs[0]), accumulate):
            batches = [batch for run in runs for batch in run[step : step + accumulate]]
            updates.append([batch for batch in batches if not batch.repeated])
    return updates


def first_updates_of(mixtures, count):
    """The same for mixtures, which have no end."""
    accumulate = mixtures[0].accumulate
    runs = [list(islice(mixture, count * accumulate)) for mixture in mixtures]
    return [
        [batch for run in runs for batch in run[step : step + accumulate]]
        for step in range(0, count * accumulate, accumulate)
    ]


def samples_of(batches):
    return [sample for batch in batches for sample in batch.samples]


def train_whole_updates(model, updates, mean_loss, rate):
    """Plain SGD on `mean_loss(model, samples)` of each update. Returns those losses."""
    optimizer = torch.optim.SGD(model.parameters(), rate)
    losses = []
    for batches in updates:
        loss = mean_loss(model, samples_of(batches))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def toy_mean_loss(toy, samples):
    """The example model's two means, with the targets counted from one batch's tensors."""
    batch = collate(samples)
    text, visual = toy(batch)
    return text / (batch.labels[:, 1:] != -100).sum() + visual / batch.generated_flat_mask.sum()


def token_losses(model, sample, labels=None):
    """A transformers model's loss on each target of one sequence, which it is given alone."""
    inputs = {"input_ids": torch.tensor(sample.input_ids)[None]}
    if sample.images:
        inputs = transformers_inputs(collate([sample]), own_mean=True) | {"labels": None}
    labels = torch.tensor(sample.labels if labels is None else labels)[1:]
    logits = model(**inputs).logits[0, : len(labels)]
    return cross_entropy(logits, labels, reduction="none")[labels != -100]


def text_mean_loss(model, samples):
    return torch.cat([token_losses(model, sample) for sample in samples]).mean()


def training_arguments(config, out, **changes):
    """Quiet arguments under which a `Trainer` takes plain steps of SGD, of two batches each."""
    plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    return config(str(out), **plain | quiet | {"gradient_accumulation_steps": 2} | changes)


def assert_same_weights(found, model, tolerance=1e-5):
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=tolerance)


def _one_rank(module, name, folder, *arguments):
    # From Python 3.14 on, each epoch's DataLoader workers would import every framework anew.
    torch.multiprocessing.set_start_method("fork")
    job = getattr(importlib.import_module(module), name)
    result = job(Path(folder), *arguments)
    torch.save(result, Path(folder, f"rank-{dist.get_rank()}"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _one_rank(*sys.argv[1:])
