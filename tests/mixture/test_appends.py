"""States of datasets that have grown since, and states of the first release."""

import json
import shutil
from itertools import chain

import pytest

from tests.format import test_stored
from tests.making import build, write_parquet
from tests.mixture.records import content, ids_of, make_ranks, take, updates
from wds_load import Dataset, DatasetError, Mixture
from wds_load.migrations.states import flattened


def add(folder, name, count, task="Talk"):
    rows = [{"question": f"{name} {n}?" * (1 + n % 5), "answer": "yes"} for n in range(count)]
    write_parquet(folder / "rows" / task / f"{name}.parquet", rows)
    flags = ["--append"] if (folder / "out").exists() else []
    return build(folder / "rows", folder / "out", "--shard-size", "20KB", *flags)


@pytest.mark.parametrize("options", [{"pack": True}, {"global_batches": 6}])
@pytest.mark.slow
def test_a_key_finishes_its_epoch_on_what_it_knew_and_then_has_the_new(plain, tmp_path, options):
    options = {"token_budget": 256, "pool_bytes": 60_000, **options}
    # The second dataset's rows move when the first grows.
    sources = {"grows": [add(tmp_path / "x", "old", 70), add(tmp_path / "y", "other", 20)]}
    sources["b"], weights, old = plain["b"], {"grows": 1, "b": 1}, Dataset(sources["grows"])
    state, batches = None, []
    for world_size, steps, more in [
        (2, 2, "new"),
        (3, 1, "newer"),
        (1, 30 if "global_batches" in options else 120, None),
    ]:
        ranks = make_ranks(sources, weights, world_size, state, **options)
        batches += chain(*updates(ranks, steps))
        state = ranks[0].state_dict()
        if more:
            add(tmp_path / "x", more, 15, task="Added")

    def epoch(key, number):
        return sorted(ids_of([batch for batch in batches if batch.epoch == number], key))

    assert epoch("grows", 0) == sorted(old.sample_ids) and len(old) == 90
    assert epoch("grows", 1) == sorted(Dataset(sources["grows"]).sample_ids)
    assert len(epoch("grows", 1)) == 120
    assert epoch("b", 0) == epoch("b", 1) == sorted(Dataset(plain["b"]).sample_ids)


def test_an_append_of_samples_that_are_not_selected_changes_no_batch(tmp_path):
    def mixture():
        return Mixture({"t": Dataset(tmp_path / "out", tasks="Talk")}, {"t": 1}, batch_size=4)

    add(tmp_path, "old", 30)
    take(before := mixture(), 3)
    add(tmp_path, "new", 5, task="Added")
    (after := mixture()).load_state_dict(before.state_dict())
    assert list(map(content, take(after, 20))) == list(map(content, take(before, 20)))


RELEASED = test_stored.expected("v1")
WEIGHTS = RELEASED["states"]["mixture"]["weights"]


def released(dataset=test_stored.STORED / "v1/dataset", weights=WEIGHTS, **options):
    options = {"token_budget": 128, "state": RELEASED["states"]["mixture"]} | options
    return make_ranks({"all": dataset}, weights, 1, **options)[0]


def test_a_released_state_keeps_each_keys_order_to_its_epochs_end_through_later_states():
    state, same = RELEASED["states"]["mixture"], []
    for ids, _ in RELEASED["batches"]["mixture"]:
        batch = next(iter(mixture := released(state=state)))
        state = mixture.state_dict(after=batch)
        same += [batch.sample_ids == ids] if batch.epoch == 0 else []
    assert same == [True] * 7
    keys = flattened(state)["standing"]["keys"].values()
    assert {(key["epoch"] > 0, key["plan"]) for key in keys} == {(False, 1), (True, 2)}


def rest_of_the_epoch(mixture):
    return [content(b)[4:] for b in take(mixture, 60) if (b.key, b.epoch) == ("all/text", 0)]


def test_a_released_state_takes_balance_and_global_batches_when_its_epoch_ends():
    mixture = released(weights={"all/text": 1}, global_batches=1, balance=True, reweight=True)
    assert flattened(mixture.state_dict())["standing"]["keys"]["all/text"]["plan"] == 1
    mixture = released(
        weights={"all/text": 1}, global_batches=1, balance=True, state=mixture.state_dict()
    )
    assert rest_of_the_epoch(mixture) == rest_of_the_epoch(released()) != []
    assert flattened(mixture.state_dict())["standing"]["keys"]["all/text"]["plan"] == 2


def test_a_released_state_of_which_a_checkpoint_loaded_only_some_keys_is_refused():
    state = dict(RELEASED["states"]["mixture"])
    for name in ("weights", "datasets"):
        state[name] = {"all/text": state[name]["all/text"]}
    with pytest.raises(DatasetError, match="lacks keys"):
        released(weights={"all/text": 1}, state=state, reweight=True)


def test_a_released_state_needs_the_source_of_a_removed_key_once(plain):
    with pytest.raises(DatasetError, match="needs the sources of all its keys"):
        make_ranks(plain, {"a": 1}, 1, RELEASED["states"]["mixture"], True, token_budget=128)


@pytest.mark.slow
def test_a_released_state_goes_on_after_an_append(tmp_path):
    stored = shutil.copytree(test_stored.STORED / "v1", tmp_path / "v1")
    (stored / "rows/Books/more.jsonl").write_text(
        "\n".join(json.dumps({"text": f"sequel {n} " * 9}) for n in range(8))
    )
    grown = build(stored / "rows", stored / "dataset", *test_stored.FLAGS, "--append")
    assert rest_of_the_epoch(released(grown)) == rest_of_the_epoch(released()) != []
    books = Dataset(grown, split="train", tasks="Books").sample_ids
    assert set(ids_of(take(released(grown), 90), "all/text")) == set(books) and len(books) > 4
