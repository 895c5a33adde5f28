"""The recipes of docs/trainers.md, for one process or, run as a module under torchrun, for two.

Each trains `Toy` with plain SGD, saves a checkpoint after every update, and can start from one.
"""

import json
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from scripts.train_example import Toy
from tests.loader.gloo import mend_averaging
from wds_load import Loader, Mixture
from wds_load.frameworks.lightning import DataModule
from wds_load.frameworks.trainer import Trainer

EPOCHS, RATE = 3, 0.1
# Nine batches: on two ranks that is three updates, the last with three repeats.
SETTINGS = {
    "batch_size": 4,
    "limit": {"Mazes": 24, "Charts": 10},
    "tail": "repeat",
    "accumulate": 2,
}
VALIDATION = {
    "split": "validation",
    "shuffle": False,
    "batch_size": 1,
    "limit": {"Mazes": 3, "Charts": 2},
}


class Watched(Toy):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.trained = []

    def forward(self, batch):
        if self.training and not batch.repeated:
            self.trained += [(batch.epoch, sample_id) for sample_id in batch.sample_ids]
        return super().forward(batch)


def batch_loss(model, batch):
    text, visual = model(batch)
    share = text / max(1, batch.update_text_targets) + visual / max(1, batch.update_visual_targets)
    return share * (not batch.repeated)


def with_ddp(source, out, resume=None, wrapper=None):
    toy, loader, update = Watched(), Loader(source, **SETTINGS), 0
    batches = wrapper(loader, batch_size=None, num_workers=2) if wrapper else loader
    stateful = wrapper is StatefulDataLoader
    optimizer, first = torch.optim.SGD(toy.parameters(), RATE), 0
    if resume:
        saved = torch.load(resume)
        toy.load_state_dict(saved["model"])
        (batches if stateful else loader).load_state_dict(saved["loader"])
        first = saved["epoch"] if stateful else loader.epoch
    model = DistributedDataParallel(toy)
    for epoch in range(first, EPOCHS):
        loader.set_epoch(epoch)
        for batch in batches:
            last = batch.micro_step == loader.accumulate - 1
            with nullcontext() if last else model.no_sync():
                (batch_loss(model, batch) * loader.world_size).backward()
            if last:
                optimizer.step()
                optimizer.zero_grad()
                update += 1
                state = batches.state_dict() if stateful else loader.state_dict(after=batch)
                if loader.rank == 0:
                    saved = {"model": toy.state_dict(), "loader": state, "epoch": epoch}
                    torch.save(saved, out / f"checkpoint-{update}")
    return toy


def with_dataloader(source, out, resume=None):
    return with_ddp(source, out, resume, DataLoader)


def with_stateful_dataloader(source, out, resume=None):
    return with_ddp(source, out, resume, StatefulDataLoader)


