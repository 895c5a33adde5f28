"""A sampler's position as the plain JSON of `state_dict()`, for `Loader` and `Mixture` alike.

The keys' spelling is stored in users' checkpoints, so it differs here and there from the code's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from wds_load.errors import StateError
from wds_load.format import STATE_VERSION
from wds_load.format.manifest import check_version
from wds_load.index.selection import Selection
from wds_load.migrations import states as migrations
from wds_load.sampling.shuffle import ShuffleRule

if TYPE_CHECKING:
    from wds_load.sampling.keys import MixtureDatasets

T = TypeVar("T", "EpochProgress", "MixtureProgress")

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Positive = Annotated[int, Meta(ge=1, le=1 << 62)]


class EpochProgress(Struct, kw_only=True):
    """How far a `Loader` is. See `EpochPosition`, and `ranks.write_segments` for `segments`."""

    epoch: Count
    segments: str = field(name="taken")
    partition: Count = field(default=0, name="era")
    earlier_steps: Count = field(default=0, name="earlier")
    #: Each dataset's shards when the epoch began, and the first epoch that had those.
    shard_counts: list[Count] = field(name="shards")
    first_epoch: Count = field(default=0, name="since")
    #: Whether numbers of batches may be estimated, and are checked. Version 0.2 checked none.
    checks_estimates: bool = field(default=False, name="checked")


class KeyProgress(Struct, kw_only=True, omit_defaults=True):
    """How far one key of a `Mixture` is. See `KeySnapshot` and `KeyPosition`."""

    samples: str
    shard_counts: list[Count] = field(name="extent")
    order: Positive = field(name="plan")
    buffer_bytes: Positive = field(name="pool_bytes")
    #: The batches of an epoch or, if it has several partitions, of each.
    batches: Positive | list[Count]
    epoch: Count
    partition: Count = 0
    segments: str = field(name="taken")
    slots: Count = field(name="turns")
    removed: bool = False


class ScheduleProgress(Struct, kw_only=True):
    """The step, and each key's progress. It holds nothing of the weights that led there."""

    world_size: Positive
    accumulate: Positive
    step: Count
    micro_step: Count
    offsets: str
    keys: dict[str, KeyProgress]


class MixtureProgress(Struct, kw_only=True):
    """How far a `Mixture` is."""

    schedule: ScheduleProgress = field(name="standing")
    #: A hash of all that decides the batches, beside the progress.
    fingerprint: str = field(default="", name="stamp")
    #: Under `weigh="tokens"`, the keys' mean tokens a batch.
    batch_tokens: dict[str, Annotated[float, Meta(gt=0, lt=1e18)]] = field(
        default_factory=dict, name="weighed"
    )


@dataclass(frozen=True)
class State:
    """A state in today's form: what must match to go on from it, and how far it is.

    `values` has the settings by name, and the keys of its sampler's progress.
    """

    values: Mapping[str, Any]

    @classmethod
    def of(cls, settings: Mapping[str, Any], progress: EpochProgress | MixtureProgress) -> "State":
        return cls({**settings, **msgspec.to_builtins(progress)})

    @classmethod
    def for_loader(cls, saved: object, selection: Selection) -> "State":
        """A saved state of any release, for a loader of that selection."""
        return cls(migrations.upgrade_loader_state(_checked(saved), selection))

    @classmethod
    def for_mixture(cls, saved: object, datasets: "MixtureDatasets") -> "State":
        """A saved state of any release, for a mixture of those datasets."""
        return cls(migrations.upgrade_mixture_state(_checked(saved), datasets))

    def write(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **migrations.in_checkpoint_keys(self.values)}

    @property
    def rule(self) -> ShuffleRule:
        """The rule of the order that it names, or today's if that is none that is known."""
        return shuffle_rule(self.values.get("plan"))

    def differences(self, settings: Mapping[str, Any]) -> list[str]:
        """A phrase for each of those settings that it was saved with another value of."""
        return [
            f"{name} was {self.values.get(name)!r} and is now {value!r}"
            for name, value in settings.items()
            if self.values.get(name) != value
        ]

    def progress(self, kind: type[T]) -> T:
        try:
            return msgspec.convert(self.values, kind)
        except msgspec.ValidationError as error:
            raise damaged(str(error)) from None


def _checked(saved: object) -> Mapping[str, Any]:
    if not isinstance(saved, Mapping):
        raise StateError(f"a state is a mapping, not {type(saved).__name__}")
    check_version(saved.get("version"), STATE_VERSION, "the saved state")
    return saved


def shuffle_rules() -> list[ShuffleRule]:
    """Every rule that a saved run may be in, today's first."""
    return [ShuffleRule(), *migrations.EARLIER_RULES]


def shuffle_rule(version: object) -> ShuffleRule:
    return next((rule for rule in shuffle_rules() if rule.version == version), ShuffleRule())


def worker_mark(saved: Mapping[str, Any], worker: int) -> tuple[int, int, int]:
    """The `worker` entry of a state that a DataLoader worker loads: see `frameworks.workers`."""
    mark = migrations.worker_mark(saved, worker)
    try:
        return msgspec.convert(mark, tuple[int, int, int])
    except msgspec.ValidationError as error:
        raise damaged(f"worker is {mark!r:.200}: {error}") from None


def for_fingerprint(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as a fingerprint covers them: without the later ones that are not in use."""
    later = migrations.LATER_SETTINGS
    return {name: value for name, value in settings.items() if value or name not in later}


def damaged(cause: str) -> StateError:
    return StateError(f"the saved state is damaged: {cause}")
