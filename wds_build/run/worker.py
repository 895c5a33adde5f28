"""Building units: their rows through the pipeline, their shards, then their markers."""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

from wds_build.encoders import Encoder, Pixels
from wds_build.notices import NoticeCounter, is_ignored
from wds_build.output.shard_writer import PackedShard, ShardPacker
from wds_build.output.unit_output import UnitOutput
from wds_build.pipeline.ahead import ahead
from wds_build.pipeline.draft import Draft
from wds_build.pipeline.identity import ContentHash, row_hash
from wds_build.pipeline.pipeline import Boundary, Pipeline
from wds_build.readers.cells import Row
from wds_build.rows.plugin import FormatFailure
from wds_build.run.devices import choose_patch_budget, load_encoder, peak_gpu_bytes
from wds_build.run.existing import Base
from wds_build.run.job import Job
from wds_build.run.meter import Meter
from wds_build.run.units import ROW_COST, UnitReader
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.format.progress import BuildPlan, Marker, Reject, Timing, Unit
from wds_load.format.typed_json import dump_json
from wds_load.layout.runs import Tokenising
from wds_load.storage import FileInfo

# Rows are drafted together up to this many, and this many bytes of source.
_BATCH_ROWS, _BATCH_BYTES = 64, 4 << 20


@dataclass(frozen=True)
class _Refused:
    reject: Reject
    receipt: tuple[int, bytes]
    message: str


@dataclass(frozen=True)
class _UnitEnd(Boundary):
    unit: int
    stamp: str


def work(
    job: Job,
    base: Base,
    plan: BuildPlan,
    numbers: Iterable[int],
    *,
    name: str,
    device: str,
    workers: int,
    meter: Meter | None = None,
) -> None:
    """Build the numbered units in order, and skip any that another worker has finished."""

    def still_to_do() -> Iterator[tuple[int, Unit]]:
        for number in numbers:
            if not job.out.exists(plan.marker_path(number)):
                if base.is_replaced(job.out):
                    return
                yield number, plan.units[number]

    meter = meter or Meter(job.out, plan, ())
    load = partial(load_encoder, job, device, plan.settings.get("dtype"))
    encoder = _on_first_use(load) if job.source.may_give_codes else load()
    pipeline = Pipeline(job.drafter, encoder, workers, choose_patch_budget(job, device))
    output, started = UnitOutput(job.out, job.shard_size), time.monotonic()
    with closing(build_units(job, pipeline, still_to_do(), lambda _: meter.on_row())) as made:
        for item in made:
            if isinstance(item, PackedShard):
                output.add(item)
                continue
            marker, now = output.close(item, plan), time.monotonic()
            spent, peak = pipeline.clock.lap(), peak_gpu_bytes(device)
            timing = Timing(f"{name} on {device}", now - started, spent, peak)
            marker = replace(marker, fingerprint=plan.fingerprint, timing=timing)
            # Of two workers with one unit the first wins. The other's shards are swept at the end.
            job.out.swap(plan.marker_path(marker.unit), dump_json(marker), None)
            meter.on_unit(marker.unit)
            output, started = UnitOutput(job.out, job.shard_size), now


def _on_first_use(load: Callable[[], Encoder | None]) -> Encoder:
    """An encoder that loads on its first call, so never if every image comes as `Codes`."""
    loaded = cache(load)

    def encode(images: Sequence[Pixels]) -> Any:
        encoder = loaded()
        assert encoder is not None
        return encoder(images)

    return encode


def build_units(
    job: Job, pipeline: Pipeline, units: Iterable[tuple[int, Unit]], on_row: Callable[[str], None]
) -> Generator[PackedShard | Marker, None, None]:
    """Yield each unit's shards and then its marker, which does not list them yet. Store nothing.

    The next unit's rows are on their way while the caller stores this one's shards. `on_row` is
    called on another thread, with what is wrong with the row if anything is.
    """
    leaving = threading.Event()

    def steps() -> Iterator[list[Tokenising[Draft | _Refused]] | _UnitEnd]:
        reader = UnitReader(job.source)
        for number, unit in units:
            stamp, file = job.source.store.stamp(unit.file), reader.files[unit.file]
            rows = (_prepare(job, file, place, row) for place, row in reader.rows(unit))
            while batch := [*islice(rows, _batch_rows(unit))]:
                if leaving.is_set():
                    return
                yield batch
            yield _UnitEnd(number, stamp)

    def packed() -> Iterator[PackedShard | Marker]:
        packer, content = ShardPacker(job.shard_size), ContentHash()
        rejects: list[Reject] = []
        notices = NoticeCounter()
        with closing(pipeline.run(steps())) as results:
            for result in results:
                made: list[PackedShard | Marker] = []
                if isinstance(result, _UnitEnd):
                    marker = Marker(result.unit, "", (), (*rejects,), content.hex(), result.stamp)
                    made = [*packer.finish(), replace(marker, notices=notices.counts())]
                    content, rejects, notices = ContentHash(), [], NoticeCounter()
                elif isinstance(result, _Refused):
                    rejects.append(result.reject)
                    content.add(*result.receipt)
                    on_row(result.message)
                else:
                    draft, origin = result.draft, result.draft.origin
                    made += packer.add(result.sample)
                    content.add(*draft.receipt)
                    notices.add(notice.at(origin.file, origin.row) for notice in draft.notices)
                    on_row("")
                if made:
                    with pipeline.clock.timing("writing"):
                        yield from made

    with closing(ahead(packed(), 8)) as items:
        try:
            # Not `yield from`, which would wait for a whole shard before `leaving` is set.
            for item in items:  # noqa: UP028
                yield item
        finally:
            leaving.set()


def _batch_rows(unit: Unit) -> int:
    row_bytes = max(1, unit.cost // unit.rows - ROW_COST)
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))


def _prepare(
    job: Job, file: FileInfo, number: int, row: Row | BadRow
) -> Tokenising[Draft | _Refused]:
    source = job.source
    path, place = source.provenance(file, number, row)
    try:
        if isinstance(row, BadRow):
            raise row
        draft = yield from source.draft(file, number, row, job.splits, job.drafter)
        if not draft.notices:
            return draft
        notices = [n for n in draft.notices if not is_ignored(n.kind, source.settings.ignore)]
        if notices and job.strict:
            cause = f"--strict refuses its notice, {notices[0].kind}: {notices[0].remedy}"
            raise BadRow(cause, "notice under --strict")
        return replace(draft, notices=tuple(dict.fromkeys(notices)))
    except BadRow as error:
        message = ". ".join(filter(None, (f"{path}, row {place}: {error}", error.detail)))
        if job.skip_bad_rows:
            reject = Reject(path, place, str(error), error.kind)
            return _Refused(reject, (number, row_hash(row)), message)
        raise DatasetError(
            f"{message}\n"
            "To list bad rows and go on, add --on-error skip. To see them all first, --dry-run."
        ) from None
    except FormatFailure as error:
        raise DatasetError(f"{path}, row {place}: {error}") from error.__cause__
    except MemoryError:
        raise DatasetError(
            f"the machine ran out of memory at {path}, row {place}: "
            "run the command again with fewer --workers, or with more memory"
        ) from None
