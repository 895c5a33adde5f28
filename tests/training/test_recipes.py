"""The manual's recipes on two ranks, and `Trainer` and Lightning in one process."""

import json
import shutil
from functools import partial
from itertools import islice, product

import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader, DistributedSampler

from tests.loader.looking import ranks
from tests.making import build, thinkmorph_source
from tests.training import recipes
from tests.training.harness import (
    assert_same_weights,
    first_updates_of,
    on_two_ranks,
    toy_mean_loss,
    train_whole_updates,
    updates_of,
)
from tests.training.recipes import EPOCHS, RECIPES, SETTINGS, STOPS, VALIDATION, Watched
from wds_load import Dataset, DatasetError, Loader, collate
from wds_load.errors import UsageError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
ACCUMULATION = {"trainer": "gradient_accumulation_steps", "lightning": "accumulate_grad_batches"}


def trained_on(updates):
    toy = Watched()
    train_whole_updates(toy, updates, toy_mean_loss, recipes.RATE)
    return toy


def reference(source, world_size):
    """The model after all epochs, and the epoch and id of each update's samples."""
    assert any(b.repeated for loader in ranks(source, world_size, **SETTINGS) for b in loader)
    updates = updates_of(ranks(source, world_size, **SETTINGS), EPOCHS)
    ids = [[(b.epoch, i) for b in batches for i in b.sample_ids] for batches in updates]
    return trained_on(updates), ids


def joined(updates):
    return sorted(pair for update in updates for pair in update)


@pytest.fixture(scope="module")
def two_rank_run(cot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    yield folder, on_two_ranks(recipes.run_all, folder, cot)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def folder(two_rank_run):
    """The checkpoints of two ranks."""
    return two_rank_run[0]


@pytest.fixture(scope="module")
def results(two_rank_run):
    return two_rank_run[1]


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
        assert_same_weights(result[name, stop][0], toy)


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "accelerate", "trainer", "lightning"])
def test_a_program_that_scales_its_own_loss_is_not_scaled_twice(results, on_two, name):
    assert_same_weights(results[0][name, "by hand"], on_two[0])


def test_lightnings_manual_optimization_is_scaled_for_the_ranks_alone(results, on_two):
    assert_same_weights(results[0]["lightning", "manual"], on_two[0])


def test_mixtures_train_as_one_process_would(cot, results):
    mixtures = [recipes.mixture(cot, rank=rank, world_size=2) for rank in range(2)]
    toy = trained_on(first_updates_of(mixtures, 4))
    for key in product(("trainer-mixture", "lightning-mixture"), (0, 2)):
        assert_same_weights(results[0][key], toy)


def test_trainer_evaluates_exactly_at_each_epochs_end(cot, results, on_two):
    assert any(batch.repeated for loader in ranks(cot, 2, **VALIDATION) for batch in loader)
    held_out = Dataset(cot, split="validation", limit=VALIDATION["limit"])
    expected = toy_mean_loss(on_two[0], held_out).item()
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
    toy = trained_on(updates_of([recipes.global_loader(cot)], EPOCHS))
    checkpoint, four = folder / f"{name}-global" / f"checkpoint-{stop}", {ACCUMULATION[name]: 4}
    resumed = RECIPES[name](cot, tmp_path, checkpoint, lambda: recipes.global_loader(cot), **four)
    assert_same_weights(resumed.state_dict(), toy)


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
        assert_same_weights(resumed.state_dict(), toy)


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
def test_a_mixture_is_resumed_with_new_weights_and_trained_to_its_end(cot, folder, tmp_path, name):
    saved = recipes.ending_mixture(cot, 1)
    list(islice(saved, 4))
    rest = recipes.ending_mixture(cot, 3)
    rest.load_state_dict(saved.state_dict(), reweight=True)
    wanted = [i for batch in rest if not batch.repeated for i in batch.sample_ids]

    checkpoint = folder / f"{name}-ending" / "checkpoint-1"
    options = recipes.MIXTURE_OPTIONS[name] | {ACCUMULATION[name]: 4, "max_steps": 50}
    resume = partial(RECIPES[name], cot, tmp_path, checkpoint, **options)
    with pytest.raises(DatasetError, match="reweight"):
        resume(make=lambda: recipes.ending_mixture(cot, 3))
    resumed = resume(make=lambda: recipes.ending_mixture(cot, 3, reweight=True))
    assert [i for _, i in resumed.trained] == wanted != []


@pytest.mark.parametrize("stop", [0, 5])
def test_trainer_counts_the_samples_that_all_ranks_trained_on(results, on_two, stop):
    (summary,) = (entry for entry in results[0]["trainer", stop][2] if "train_runtime" in entry)
    counted = summary["train_samples_per_second"] * summary["train_runtime"]
    assert counted == pytest.approx(len(joined(on_two[1][stop:])), abs=0.1)


@pytest.mark.parametrize("looks", [1, 3, 50])
@pytest.mark.parametrize("kind", ["loader", "mixture"])
def test_looking_at_trainers_batches_changes_nothing(cot, tmp_path, kind, looks):
    def new_trainer():
        loader = Loader(cot, **SETTINGS) if kind == "loader" else recipes.mixture(cot)
        return recipes.toy_trainer(tmp_path, loader, max_steps=7, save_strategy="no")

    plain = new_trainer()
    plain.train()
    trainer = new_trainer()
    for _ in range(2):
        held = iter(trainer.get_train_dataloader())
        first, *_ = islice(held, looks)
        assert first["batch"].sample_ids[0] == plain.model.trained[0][1]
    trainer.train()
    assert trainer.model.trained == plain.model.trained


