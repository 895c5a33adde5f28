"""Seeded random runs of looks, breaks, workers, `set_epoch` and resumes, against one plain run."""

import json
import random
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from tests.loader.kinds import KINDS, first
from tests.loader.looking import summary
from wds_load import Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ROUNDS = 10
STEPS, LATE_BREAK = 30, 16


@pytest.fixture(scope="module", params=["loader", "mixture"])
def fresh(request, cot):
    dataset = Dataset(cot, split="train", limit={"Mazes": 20, "Charts": 10})
    return lambda: KINDS[request.param].open(dataset, batch_size=1)


@pytest.fixture(scope="module")
def whole(fresh):
    return first(fresh(), STEPS * (4 + ROUNDS))


def play(fresh, whole, seed, most_workers):
    rng = random.Random(seed)

    def wrap(loader):
        if not (count := rng.randint(0, most_workers)):
            return loader
        options = {"persistent_workers": rng.random() < 0.5, "multiprocessing_context": "fork"}
        return DataLoader(loader, batch_size=None, num_workers=count, **options)

    loader = fresh()
    has_epochs = isinstance(loader, Loader)
    # `done` is the number of the next batch in the whole run.
    batches, done, trained = wrap(loader), 0, []
    for _ in range(ROUNDS):
        if rng.random() < 0.5:
            assert summary([next(iter(batches))]) == [whole[done]]

        counts = [2, 3, LATE_BREAK, STEPS - 1]
        count = rng.choice([*counts, None] if has_epochs else counts)
        for taken, batch in enumerate(islice(batches, count)):
            assert summary([batch]) == [whole[done]]
            trained.append((done, batch))
            done += 1
            if taken or batches is loader:
                assert loader.state_dict() == loader.state_dict(after=batch)
                if rng.random() < 0.1:
                    next(iter(loader))
        assert count or done % STEPS == 0

        action = rng.choice(["go on", "set_epoch", "resume", "restore", "rewrap"])
        if action == "set_epoch" and has_epochs:
            epoch = rng.randrange(4)
            loader.set_epoch(epoch)
            is_inside = done // STEPS == epoch and done % STEPS
            done = done if is_inside else epoch * STEPS
        elif action in ("resume", "restore"):
            # A state at an epoch's very end gives an empty loop if that epoch is then chosen.
            number, last = rng.choice([each for each in trained if (each[0] + 1) % STEPS])
            state = json.loads(json.dumps(loader.state_dict(after=last)))
            if action == "resume":
                loader = fresh()
                batches = wrap(loader)
            loader.load_state_dict(state)
            done = number + 1
        elif action == "rewrap":
            batches = wrap(loader)
        assert not has_epochs or loader.epoch == done // STEPS


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_without_workers(fresh, whole, seed):
    play(fresh, whole, seed, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_with_workers(fresh, whole, seed):
    play(fresh, whole, seed, 3)
