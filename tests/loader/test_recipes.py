import json
import shutil
from functools import partial
from itertools import islice, product

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler

from tests.loader import recipes
from tests.loader.launching import run
from tests.loader.looking import ranks, targets
from tests.loader.recipes import EPOCHS, RECIPES, SETTINGS, STOPS, VALIDATION, Watched
from tests.making import build, thinkmorph_source
from wds_load import Dataset, DatasetError, Loader, Mixture, collate
from wds_load.frameworks import totals

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
ACCUMULATION = {"trainer": "gradient_accumulation_steps", "lightning": "accumulate_grad_batches"}


def mean_loss(toy, samples):
    """The loss by its definition: one batch, and targets counted from its labels."""
    batch = collate(samples)
    return (toy(batch) / torch.tensor(targets(batch))).sum()


def reference(source, world_size):
    """One process that trains on each whole update at once: the model, and each update's ids."""
    toy, loaders, updates = Watched(), ranks(source, world_size, **SETTINGS), []
    optimizer = torch.optim.SGD(toy.parameters(), recipes.RATE)
    for epoch in range(EPOCHS):
        runs = [list(loader) for loader in loaders]
        assert any(batch.repeated for run in runs for batch in run)
        for step in range(0, len(runs[0]), 2):
            batches = [b for run in runs for b in run[step : step + 2] if not b.repeated]
            samples = [sample for batch in batches for sample in batch.samples]
            mean_loss(toy, samples).backward()
            optimizer.step()
            optimizer.zero_grad()
            updates.append([(epoch, sample.sample_id) for sample in samples])
    return toy, updates


def joined(updates):
    return sorted(pair for update in updates for pair in update)


@pytest.fixture(scope="module")
def folder(cot, tmp_path_factory):
    """Every recipe on two processes, unbroken and then resumed from each of `STOPS`."""
    folder = tmp_path_factory.mktemp("recipes")
    run("-m", "tests.loader.recipes", cot, folder, ranks=2)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def results(folder):
    return [torch.load(folder / f"rank-{rank}") for rank in range(2)]


@pytest.fixture(scope="module")
def on_two(cot):
    return reference(cot, 2)


@pytest.fixture(scope="module")
def on_one(cot):
    return reference(cot, 1)


@pytest.mark.parametrize("stop", [0, *STOPS])
@pytest.mark.parametrize("name", RECIPES)
def test_two_ranks_train_as_one_process_would(results, on_two, name, stop):
    toy, updates = on_two
    assert joined(result[name, stop][1] for result in results) == joined(updates[stop:])
    for result in results:
        torch.testing.assert_close(result[name, stop][0], toy.state_dict(), rtol=0, atol=1e-5)


def test_mixtures_train_as_one_process_would(cot, results):
    toy = Watched()
    optimizer = torch.optim.SGD(toy.parameters(), recipes.RATE)
    streams = [iter(recipes.mixture(cot, rank=rank, world_size=2)) for rank in range(2)]
    for _ in range(4):
        mean_loss(toy, [s for stream in streams * 2 for s in next(stream).samples]).backward()
        optimizer.step()
        optimizer.zero_grad()
    for key in product(("trainer-mixture", "lightning-mixture"), (0, 2)):
        torch.testing.assert_close(results[0][key], toy.state_dict(), rtol=0, atol=1e-5)


def test_trainer_evaluates_exactly_at_each_epochs_end(cot, results, on_two):
    assert any(batch.repeated for loader in ranks(cot, 2, **VALIDATION) for batch in loader)
    held_out = Dataset(cot, split="validation", limit=VALIDATION["limit"])
    expected = mean_loss(on_two[0], held_out).item()
    for stop in (0, 1, 5):
        *log, final = results[0]["trainer", stop][2]
        assert [(e["step"], e["epoch"]) for e in log if "eval_loss" in e] == [
            (3, 1),
            (6, 2),
            (9, 3),
        ]
        assert final["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stop", STOPS)
def test_trainer_resumes_on_another_world_size(cot, folder, on_two, tmp_path, stop):
    checkpoint = folder / "trainer" / "0" / f"checkpoint-{stop}"
    with pytest.raises(DatasetError, match="set max_steps"):
        recipes.with_trainer(cot, tmp_path, checkpoint)
    toy = recipes.with_trainer(cot, tmp_path, checkpoint, max_steps=18, save_strategy="no")
    trained = [pair for pair in toy.trained if pair[0] < EPOCHS]
    assert sorted(trained) == joined(on_two[1][stop:])


