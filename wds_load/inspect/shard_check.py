"""One shard against its sidecar, its dataset's record of it, and its own content."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wds_load.errors import DatasetError, MissingFileError
from wds_load.format import tar
from wds_load.format.index import Table, make_sidecar
from wds_load.format.manifest import Manifest, Shard
from wds_load.inspect.invariants import broken_invariants, rule_of
from wds_load.inspect.members import Gap, Walk
from wds_load.storage import Store

_HASHED_NAME = re.compile(r".*-([0-9a-f]{20})\.tar")


@dataclass(frozen=True)
class Fault:
    file: str
    problem: str
    sample_id: str | None = None


@dataclass
class Checked:
    """`table` is the sidecar made anew, and is there only if the tar's bytes seem right."""

    faults: list[Fault] = field(default_factory=list)
    samples: int = 0
    sha256: str = ""
    table: Table | None = None


def named_hash(path: str) -> str:
    """The start of the SHA-256 that a shard's name holds, unless it has been renamed."""
    match = _HASHED_NAME.fullmatch(path)
    return match[1] if match else ""


def check_tar(
    store: Store, path: str, listed: Table | None, shard: Shard | None, manifest: Manifest | None
) -> Checked:
    """`listed` is what the tar should hold, by which a sample with no header is still named."""
    try:
        size = store.size(path)
    except MissingFileError:
        return Checked([Fault(path, "it is missing")])
    expected, rule = _by_start(listed), rule_of(manifest)
    walk, entries, seen = Walk(store, path, size), [], set()
    damage: list[Fault] = []
    wrong: list[Fault] = []
    for member in walk:
        if isinstance(member, Gap):
            damage.append(Fault(path, member.problem))
            continue
        seen.add(member.sample_id)
        name, checksum = expected.pop(member.start, (member.sample_id, None))
        try:
            if listed is not None and checksum is None:
                raise DatasetError(f"it is at byte {member.start}, where the index lists nothing")
            if listed is not None and checksum != tar.member_checksum(member.whole):
                raise DatasetError(f"at byte {member.start}, it does not match its checksum")
            sample, entry = member.decode()
        except DatasetError as error:
            damage.append(Fault(path, str(error), name))
            continue
        entries.append(entry)
        wrong += (Fault(path, what, name) for what in broken_invariants(sample, manifest, rule))
        if shard and (sample.task, sample.split) != (shard.task, shard.split):
            wrong.append(Fault(path, "its task or split is not its shard's", name))
    damage += (Fault(path, f"it is lost from byte {at}", n) for at, (n, _) in expected.items())

    if listed is not None and seen and seen.isdisjoint(listed.sample_ids()):
        damage = [Fault(path, "it holds none of the samples that its index lists")]
    elif not seen and not damage:
        damage = [Fault(path, "it holds no sample")]
    digest = walk.digest.hexdigest()
    if shard and size != shard.tar.size:
        damage.insert(0, Fault(path, size_problem(size, shard.tar.size)))
    elif not digest.startswith(shard.tar.sha256 if shard else named_hash(path)):
        damage.insert(0, Fault(path, "it does not match its SHA-256"))
    table = None if damage else make_sidecar(entries)
    if shard and table is not None:
        totals = [len(table), *(int(table.column(n).sum()) for n in ("tokens", "positions"))]
        if totals != [shard.samples, shard.tokens, shard.positions]:
            wrong.append(Fault(path, "the dataset records other totals than it holds"))
    return Checked(damage + wrong, len(entries), digest, table)


def size_problem(size: int, expected: int) -> str:
    return f"it is {'cut or ' if size < expected else ''}replaced: {size} bytes, not {expected}"


def disagreements(path: str, stored: Table, true: Table) -> Iterator[Fault]:
    """Each sample of which an index says something other than the tar does."""
    if len(stored) != len(true):
        yield Fault(path, f"it lists {len(stored)} samples, and the tar holds {len(true)}")
        return

    def values(table: Table, name: str) -> Any:
        column = table.column(name)
        return np.array([table.files[i] for i in column], object) if name == "file" else column

    differs = {name: values(stored, name) != values(true, name) for name in stored.stored}
    # The users' columns go with the ids.
    for name in sorted({*stored.kept, *true.kept}) if "id" in stored.stored else ():
        # As text, since NaN does not equal itself and `True` equals 1.
        sides = (np.array([*map(repr, t.kept_values(name))], object) for t in (stored, true))
        differs[f"column {name!r}"] = np.not_equal(*sides)
    rows = np.flatnonzero(np.any(list(differs.values()), 0))
    for row, sample_id in zip(rows.tolist(), true.sample_ids(rows), strict=True):
        names = ", ".join(name for name in differs if differs[name][row])
        yield Fault(path, f"the index and the tar disagree on its {names}", sample_id)


def _by_start(listed: Table | None) -> dict[int, tuple[str, int | None]]:
    if listed is None:
        return {}
    sizes = tar.member_bytes(listed.column("size"))
    rows = zip(listed.sample_ids(), listed.column("checksum").tolist(), strict=True)
    return dict(zip((np.cumsum(sizes) - sizes).tolist(), rows, strict=True))
