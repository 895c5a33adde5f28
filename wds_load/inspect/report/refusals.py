"""A build's rejects and notices, each kind with its count and some of its rows."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from wds_load.format.progress import Reject
from wds_load.format.typed_json import from_json, parse_json
from wds_load.index.statistics import first_place, stored_notices
from wds_load.inspect.output import Answer
from wds_load.inspect.report.document import shortened
from wds_load.inspect.target import Inspected
from wds_load.storage.reader import StoreFile

MAX_KINDS = 60
MAX_EXAMPLES = 3

# A place in the source, and what was found there.
Example = tuple[str, str]


def rejects_of(target: Inspected, counts: Mapping[str, int]) -> Answer:
    """The list of rejects is read only until each kind has its examples."""
    examples: dict[str, list[Example]] = {}
    wanted = Counter({kind: min(count, MAX_EXAMPLES) for kind, count in counts.items()})
    for reject in _stored_rejects(target):
        if wanted[reject.kind] > 0:
            place = f"{reject.file}, row {reject.row}"
            examples.setdefault(reject.kind, []).append((place, reject.cause))
            if not (wanted := wanted - Counter([reject.kind])):
                break
    return _kinds(counts, examples)


def notices_of(summary: Answer) -> Answer:
    """A build records the first place of each kind."""
    notices = stored_notices(summary)
    examples = {notice.kind: [(first_place(notice), notice.remedy)] for notice in notices}
    return _kinds({notice.kind: notice.count for notice in notices}, examples)


def _kinds(counts: Mapping[str, int], examples: Mapping[str, Iterable[Example]]) -> Answer:
    kinds = [
        {
            "kind": shortened(kind),
            "count": count,
            "examples": [[*map(shortened, example)] for example in examples.get(kind, ())],
        }
        for kind, count in Counter(counts).most_common(MAX_KINDS)
    ]
    return {"total": sum(counts.values()), "kinds": kinds, "more": len(counts) - len(kinds)}


def _stored_rejects(target: Inspected) -> Iterator[Reject]:
    if target.progress:
        yield from target.progress.rejects
    elif target.manifest and (file := target.manifest.rejects):
        name = target.store.describe(file.path)
        for line in io.BufferedReader(StoreFile(target.store, file.path, file.size), 1 << 20):
            yield from_json(Reject, parse_json(line, name), name)
