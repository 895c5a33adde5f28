import copy
import multiprocessing
import shutil
import sys
import traceback
from contextlib import contextmanager
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_convert, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.loader.kinds import KINDS, first
from tests.loader.looking import ranks, seen, summary
from wds_load import DatasetError, Loader
from wds_load.frameworks.worker_channels import _Delivery

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'"),
]
SETTINGS = {"batch_size": 1, "limit": {"Mazes": 18, "Charts": 8}, "rank": 1, "world_size": 2}
STEPS = 13


def workers(count=2, persistent=False, start="fork"):
    if not count:
        return {"batch_size": None}
    options = {"persistent_workers": persistent, "multiprocessing_context": start}
    return {"batch_size": None, "num_workers": count, **options}


@contextmanager
def refused(kind, message):
    """Workers that are left to the garbage collector take five seconds each to stop."""
    with pytest.raises(kind, match=message) as caught:
        yield
    traceback.clear_frames(caught.tb)


@pytest.fixture(scope="module")
def epochs(cot):
    """Neither two nor three workers divide their steps."""
    loader = Loader(cot, **SETTINGS)
    assert len(loader) == STEPS
    return [summary(loader) for _ in range(8)]


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_keep_the_order_and_follow_the_epochs(cot, epochs, count, persistent):
    loader = Loader(cot, **SETTINGS)
    batches = DataLoader(loader, **workers(count, persistent))
    assert len(batches) == len(epochs[0])
    assert [summary(batches), summary(batches), loader.epoch] == [*epochs[:2], 2]
    assert summary(islice(batches, 1)) == epochs[2][:1]
    assert summary(batches) == epochs[2]
    for epoch in (6, 6, 0):
        loader.set_epoch(epoch)
        assert summary(batches) == epochs[epoch]
    assert [summary(batches), summary(loader), summary(batches)] == epochs[1:4]


@pytest.mark.parametrize("persistent", [False, True])
def test_spawned_workers_resume_and_advance(cot, epochs, persistent):
    loader, stopped = Loader(cot, **SETTINGS), Loader(cot, **SETTINGS)
    loader.load_state_dict(stopped.state_dict(after=next(iter(stopped))))
    batches = DataLoader(loader, **workers(2, persistent, "spawn"))
    assert [summary(batches), summary(batches)] == [epochs[0][1:], epochs[1]]
    if persistent:
        loader.set_epoch(5)
        assert summary(batches) == epochs[5]


@pytest.mark.parametrize("persistent", [False, True])
def test_with_workers_the_state_is_that_after_a_batch(cot, train_ids, persistent):
    state, runs = None, []
    for world_size, count, steps in ((2, 2, 3), (3, 3, 1), (2, 1, None)):
        for loader in ranks(cot, world_size, state, batch_size=4):
            runs.append(list(islice(DataLoader(loader, **workers(count, persistent)), steps)))
            assert steps == 1 or loader.state_dict() == loader.state_dict(after=runs[-1][-1])
        state = loader.state_dict(after=runs[-1][-1].to("cpu"))
    assert seen(*runs) == train_ids


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("count", [0, 1])
def test_a_dataloaders_own_batch_size_is_refused(cot, kind, count):
    with refused(ValueError, "batch_size=None"):
        list(kind(Loader(cot), num_workers=count, collate_fn=list))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_loop_that_is_left_goes_on(cot, kind, persistent):
    loader = kind.open(cot, batch_size=1)
    batches = DataLoader(loader, **workers(2, persistent))
    taken = first(batches, 3) + first(batches, 12) + first(loader, 2) + first(batches, 3)
    assert taken == first(kind.open(cot, batch_size=1), 20)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_loop_that_is_left_just_before_its_end_loses_nothing(cot, kind):
    def open_loader():
        return Loader(cot, transform=lambda batch: {"ids": batch.sample_ids}, **SETTINGS)

    batches = kind(open_loader(), prefetch_factor=8, **workers(persistent=True))
    stints = [list(islice(batches, count)) for count in (STEPS - 1, None, 2)]
    alone = open_loader()
    assert stints == [list(islice(alone, count)) for count in (STEPS - 1, None, 2)]
    assert len(stints[1]) == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_a_first_batch_counts_once_it_is_trained_on(cot, persistent):
    loader = Loader(cot, **SETTINGS)
    batches = DataLoader(loader, **workers(1, persistent))
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for step in range(2):
        looked_at = next(iter(batches))
        assert looked_at.step == loader.step == step
        for batch in batches:
            if persistent:
                with pytest.raises(DatasetError, match="a look or a loop"):
                    loader.state_dict()
            optimizer.step()
            assert batch.step == step
            break
        assert loader.state_dict() == loader.state_dict(after=batch)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_kind_resumes_in_a_stateful_dataloader(cot, kind):
    stopped, resumed = (StatefulDataLoader(kind.open(cot), **workers(3)) for _ in range(2))
    taken = first(stopped, 7)
    resumed.load_state_dict(stopped.state_dict())
    assert taken + first(resumed, 13) == first(kind.open(cot), 20)