def test_fsdp2_resumes_on_another_world_size(cot, folder, on_two, tmp_path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        toy = recipes.with_fsdp2(cot, tmp_path, folder / "fsdp2" / "0" / "checkpoint-5")
    finally:
        dist.destroy_process_group()
    assert sorted(toy.trained) == joined(on_two[1][5:])


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("name", ACCUMULATION)
def test_global_batches_give_the_same_weights_after_a_resize(cot, folder, tmp_path, name, stop):
    toy, loader = Watched(), recipes.global_loader(cot)
    optimizer = torch.optim.SGD(toy.parameters(), recipes.RATE)
    batches = [batch for _ in range(EPOCHS) for batch in loader]
    for step in range(0, len(batches), 4):
        update = [s for b in batches[step : step + 4] if not b.repeated for s in b.samples]
        mean_loss(toy, update).backward()
        optimizer.step()
        optimizer.zero_grad()
    checkpoint, four = folder / f"{name}-global" / f"checkpoint-{stop}", {ACCUMULATION[name]: 4}
    resumed = RECIPES[name](cot, tmp_path, checkpoint, lambda: recipes.global_loader(cot), **four)
    torch.testing.assert_close(resumed.state_dict(), toy.state_dict(), rtol=0, atol=1e-5)


def test_trainers_finish_an_epoch_that_began_before_an_append(tmp_path):
    def loader():
        return Loader(out, batch_size=2, accumulate=2)

    source = thinkmorph_source(tmp_path / "rows", Mazes=12)
    out = build(source, tmp_path / "out")
    old = Dataset(out).sample_ids
    runs = {
        "trainer": partial(recipes.with_trainer, eval_strategy="no"),
        "lightning": partial(recipes.with_lightning, validate=False),
    }
    first = {n: go(None, tmp_path / n, None, loader, max_steps=1) for n, go in runs.items()}
    build(thinkmorph_source(source, Charts=8), out, "--append")
    wanted = [(0, i) for i in old] + [(1, i) for i in Dataset(out).sample_ids]
    for name, go in runs.items():
        # Three updates in the old epoch, and five in the new.
        rest = go(None, tmp_path / name, tmp_path / name / "checkpoint-1", loader, max_steps=8)
        assert sorted(first[name].trained + rest.trained) == sorted(wanted), name
    with pytest.raises(DatasetError, match="set max_steps"):
        runs["trainer"](None, tmp_path, tmp_path / "trainer" / "checkpoint-1", loader)


def test_trainer_refuses_what_would_go_wrong(cot, folder, tmp_path):
    with pytest.raises(ValueError, match="accumulate=3"):
        recipes.with_trainer(cot, tmp_path, gradient_accumulation_steps=3)
    foreign = shutil.copytree(folder / "trainer" / "0" / "checkpoint-1", tmp_path / "foreign")
    state = json.loads((foreign / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["wds_load"]
    (foreign / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(DatasetError, match="no loader's state"):
        recipes.with_trainer(cot, tmp_path, foreign)
    stock = transformers.Trainer(
        Watched(), recipes.training_arguments(tmp_path), train_dataset=Loader(cot)
    )
    with pytest.raises(ValueError, match=r"wds_load\.frameworks\.trainer"):
        stock.train()


def test_trainer_may_rebuild_its_callbacks(cot, on_one, tmp_path):
    recipes.with_trainer(cot, tmp_path, max_steps=2)
    assert not recipes.with_trainer(cot, tmp_path, tmp_path / "checkpoint-2", max_steps=2).trained
    toy = recipes.with_trainer(
        cot,
        tmp_path,
        tmp_path / "checkpoint-2",
        restore_callback_states_from_checkpoint=True,
        save_strategy="no",
    )
    assert sorted(toy.trained) == joined(on_one[1][2:])


@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 15}], ids=str)
@pytest.mark.parametrize("validate", [False, True])
def test_lightning_resumes_from_every_kind_of_checkpoint(cot, on_one, tmp_path, validate, limit):
    toy, updates = on_one
    recipes.with_lightning(cot, tmp_path, validate=validate, **limit)
    names = ["checkpoint-4", "checkpoint-5", "epoch-5", "checkpoint-6", "checkpoint-10", "epoch-10"]
    for name in names + ["validated-5"] * validate:
        resumed = recipes.with_lightning(
            cot,
            tmp_path / name,
            tmp_path / name,
            validate=validate,
            callbacks=[],
            enable_checkpointing=False,
            **limit,
        )
        assert sorted(resumed.trained) == joined(updates[int(name.split("-")[1]) :]), name
        torch.testing.assert_close(resumed.state_dict(), toy.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 15}], ids=str)
