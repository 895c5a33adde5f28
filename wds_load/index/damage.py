"""Which samples are left out as they are read: those named in `skip=`, and damaged ones.

A sample is *damaged* if its bytes do not match their checksum. Leaving one out changes only the
batch that it was in, so the order, the steps and a saved state know nothing of it.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from wds_load.errors import DatasetError, UsageError, whole_number
from wds_load.format import tar
from wds_load.index.catalog import Catalog

POLICIES = ("raise", "skip")
DEFAULT_MAX_DAMAGED = 100


@dataclass(frozen=True)
class Damage:
    """A dataset's policy. `found` are the damaged samples that this process has left out."""

    on_damage: str = "raise"
    max_damaged: int = DEFAULT_MAX_DAMAGED
    skip: frozenset[str] = frozenset()
    found: set[str] = field(default_factory=set, compare=False)

    @staticmethod
    def of(
        catalog: Catalog,
        on_damage: str | None,
        max_damaged: int | None,
        skip: str | Iterable[str] | None,
        inherited: "Damage",
    ) -> "Damage":
        """Check a user's arguments. What they leave open is as in the dataset that is narrowed."""
        damage = replace(inherited, found=set()) if inherited is STRICT else inherited
        if on_damage is not None:
            if on_damage not in POLICIES:
                raise UsageError(f"on_damage is {on_damage!r}: choose from {', '.join(POLICIES)}")
            damage = replace(damage, on_damage=on_damage)
        if max_damaged is not None:
            if damage.on_damage != "skip":
                raise UsageError('max_damaged has no effect without on_damage="skip": add that')
            damage = replace(damage, max_damaged=whole_number("max_damaged", max_damaged, 0))
        if skip is not None:
            damage = replace(damage, skip=damage.skip | _known_ids(catalog, skip))
        return damage

    def leave_out(self, sample_id: str, fault: str) -> None:
        """Return if that damaged sample may be left out, and raise otherwise."""
        if sample_id in self.skip:
            return
        if self.on_damage != "skip":
            raise DatasetError(
                f"{fault}. `wds-inspect verify` lists all the damage, and `wds-build --repair` "
                f'mends it. To go on without it, pass on_damage="skip" or skip=["{sample_id}"] to '
                "the Dataset."
            )
        if sample_id in self.found:
            return
        if len(self.found) >= self.max_damaged:
            raise DatasetError(
                f"{fault}. That is one damaged sample more than max_damaged={self.max_damaged}: "
                "mend the dataset with `wds-build --repair`, or raise the limit."
            )
        self.found.add(sample_id)
        warnings.warn(f"{fault}. It is left out.", stacklevel=1)


#: Leaves nothing out.
STRICT = Damage()


def name_fault(catalog: Catalog, shard: int, start: int, cause: str) -> tuple[str, str]:
    """The id of the sample at that byte of a shard, and a sentence on its fault.

    Its own bytes cannot be trusted to say which it is, so the shard's sidecar is read.
    """
    fault = f"{catalog.describe(shard)} is altered or replaced: of the sample at byte {start}"
    try:
        sidecar = catalog.read_sidecar(shard)
    except DatasetError as error:
        raise type(error)(f"{fault}, {cause}. Its id is not known, since {error}") from None
    place = int(sidecar.column("offset").searchsorted(start + tar.BLOCK))
    (sample_id,) = sidecar.sample_ids(slice(place, place + 1))
    file, row = sidecar.files[sidecar.column("file")[place]], sidecar.column("row")[place]
    return sample_id, f"{fault}, {cause}. That is sample {sample_id}, from row {row} of {file}"


def _known_ids(catalog: Catalog, skip: str | Iterable[str]) -> frozenset[str]:
    ids = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if wrong := [given for given in ids if not isinstance(given, str)]:
        raise UsageError(f"skip holds {wrong[0]!r}: it takes sample ids, as in batch.sample_ids")
    if not ids:
        return frozenset()
    rows, matches = catalog.find(ids)
    if not matches.all():
        raise DatasetError(
            f"skip lists {ids[matches.argmin()]!r}, and the dataset has no sample with that id: "
            "give each dataset only its own ids"
        )
    # A format's own id is found by its hash, which is what a record holds.
    return frozenset(catalog.keys_of(np.unique(rows)).sample_ids())