def with_fsdp2(source, out, resume=None):
    mesh, model, update = init_device_mesh("cpu", (dist.get_world_size(),)), Watched(), 0
    fully_shard(model.body, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    loader = Loader(source, **SETTINGS, mesh=mesh)

    def snapshot():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": json.dumps(loader.state_dict())}

    if resume:
        dcp.load(saved := snapshot(), checkpoint_id=resume)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        loader.load_state_dict(json.loads(saved["loader"]))
    while loader.epoch < EPOCHS:
        for batch in loader:
            (batch_loss(model, batch) * loader.world_size).backward()
            if batch.micro_step == loader.accumulate - 1:
                optimizer.step()
                optimizer.zero_grad()
                update += 1
                dcp.save(snapshot(), checkpoint_id=out / f"checkpoint-{update}")
    toy = Watched()
    toy.load_state_dict({name: part.full_tensor() for name, part in model.state_dict().items()})
    toy.trained = model.trained
    return toy


def with_accelerate(source, out, resume=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    toy, loader, update = Watched(), Loader(source, **SETTINGS), 0
    # The loader is no DataLoader, so `prepare` must hand it back as it is.
    model, optimizer, prepared = accelerator.prepare(
        toy, torch.optim.SGD(toy.parameters(), RATE), loader
    )
    assert prepared is loader
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(resume)
    while loader.epoch < EPOCHS:
        for batch in loader:
            with accelerator.accumulate(model):
                loss = batch_loss(model, batch.to(accelerator.device))
                accelerator.backward(loss * loader.world_size * loader.accumulate)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                update += 1
                accelerator.save_state(out / f"checkpoint-{update}")
    return toy


def training_arguments(out, **changes):
    plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    chosen = {"num_train_epochs": EPOCHS, "gradient_accumulation_steps": 2, "save_steps": 1}
    return transformers.TrainingArguments(
        str(out), learning_rate=RATE, **plain | quiet | chosen | changes
    )


def with_trainer(source, out, resume=None, make=None, **changes):
    args, toy = training_arguments(out, **{"eval_strategy": "epoch"} | changes), Watched()
    trainer = Trainer(
        toy,
        args,
        train_dataset=make() if make else Loader(source, **SETTINGS),
        eval_dataset=source and Loader(source, **VALIDATION),
        batch_loss=batch_loss,
    )
    trainer.train(resume and str(resume))
    toy.log = [*trainer.state.log_history, source and trainer.evaluate()]
    return toy


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.toy = Watched()

    def training_step(self, batch):
        scale = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return batch_loss(self.toy, batch) * scale

    def validation_step(self, batch):
        self.log("loss", batch_loss(self.toy, batch), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


class AfterValidation(ModelCheckpoint):
    """Lightning allows only one callback of a class for the same interval."""


def lightning_trainer(out, **changes):
    every = {"save_top_k": -1, "auto_insert_metric_name": False}
    checkpoints = [
        ModelCheckpoint(out, "checkpoint-{step}", every_n_train_steps=1, **every),
        ModelCheckpoint(out, "epoch-{step}", save_on_train_epoch_end=True, **every),
        AfterValidation(out, "validated-{step}", save_on_train_epoch_end=False, **every),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ranks = {"devices": dist.get_world_size(), "strategy": "ddp"} if dist.is_initialized() else {}
    chosen = {"max_epochs": EPOCHS, "accumulate_grad_batches": 2, "callbacks": checkpoints}
    return lightning.Trainer(accelerator="cpu", **quiet | ranks | chosen | changes)


def with_lightning(source, out, resume=None, make=None, validate=True, **changes):
    module = Module()
    data = DataModule(
        make or (lambda: Loader(source, **SETTINGS)),
        (lambda: Loader(source, **VALIDATION)) if validate else None,
    )
    lightning_trainer(out, **changes).fit(module, data, ckpt_path=resume and f"{resume}.ckpt")
    return module.toy


RECIPES = {
    "ddp": with_ddp,
    "fsdp2": with_fsdp2,
    "dataloader": with_dataloader,
    "stateful_dataloader": with_stateful_dataloader,
    "accelerate": with_accelerate,
    "trainer": with_trainer,
    "lightning": with_lightning,
}
# Inside the first epoch, at its end, and inside the second.
STOPS = (1, 3, 5)


def refuse_prepared_dataloaders(source):
    for dispatch in (None, False):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        for workers in (0, 1):
            batches = DataLoader(Loader(source), batch_size=None, num_workers=workers)
            with pytest.raises(ValueError, match="Leave it out of accelerator"):
                list(accelerator.prepare(batches))


def mixture(source, **place):
    return Mixture(
        {"a": source, "b": source}, {"a": 2, "b": 1}, batch_size=3, accumulate=2, **place
    )


def train_on_mixtures(source, folder):
    """Four updates, unbroken and resumed after two."""
    limits = {"trainer": {"eval_strategy": "no"}, "lightning": {"max_epochs": -1}}
    for name, stop in product(limits, (0, 2)):
        out = folder / f"{name}-mixture"
        resume = out / "0" / f"checkpoint-{stop}" if stop else None
        toy = RECIPES[name](
            source, out / str(stop), resume, lambda: mixture(source), max_steps=4, **limits[name]
        )
        dist.barrier()
        yield (out.name, stop), toy.state_dict()


def global_loader(source, **place):
    return Loader(source, **SETTINGS | {"accumulate": 1}, global_batches=4, **place)


def train_in_global_batches(source, folder):
    """For the checkpoints, from which one process goes on."""
    for name in ("trainer", "lightning"):
        RECIPES[name](source, folder / f"{name}-global", None, lambda: global_loader(source))
        dist.barrier()


def main(source, folder):
    early = Loader(source)
    dist.init_process_group("gloo")
    # torchrun's variables had told it the same as the process group now does.
    assert (len(list(early)), early.world_size) == (len(early), 2)
    results = {}
    for name, recipe in RECIPES.items():
        for stop in (0, *STOPS):
            out = folder / name / str(stop)
            out.mkdir(parents=True, exist_ok=True)
            toy = recipe(source, out, folder / name / "0" / f"checkpoint-{stop}" if stop else None)
            results[name, stop] = toy.state_dict(), toy.trained, getattr(toy, "log", None)
            dist.barrier()
    train_in_global_batches(source, folder)
    results.update(train_on_mixtures(source, folder))
    refuse_prepared_dataloaders(source)
    torch.save(results, folder / f"rank-{dist.get_rank()}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # From Python 3.14 on, each epoch's workers would import every framework anew.
    torch.multiprocessing.set_start_method("fork")
    mend_averaging()
    main(sys.argv[1], Path(sys.argv[2]))
