"""On two ranks, the README's loops give the gradient of one process's plain mean."""

import json
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForImageTextToText

from scripts.train_example import Toy
from tests.making import build, picture
from tests.models.families import new_model, write_checkpoint
from tests.templates.chats import assistant, user
from tests.training.harness import on_two_ranks, start_ranks, token_losses
from tests.training.readme import CHAT_LOOP, DRAWING_LOOP, run_loop
from wds_load import Dataset, Loader, Mixture, collate

pytestmark = pytest.mark.slow


def drop_odd_labels(batch):
    batch.labels = batch.labels.masked_fill(batch.labels % 2 == 1, -100)
    return batch


@dataclass(frozen=True)
class Case:
    """The first update of a dataset, or of a mixture of it and `mixed_with`."""

    dataset: str
    #: Given to the loader, over the README's own arguments.
    arguments: dict = field(default_factory=dict)
    sharded: bool = False
    mixed_with: str | None = None

    @property
    def draws(self):
        return self.dataset.startswith("drawings")


CASES = {
    "as written": Case("chats"),
    "as written, FSDP2": Case("chats", sharded=True),
    "a repeat": Case("one chat"),
    "accumulate": Case("chats", {"accumulate": 2}),
    "one image": Case("one image"),
    "one image, FSDP2": Case("one image", sharded=True),
    "one image, padded": Case("one image", {"pack": False}),
    "one image, padded, FSDP2": Case("one image", {"pack": False}, sharded=True),
    "transform": Case("chats", {"transform": drop_odd_labels, "accumulate": 2}),
    "mixture": Case("chats", {"accumulate": 2}, mixed_with="one image"),
    "drawing": Case("drawings"),
    "drawing, FSDP2": Case("drawings", sharded=True),
    "drawing, a repeat": Case("drawings, one"),
    "drawing, accumulate": Case("drawings", {"accumulate": 2}),
    "drawing, transform": Case("drawings", {"transform": drop_odd_labels}),
    "drawing, mixture": Case("drawings", {"token_budget": 300}, mixed_with="drawings, one"),
}


def chat(number, has_image=True):
    """The prompts and the answers vary in length, so that ranks have unequal numbers of targets."""
    question = "<image>" * has_image + "What is this?" + " Tell me." * (number % 3 * 5)
    answer = f"A {number}." + " It is here." * (number * 5 % 7)
    images = [f"{number}.png"] if has_image else []
    return {"messages": [user(question), assistant(answer)], "images": images}


def drawing(number):
    answer = "<image>Done." + " See?" * number
    return {"messages": [user(f"Draw {number}."), assistant(answer)], "images": [f"{number}.png"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model of SmolVLM's family, and the cases' datasets."""
    folder = tmp_path_factory.mktemp("readme")
    model = folder / "model"
    write_checkpoint("idefics3", model)
    new_model(model).save_pretrained(model)
    for number in range(16):
        (folder / f"{number}.png").write_bytes(picture(64, 32 + 32 * (number % 3), number))
    datasets = {
        "chats": [chat(number) for number in range(16)],
        "one chat": [chat(1)],
        "one image": [chat(number, has_image=number == 3) for number in range(8)],
        "drawings": [drawing(number) for number in range(9)],
        "drawings, one": [drawing(9)],
    }
    for name, rows in datasets.items():
        source = folder / f"{name}.jsonl"
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        build(source, folder / name, model="builtin" if Case(name).draws else model)
    return folder


def shard(model):
    """Each transformer block and the connector by itself, so that ranks must run them all."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for name, module in list(model.named_modules()):
        if name.endswith("connector") or name.rpartition(".")[0].endswith("layers"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gradient_of(model):
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    whole = [g.full_tensor() if isinstance(g, DTensor) else g for g in gradients]
    return torch.cat([gradient.flatten() for gradient in whole])


def first_update(folder, case):
    """This rank's gradient, the mean loss that the manual says to log, and its batches' ids."""
    batches = []
    logged = torch.zeros(())

    def new_loader(**arguments):
        arguments |= case.arguments
        if case.mixed_with is None:
            return Loader(folder / case.dataset, **arguments)
        sources = {"a": folder / case.dataset, "b": folder / case.mixed_with}
        return Mixture(sources, {"a": 1, "b": 1}, **arguments)

    def after_backward(variables):
        batch = variables["batch"]
        batches.append([] if batch.repeated else batch.sample_ids)
        logged.add_(variables["loss"].detach() / batch.loss_scale)
        return "stop" if batch.micro_step == variables["loader"].accumulate - 1 else "go on"

    code = DRAWING_LOOP if case.draws else CHAT_LOOP
    wrap = shard if case.sharded else DistributedDataParallel
    variables = run_loop(code, folder / "model", wrap, new_loader, after_backward)
    dist.all_reduce(logged)
    return gradient_of(variables["model"]), logged.item(), batches


def run_all(folder):
    start_ranks()
    return {name: first_update(folder, case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def results(folder):
    return on_two_ranks(run_all, folder)


def plain_mean(folder, case, samples):
    """The model, and its mean loss over those samples, each of which it is given alone."""
    transformed = "transform" in case.arguments
    if case.draws:
        torch.manual_seed(0)
        toy = Toy()
        alone = [collate([sample]) for sample in samples]
        if transformed:
            alone = [drop_odd_labels(batch) for batch in alone]
        text, visual = sum(toy(batch) for batch in alone)
        tokens = sum((batch.labels != -100).sum() for batch in alone)
        positions = sum(batch.generated_flat_mask.sum() for batch in alone)
        return toy, text / tokens + visual / positions
    model = AutoModelForImageTextToText.from_pretrained(folder / "model")
    model.model.vision_model.requires_grad_(False)
    losses = []
    for sample in samples:
        labels = np.where(sample.labels % 2 == 1, -100, sample.labels) if transformed else None
        losses.append(token_losses(model, sample, labels))
    return model, torch.cat(losses).mean()


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_and_the_logged_loss_are_one_processs(folder, results, name):
    case = CASES[name]
    names = filter(None, [case.dataset, case.mixed_with])
    by_id = {sample.sample_id: sample for n in names for sample in Dataset(folder / n)}
    batches = [[by_id[i] for i in ids] for result in results for ids in result[name][2]]
    if "repeat" in name:
        assert [] in batches
    if "one image" in name:
        assert sorted(any(sample.images for sample in batch) for batch in batches) == [False, True]

    model, loss = plain_mean(folder, case, [sample for batch in batches for sample in batch])
    loss.backward()
    expected = gradient_of(model)
    for result in results:
        gradient, logged, _ = result[name]
        assert (gradient - expected).norm() < 0.001 * expected.norm()
        assert logged == pytest.approx(loss.item(), rel=1e-4)