def test_more_workers_than_steps(cot):
    loader, alone = (Loader(cot, batch_size=40) for _ in range(2))
    batches = DataLoader(loader, **workers(4))
    assert [summary(batches), summary(batches)] == [summary(alone), summary(alone)]


def test_workers_that_are_seeded_alike_each_epoch_follow_the_epochs(cot, epochs):
    batches = DataLoader(Loader(cot, **SETTINGS), **workers())
    for epoch in epochs[:3]:
        torch.manual_seed(0)
        next(iter(batches))
        torch.manual_seed(0)
        assert summary(batches) == epoch


class Wrapped(IterableDataset):
    """A user's own stage around a loader, which starts it only at the first step."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


@pytest.mark.parametrize("wrap", [lambda loader: loader, Wrapped], ids=["bare", "wrapped"])
@pytest.mark.parametrize(("count", "persistent"), [(0, False), (2, False), (2, True)])
def test_stateful_dataloader_resumes_anywhere(cot, epochs, count, persistent, wrap):
    def fresh():
        return StatefulDataLoader(wrap(Loader(cot, **SETTINGS)), **workers(count, persistent))

    batches, taken = fresh(), 0
    states = [(0, copy.deepcopy(batches.state_dict()))]
    for _ in range(2):
        for _ in batches:
            taken += 1
            states.append((taken, copy.deepcopy(batches.state_dict())))
        states.append((taken, copy.deepcopy(batches.state_dict())))
    whole = [batch for epoch in epochs[:3] for batch in epoch]
    for taken, state in (each for each in states if each[0] % STEPS in (0, 1, 2, STEPS - 1)):
        resumed, rest = fresh(), []
        resumed.load_state_dict(state)
        while len(rest) < len(whole) - taken:
            rest += summary(resumed)
        assert rest == whole[taken:]


@pytest.mark.parametrize(("count", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("steps", [2, STEPS, None], ids=["inside", "last batch", "after the loop"])
def test_stateful_dataloader_in_a_loop_that_sets_epochs(cot, epochs, count, persistent, steps):
    stopped = StatefulDataLoader(Loader(cot, **SETTINGS), **workers(count, persistent))
    run = summary(islice(stopped, steps))
    loader = Loader(cot, **SETTINGS)
    resumed = StatefulDataLoader(loader, **workers(count, persistent))
    resumed.load_state_dict(stopped.state_dict())
    for epoch in range(0 if steps else 1, 3):
        loader.set_epoch(epoch)
        run += summary(resumed)
    assert run == epochs[0] + epochs[1] + epochs[2]


@pytest.mark.parametrize("persistent", [False, True])
def test_stateful_dataloader_resumed_at_an_epoch_that_had_ended(cot, epochs, persistent):
    stopped = StatefulDataLoader(Loader(cot, **SETTINGS), **workers(2, persistent))
    list(stopped)
    loader = Loader(cot, **SETTINGS)
    resumed = StatefulDataLoader(loader, **workers(2, persistent))
    resumed.load_state_dict(stopped.state_dict())
    for epoch, wanted in enumerate([[], epochs[1], epochs[2]]):
        loader.set_epoch(epoch)
        assert summary(resumed) == wanted


def test_workers_that_only_ever_look_are_refused(cot, monkeypatch):
    monkeypatch.setattr("wds_load.sampling.cursor.MOST_LOOKS", 3)
    batches = DataLoader(Loader(cot, batch_size=1), **workers())
    assert [next(iter(batches)).step for _ in range(3)] == [0, 0, 0]
    with refused(ValueError, "keep one"):
        next(iter(batches))


def test_restored_workers_do_not_swallow_a_chosen_epoch(cot):
    stopped = StatefulDataLoader(Loader(cot, **SETTINGS), **workers())
    list(islice(stopped, 5))
    loader = Loader(cot, **SETTINGS)
    resumed = StatefulDataLoader(loader, **workers())
    resumed.load_state_dict(stopped.state_dict())
    loader.set_epoch(1)
    with refused(ValueError, "workers are in epoch 0"):
        list(resumed)


def test_stateful_dataloader_resizes(cot, train_ids):
    def stint(world_size, count, state, steps):
        runs = []
        for loader in ranks(cot, world_size, batch_size=4):
            batches = StatefulDataLoader(loader, **workers(count))
            batches.load_state_dict(state)
            runs.append(list(islice(batches, steps)))
        return runs, batches.state_dict()

    for count in (0, 2):
        before, state = stint(2, count, {}, 3)
        assert seen(*before, *stint(3, count, state, None)[0]) == train_ids


@pytest.mark.parametrize("wrap", [lambda loader: loader, Wrapped], ids=["bare", "wrapped"])
@pytest.mark.parametrize("chosen", [None, 5])
def test_a_state_taken_before_a_persistent_worker_has_begun_anew(cot, epochs, wrap, chosen):
    loader = Loader(cot, **SETTINGS)
    stopped = StatefulDataLoader(wrap(loader), **workers(persistent=True))
    next(iter(stopped))
    if chosen:
        loader.set_epoch(chosen)
    running = iter(stopped)
    head = next(running)
    resumed = StatefulDataLoader(wrap(Loader(cot, **SETTINGS)), **workers(persistent=True))
    resumed.load_state_dict(stopped.state_dict())
    assert summary([head, *resumed]) == epochs[chosen or 0]


class Keeping(Wrapped):
    def __iter__(self):
        self.batches = iter(self.loader)
        for batch in self.batches:  # noqa: UP028 (`yield from` would close it)
            yield batch


@pytest.mark.parametrize("wrap", [lambda loader: loader, Keeping], ids=["bare", "wrapped"])
@pytest.mark.parametrize(("count", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_dataloader_saved_after_a_look(cot, epochs, count, persistent, wrap):
    def fresh(state):
        batches = StatefulDataLoader(wrap(Loader(cot, **SETTINGS)), **workers(count, persistent))
        batches.load_state_dict(state)
        return batches

    looked = fresh({})
    next(iter(looked))
    resumed = fresh(looked.state_dict())
    assert summary(looked) == epochs[0]
    assert summary(islice(resumed, 3)) == epochs[0][:3]

    looked = fresh(resumed.state_dict())
    next(iter(looked))
    trained = fresh(looked.state_dict())
    for batch in trained:
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
        assert summary([batch]) == epochs[0][3:4]
        break
    assert summary(fresh(trained.state_dict())) == epochs[0][4:]


class Stateless(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("steps", [2, None])
def test_a_wrapper_with_no_state_is_not_saved(cot, count, steps):
    batches = StatefulDataLoader(Stateless(Loader(cot, **SETTINGS)), **workers(count))
    list(islice(batches, steps))
    with refused(DatasetError, "a Stateless has no state.*load_state_dict"):
        batches.state_dict()
    # Other datasets keep torchdata's own rules.
    other, resumed = (StatefulDataLoader(Stateless(range(3)), **workers(count)) for _ in range(2))
    next(iter(other))
    resumed.load_state_dict(other.state_dict())
    assert list(resumed) == [1, 2]


class Gate:
    """Holds the second worker back while it is shut."""

    def __init__(self):
        event = multiprocessing.get_context("fork").Event()
        self.open, self.shut, self._wait = event.set, event.clear, event.wait

    def wait(self, worker):
        assert worker != 1 or self._wait(60)


class Gated(Wrapped):
    def __init__(self, loader, gate):
        super().__init__(loader)
        self.gate = gate

    def __iter__(self):
        self.gate.wait(get_worker_info().id)
        yield from self.loader


@pytest.mark.parametrize("persistent", [False, True])
def test_an_epoch_chosen_while_a_worker_is_still_starting(cot, epochs, persistent):
    loader, gate, chosen = Loader(cot, **SETTINGS), Gate(), 5
    batches = DataLoader(loader, worker_init_fn=gate.wait, **workers(2, persistent))
    running = iter(batches)
    head = next(running)
    loader.set_epoch(chosen)
    gate.open()
    assert summary([head, *running]) == epochs[0]
    assert [summary(batches), summary(batches)] == epochs[chosen : chosen + 2]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_epochs_chosen_before_a_wrapped_worker_has_begun(cot, epochs, kind):
    loader, gate = Loader(cot, **SETTINGS), Gate()
    batches, epoch = kind(Gated(loader, gate), **workers(persistent=True)), 0
    for following, chosen in ((5, True), (2, True), (3, False), (7, True)):
        gate.shut()
        running = iter(batches)
        head = next(running)
        if chosen:
            loader.set_epoch(following)
        gate.open()
        assert summary([head, *running]) == epochs[epoch]
        epoch = following
    assert summary(batches) == epochs[epoch]


def test_a_worker_that_is_a_whole_iteration_behind(cot, epochs):
    class Overtaken(Gated):
        begun = 0

        def __iter__(self):
            self.begun += 1
            if self.begun == 2:
                self.gate.wait(get_worker_info().id)
            batches = iter(self.loader)
            if self.begun == 3:
                self.gate.open()
            return batches

    loader = Loader(cot, **SETTINGS)
    batches = DataLoader(Overtaken(loader, Gate()), **workers(persistent=True))
    assert summary([*batches, next(iter(batches))]) == epochs[0] + epochs[1][:1]
    loader.set_epoch(5)
    assert summary(batches) == epochs[5]


def test_workers_restored_in_place_follow_a_chosen_epoch(cot, epochs):
    loader = Loader(cot, **SETTINGS)
    batches = StatefulDataLoader(loader, **workers(persistent=True))
    before = [*batches, *islice(batches, 2)]
    batches.load_state_dict(batches.state_dict())
    assert summary([*before, *batches]) == epochs[0] + epochs[1]
    loader.set_epoch(5)
    assert summary(batches) == epochs[5]


KEPT = []


class Mapped(Wrapped):
    """A stage that starts the loader at once, and so tells it that the last iteration is over."""

    def __iter__(self):
        return map(copy.copy, self.loader)


def keep_the_caller(batch):
    """As a stored exception does, through its traceback."""
    KEPT.append(sys._getframe(1))
    return default_convert(batch)


@pytest.mark.parametrize("chosen", [None, 0, 5])
@pytest.mark.parametrize("taken", [0, 1])
@pytest.mark.parametrize("wrap", [lambda loader: loader, Mapped], ids=["bare", "wrapped"])
def test_a_state_while_an_abandoned_iteration_is_kept_alive(cot, epochs, wrap, chosen, taken):
    loader = Loader(cot, **SETTINGS)
    options = workers(persistent=True)
    stopped = StatefulDataLoader(wrap(loader), collate_fn=keep_the_caller, **options)
    next(iter(stopped))
    if chosen is not None:
        loader.set_epoch(chosen)
    running = iter(stopped)
    before = list(islice(running, taken))
    resumed = StatefulDataLoader(wrap(Loader(cot, **SETTINGS)), **options)
    resumed.load_state_dict(stopped.state_dict())
    assert summary([*before, *resumed]) == epochs[chosen or 0]


def test_loaders_made_inside_workers_share_the_steps(cot, epochs):
    class Making(IterableDataset):
        def __iter__(self):
            return iter(Loader(cot, **SETTINGS))

    assert summary(DataLoader(Making(), **workers())) == epochs[0]


@pytest.fixture
def flaky(cot, tmp_path):
    """A loader that lacks a shard, one that does not, and a function that puts the shard back."""
    folder = shutil.copytree(cot, tmp_path / "copy")
    shard = max(folder.rglob("train/*/Mazes*.tar"), key=lambda path: path.stat().st_size)
    shard.rename(tmp_path / "away")
    settings = {"shuffle": False, "batch_size": 2}
    return (
        Loader(folder, **settings),
        Loader(cot, **settings),
        lambda: (tmp_path / "away").rename(shard),
    )


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("remedy", [None, "state"])
def test_after_a_workers_failed_read_nothing_is_skipped(flaky, persistent, remedy):
    loader, sound, mend = flaky
    batches, taken = DataLoader(loader, **workers(2, persistent)), []
    with refused(DatasetError, "does not exist"):
        taken.extend(batches)
    mend()
    assert loader.epoch == 0
    if remedy == "state":
        loader.load_state_dict(loader.state_dict(after=taken[-1]))
    assert [summary([*taken, *batches]), summary(batches)] == [summary(sound), summary(sound)]


def test_stateful_dataloader_goes_on_from_its_state_after_a_failed_read(flaky):
    loader, sound, mend = flaky
    batches, taken = StatefulDataLoader(loader, **workers()), []
    with refused(DatasetError, "does not exist"):
        for batch in batches:
            taken.append(batch)
            state = batches.state_dict()
    mend()
    batches.load_state_dict(state)
    assert [summary([*taken, *batches]), summary(batches)] == [summary(sound), summary(sound)]


def test_running_workers_do_not_go_on_past_a_loaded_state(cot):
    loader = Loader(cot, batch_size=2)
    with refused(DatasetError, "enter it again"):
        for batch in DataLoader(loader, **workers()):
            if batch.step == 1:
                state = loader.state_dict()
            if batch.step == 3:
                loader.load_state_dict(state)
    rest = summary(DataLoader(loader, **workers()))
    assert rest == summary(Loader(cot, batch_size=2))[2:]


class Filtered(Wrapped):
    def __iter__(self):
        return (batch for batch in self.loader if batch.step not in (1, STEPS - 1))


def test_batches_that_a_wrapper_leaves_out_count_unless_they_leave_a_gap(cot):
    batches = DataLoader(Filtered(Loader(cot, **SETTINGS)), **workers(persistent=True))
    assert [{batch.epoch for batch in batches} for _ in range(2)] == [{0}, {1}]
    assert [batch.step for batch in islice(batches, 2)] == [0, 3]
    with refused(DatasetError, "left at different points"):
        next(iter(batches))


class Endless(Wrapped):
    def __iter__(self):
        while True:
            yield from self.loader


def test_a_wrapper_that_goes_through_many_epochs(cot, epochs):
    batches = DataLoader(Endless(Loader(cot, **SETTINGS)), **workers(3))
    assert first(batches, 30) + first(batches, 22) == [b for epoch in epochs[:4] for b in epoch]


def test_receipts_pass_through_pinning():
    pinned = pin_memory(_Delivery({"batch": SimpleNamespace(pin_memory=lambda: "pinned")}, []))
    assert isinstance(pinned, _Delivery) and pinned.item == {"batch": "pinned"}
