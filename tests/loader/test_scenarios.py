"""Seeded random runs of workers, breaks, `set_epoch` and resumes, against a list of epochs."""

import json
import random
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from tests.loader.looking import summary
from wds_load import Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
STEPS, ROUNDS = 5, 10


@pytest.fixture(scope="module")
def fresh(cot):
    dataset = Dataset(cot, split="train", limit={"Mazes": 14, "Charts": 6})
    return lambda: Loader(dataset, batch_size=2, rank=1, world_size=2)


@pytest.fixture(scope="module")
def epochs(fresh):
    loader = fresh()
    assert len(loader) == STEPS
    return [summary(loader) for _ in range(4 + 2 * ROUNDS)]


def play(fresh, epochs, seed, most_workers):
    rng = random.Random(seed)

    def wrap(loader):
        if not (count := rng.randint(0, most_workers)):
            return loader
        options = {"persistent_workers": rng.random() < 0.5, "multiprocessing_context": "fork"}
        return DataLoader(loader, batch_size=None, num_workers=count, **options)

    loader = fresh()
    batches, epoch, step, trained = wrap(loader), 0, 0, []
    for _ in range(ROUNDS):
        # One loop, to the end or to a break. Without workers, it may peek and roll back.
        count, running = rng.choice([1, 2, STEPS, 99]), iter(batches)
        for batch in islice(running, count):
            assert summary([batch]) == [epochs[epoch][step]]
            trained.append(batch)
            step += 1
            if batches is loader:
                assert loader.state_dict() == loader.state_dict(after=batch)
                if step < min(count, STEPS) and len(trained) % 7 == 0:
                    next(iter(loader))
                    assert summary([next(running)]) == [epochs[epoch][step]]
                    step += 1
                elif rng.random() < 0.1:
                    back = rng.choice([b for b in trained if b.step < STEPS - 1])
                    loader.load_state_dict(loader.state_dict(after=back))
                    epoch, step = back.epoch, back.step + 1
                    assert summary([next(running)]) == [epochs[epoch][step]]
                    step += 1
        assert count != 99 or step == STEPS
        del running
        epoch, step = epoch + 1, 0

        action = rng.choice(["go on", "set_epoch", "resume", "restore", "rewrap"])
        if action == "set_epoch":
            loader.set_epoch(epoch := rng.randrange(4))
        elif action != "go on":
            if action != "rewrap":
                last = rng.choice(trained)
                state = json.loads(json.dumps(loader.state_dict(after=last)))
                loader = fresh() if action == "resume" else loader
                loader.load_state_dict(state)
                epoch, step = divmod(last.epoch * STEPS + last.step + 1, STEPS)
                assert loader.epoch == epoch
            batches = wrap(loader)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_without_workers(fresh, epochs, seed):
    play(fresh, epochs, seed, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_with_workers(fresh, epochs, seed):
    play(fresh, epochs, seed, 3)
