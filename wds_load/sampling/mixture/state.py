"""Where a mixture stands, as plain JSON.

A state holds each key's place, and nothing of the weights that led there. So it can go on under any
others, and does not grow when they change.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from wds_load.errors import StateError, whole_number
from wds_load.sampling.mixture.course import NEVER, Course, Shape, Standing
from wds_load.sampling.mixture.places import Edition, Place, Run
from wds_load.sampling.mixture.schedule import Schedule, drawn_offsets
from wds_load.sampling.position import StateFormat
from wds_load.sampling.ranks import LARGEST_UPDATE


class Saved(NamedTuple):
    """A state's content. `offsets` are of a schedule of `keys`; `places` also has removed ones."""

    shape: Shape
    micro_steps: int
    keys: frozenset[str]
    offsets: tuple[int, ...]
    places: Mapping[str, Place]


def save(course: Course, micro_steps: int) -> dict[str, Any]:
    shape, keys = course.shape, {}
    standing = course.standing(shape.slot(micro_steps))
    for key, place in sorted(standing.places.items()):
        keys[key] = {
            **place.edition._asdict(),
            "extent": list(place.edition.extent),
            "epoch": place.epoch,
            "taken": " ".join(f"{run.width}:{run.dealt}" for run in place.runs),
            "turns": place.turns,
            **({} if key in course.weights.keys else {"removed": True}),
        }
    return {
        "world_size": shape.world_size,
        "accumulate": shape.accumulate,
        "step": micro_steps // shape.accumulate,
        "micro_step": micro_steps % shape.accumulate,
        "offsets": " ".join(f"{offset:x}" for offset in standing.offsets),
        "keys": keys,
    }


def load(state: Mapping[str, Any], global_batches: int | None) -> Saved:
    try:
        world_size, accumulate = (_number(state, name, 1) for name in ("world_size", "accumulate"))
        micro_steps = _number(state, "step") * accumulate + _number(state, "micro_step")
        places = {key: _place(saved) for key, saved in state["keys"].items()}
        keys = frozenset(key for key in places if not state["keys"][key].get("removed"))
        offsets = tuple(int(word, 16) for word in state["offsets"].split())
        if len(offsets) != len(keys) - 1 or any(offset >> 64 for offset in offsets):
            raise ValueError(f"offsets is {state['offsets']!r}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StateError(f"the saved state is damaged: {cause}") from None
    shape = Shape(world_size, accumulate, global_batches)
    return Saved(shape, micro_steps, keys, offsets, places)


def weighed(state: Mapping[str, Any]) -> Mapping[str, float]:
    """The keys' mean tokens a batch, which a state has under `weigh="tokens"`."""
    means = state.get("weighed", {})
    if isinstance(means, Mapping) and all(
        isinstance(mean, float) and 0 < mean < NEVER for mean in means.values()
    ):
        return means
    raise StateError(f"the saved state is damaged: weighed is {means!r:.200}")


def first_datasets(state: Mapping[str, Any]) -> Mapping[str, str]:
    """What a state of the first release says of each key's samples."""
    datasets, weights = state.get("datasets"), state.get("weights")
    shares = weights if isinstance(weights, Mapping) else {}
    sound = shares and all(
        isinstance(share, Real) and 0 < float(share) <= 1 for share in shares.values()
    )
    # A distributed checkpoint loads only the keys that today's mixture has too.
    sound = sound and abs(sum(shares.values()) - 1) < 1e-9
    if not (sound and isinstance(datasets, Mapping) and datasets.keys() == shares.keys()):
        raise StateError(
            f"the saved state is damaged or lacks keys: it has {weights} of {datasets}"
        )
    return datasets


def load_phases(state: Mapping[str, Any], editions: Mapping[str, Edition]) -> Saved:
    """A state of the first release. It has a loader's phases, through which the keys are led."""
    weights = state["weights"]
    schedule = Schedule(weights, drawn_offsets(list(weights), state["seed"]))
    places = {key: Place(edition, edition) for key, edition in editions.items()}
    shape, slots, micro_steps = Shape(1, 1, None), 0, 0
    for phase in StateFormat(0, 0, {}).load(state).past:
        before, after = schedule.turns(slots), schedule.turns(slots := slots + phase.steps)
        for key, place in places.items():
            turns = after[key] - before[key]
            places[key] = place.cut_anew(phase.world_size).after_turns(turns, phase.world_size)
        micro_steps = -(-micro_steps // shape.accumulate) * phase.accumulate + phase.steps
        shape = Shape(phase.world_size, phase.accumulate, None)
    return Saved(shape, micro_steps, frozenset(weights), schedule.offsets(slots), places)


def go_on(
    saved: Saved, editions: Mapping[str, Edition], shape: Shape, seed: int, unchanged: bool
) -> tuple[Standing, int]:
    """The standing and the micro-steps from which keys of those editions go on in that shape.

    `unchanged` says that the weights and the samples are those that the state was saved with.
    """
    step, micro_step = divmod(saved.micro_steps, saved.shape.accumulate)
    places = dict(saved.places)
    if saved.shape.global_batches:
        # The places are those at the update's start. If it would differ now, it begins again.
        micro_step *= unchanged and shape == saved.shape
    elif shape != saved.shape:
        # An update that was cut short keeps its number.
        step, micro_step = step + bool(micro_step), 0
        width = 1 if shape.global_batches else shape.world_size
        places = {key: place.cut_anew(width) for key, place in places.items()}
    for key, edition in editions.items():
        places[key] = places[key].followed_by(edition) if key in places else Place(edition, edition)
    same_keys = saved.keys == editions.keys()
    offsets = saved.offsets if same_keys else drawn_offsets(list(editions), seed, step)
    micro_steps = step * shape.accumulate + micro_step
    return Standing(shape.slot(micro_steps), offsets, places), micro_steps


def _place(saved: Mapping[str, Any]) -> Place:
    extent = tuple(whole_number("an extent", shards, 0) for shards in saved["extent"])
    sizes = (_number(saved, name, 1) for name in ("plan", "pool_bytes", "batches"))
    edition = Edition(str(saved["samples"]), extent, *sizes)
    runs = tuple(Run(*map(int, word.split(":"))) for word in saved["taken"].split())
    place = Place(edition, edition, _number(saved, "epoch"), runs, _number(saved, "turns"))
    sound = all(0 < run.width <= LARGEST_UPDATE and run.dealt >= 0 for run in runs)
    if not (runs and sound and place.left > 0):
        raise ValueError(f"taken is {saved['taken']!r}, of {edition.batches} batches")
    return place


def _number(saved: Mapping[str, Any], name: str, lowest: int = 0) -> int:
    if (number := whole_number(name, saved[name], lowest)) >= NEVER:
        raise ValueError(f"{name} is {number}")
    return number