@pytest.mark.parametrize("kind", [Loader, recipes.mixture], ids=["loader", "mixture"])
def test_trainers_data_seed_is_the_loaders_seed(cot, tmp_path, kind):
    def new_loader(**seed):
        return kind(cot, **seed, **(SETTINGS if kind is Loader else {}))

    def trained_ids(loader, **seed):
        trainer = recipes.toy_trainer(tmp_path, loader, max_steps=2, **seed)
        trainer.train()
        return trainer.model.trained

    seeded = trained_ids(new_loader(), data_seed=5)
    assert seeded == trained_ids(new_loader(seed=5)) != trained_ids(new_loader())
    with pytest.raises(UsageError, match="data_seed"):
        trained_ids(new_loader(seed=1), data_seed=5)


def test_a_loader_goes_on_after_trainers_single_step(cot, tmp_path):
    loader = Loader(cot)
    recipes.toy_trainer(tmp_path, loader, max_steps=1, gradient_accumulation_steps=1).train()
    assert next(iter(loader)).step == 1


def test_trainer_evaluates_a_whole_epoch_of_a_loader_that_was_left_inside_one(cot, tmp_path):
    evaluation = Loader(cot, **SETTINGS)
    list(islice(evaluation, 3))
    trainer = recipes.toy_trainer(tmp_path, Loader(cot, **SETTINGS), evaluation=evaluation)
    expected = toy_mean_loss(trainer.model, evaluation.source).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_trainer_counts_tokens_without_padding_or_repeats(cot, tmp_path):
    loader = Loader(cot, **SETTINGS, pack=True, token_budget=1000)
    counting = {"include_num_input_tokens_seen": "non_padding", "save_strategy": "no"}
    trainer = recipes.toy_trainer(tmp_path, loader, num_train_epochs=1, **counting)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == sum(map(len, loader.source))


def test_trainer_evaluates_the_labels_that_a_transform_leaves(cot, tmp_path):
    def drop_odd_labels(batch):
        batch.labels = batch.labels.masked_fill(batch.labels % 2 == 1, -100)
        return batch

    evaluation = Loader(cot, **VALIDATION, transform=drop_odd_labels)
    trainer = recipes.toy_trainer(tmp_path, Loader(cot, **SETTINGS), evaluation=evaluation)
    whole = drop_odd_labels(collate(evaluation.source))
    text, visual = trainer.model(whole)
    expected = text / (whole.labels != -100).sum() + visual / whole.generated_flat_mask.sum()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_trainer_refuses_a_loader_that_is_split_among_other_ranks(cot, tmp_path):
    of_two = Loader(cot, **SETTINGS, rank=0, world_size=2)
    with pytest.raises(UsageError, match=r"train_dataset.*rank=0 and world_size=1"):
        recipes.toy_trainer(tmp_path, of_two).train()
    with pytest.raises(UsageError, match=r"eval_dataset.*rank=0 and world_size=1"):
        recipes.toy_trainer(tmp_path, Loader(cot, **SETTINGS)).evaluate(of_two)


@pytest.mark.parametrize("name", ACCUMULATION)
def test_a_transform_must_give_the_trainers_a_batch(cot, tmp_path, name):
    with pytest.raises(UsageError, match="returned a list"):
        RECIPES[name](cot, tmp_path, make=lambda: Loader(cot, **SETTINGS, transform=lambda b: [b]))


class LateRestoringStrategy(SingleDeviceStrategy):
    """Like FSDP's, it restores the data module only after `configure_optimizers`."""

    restore_checkpoint_after_setup = True


@pytest.mark.parametrize("strategy", [SingleDeviceStrategy, LateRestoringStrategy])
def test_lightning_resumes_after_estimating_its_steps(cot, folder, on_two, tmp_path, strategy):
    def fit(checkpoint, **options):
        saving = {"callbacks": [], "enable_checkpointing": False}
        module = recipes.EstimatingModule()
        return recipes.with_lightning(
            cot, tmp_path, checkpoint, module=module, strategy=strategy(), **saving, **options
        )

    assert fit(None).estimate == 5 * EPOCHS
    for stop in STOPS:
        toy = fit(folder / "lightning" / "0" / f"checkpoint-{stop}")
        assert sorted(toy.trained) == joined(on_two[1][stop:]), stop
    checkpoint = folder / "lightning-global" / "checkpoint-1"
    toy = fit(checkpoint, make=lambda: recipes.global_loader(cot), accumulate_grad_batches=4)
    whole_updates = updates_of([recipes.global_loader(cot)], EPOCHS)
    assert_same_weights(toy.state_dict(), trained_on(whole_updates))

    (update,) = first_updates_of([recipes.mixture(cot)], 1)
    toy = fit(None, make=lambda: recipes.mixture(cot), max_steps=1)
    assert [i for _, i in toy.trained] == [i for batch in update for i in batch.sample_ids]


@pytest.mark.parametrize("steps", [1, 3])
def test_lightnings_shortened_epochs_each_begin_a_new_one(cot, tmp_path, steps):
    options = {"limit_train_batches": steps, "accumulate_grad_batches": 1}
    toy = recipes.with_lightning(cot, tmp_path, make=lambda: Loader(cot, batch_size=1), **options)
    assert [epoch for epoch, _ in toy.trained] == sorted([*range(EPOCHS)] * steps)