def test_lightning_goes_on_after_max_steps_stopped_it_inside_an_epoch(cot, on_one, tmp_path, limit):
    module, trainer = recipes.Module(), recipes.lightning_trainer(tmp_path, max_steps=2)
    trainer.fit(module, recipes.DataModule(lambda: Loader(cot, **SETTINGS)))
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    trained = recipes.with_lightning(cot, tmp_path / "on", tmp_path / "stopped", **limit).trained
    assert len(trained) > len(joined(on_one[1][2:5]))
    assert trained == [pair for update in on_one[1][2:] for pair in update][: len(trained)]


@pytest.mark.parametrize(
    "name", ["checkpoint-1", "checkpoint-3", "epoch-3", "validated-3", "checkpoint-5"]
)
def test_lightning_resumes_on_another_world_size(cot, folder, on_two, tmp_path, name):
    toy = recipes.with_lightning(cot, tmp_path, folder / "lightning" / "0" / name)
    assert sorted(toy.trained) == joined(on_two[1][int(name.split("-")[1]) :])


def test_lightning_refuses_updates_that_are_not_the_loaders(cot, folder, tmp_path):
    with pytest.raises(ValueError, match="accumulate_grad_batches is 3"):
        recipes.with_lightning(cot, tmp_path, accumulate_grad_batches=3)
    with pytest.raises(DatasetError, match="wrongly weighted"):
        recipes.with_lightning(
            cot,
            tmp_path,
            folder / "lightning" / "0" / "checkpoint-1",
            make=lambda: Loader(cot, **SETTINGS | {"accumulate": 3}),
            accumulate_grad_batches=3,
        )


def test_lightning_resumes_a_bare_loader_on_the_same_world_size(cot, on_one, tmp_path):
    def fit(name=None, **place):
        module, resume = recipes.Module(), name and tmp_path / f"{name}.ckpt"
        saving = {"callbacks": [], "enable_checkpointing": False} if name else {}
        loaders = Loader(cot, **SETTINGS, **place), Loader(cot, **VALIDATION)
        recipes.lightning_trainer(tmp_path, **saving).fit(module, *loaders, ckpt_path=resume)
        return sorted(module.toy.trained)

    assert fit() == joined(on_one[1])
    for name in ("checkpoint-4", "checkpoint-5", "epoch-5", "validated-5", "checkpoint-7"):
        assert fit(name) == joined(on_one[1][int(name.split("-")[1]) :]), name
    with pytest.raises(ValueError, match="DataModule"):
        fit("checkpoint-4", rank=0, world_size=2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_serves_torchs_own_sampler_and_workers(cot, workers):
    dataset = Dataset(cot, split="train", tasks="Charts")
    stored = list(dataset)
    order = list(DistributedSampler(dataset, num_replicas=2, rank=1))
    batches = DataLoader(dataset, 4, sampler=order, num_workers=workers, collate_fn=collate)
    for start, batch in zip(range(0, len(order), 4), batches, strict=True):
        wanted = collate(stored[place] for place in order[start : start + 4])
        assert batch.sample_ids == wanted.sample_ids
        for name in ("input_ids", "labels", "visual_codes"):
            assert torch.equal(getattr(batch, name), getattr(wanted, name))


@pytest.mark.parametrize("name", ACCUMULATION)
def test_a_mixture_is_resumed_with_new_weights_and_trained_to_its_end(cot, tmp_path, name):
    few = Dataset(cot, tasks="Charts", split="train", limit={"Charts": 14})

    def mixture(weight, **place):
        weights = {"a": 1, "b": weight}
        settings = {"batch_size": 2, "global_batches": 4, "max_epochs": 1}
        return Mixture({"a": few, "b": few}, weights, **settings, **place)

    limits = {
        "trainer": {"eval_strategy": "no"},
        "lightning": {"max_epochs": -1, "validate": False},
    }
    go = partial(RECIPES[name], None, tmp_path, **limits[name])
    # Stands for one of two ranks. The totals of one update do not matter here.
    first = mixture(1, rank=0, world_size=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(totals, "sum_over_ranks", lambda own, *_: own)
        go(None, lambda: first, max_steps=1)
    state = mixture(1)
    list(islice(state, 4))
    rest = mixture(3)
    rest.load_state_dict(state.state_dict(), reweight=True)
    wanted = [i for batch in rest if not batch.repeated for i in batch.sample_ids]
    again = partial(go, tmp_path / "checkpoint-1", **{ACCUMULATION[name]: 4})
    with pytest.raises(DatasetError, match="reweight"):
        again(lambda: mixture(3), max_steps=50)
    resumed = again(lambda: mixture(3, reweight=True), max_steps=50)
    assert [i for _, i in resumed.trained] == wanted != []
