"""Write one HTML page, with plots and a gallery, to send to a colleague.

The page needs no network, and stays under 10 MB whatever the dataset's size.
"""

import argparse
import os
import random
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import numpy as np

from wds_load.codecs.decoding import Decoder
from wds_load.format.manifest import SPLITS, Manifest
from wds_load.format.progress import Reject
from wds_load.format.spans import Ints
from wds_load.index.dataset_files import read_commands, read_rejects
from wds_load.index.ids import equals_before
from wds_load.index.selection import Selection
from wds_load.index.statistics import first_place, stored_notices
from wds_load.inspect.rendering import choose_decoder
from wds_load.inspect.report.cards import (
    MAX_NAME,
    MAX_PAIRS,
    cards_of,
    embedded,
    pairs_of,
    render,
    shortened,
)
from wds_load.inspect.summary import column_text, summarise
from wds_load.inspect.target import (
    Inspected,
    add_decoder_flag,
    add_selection_flags,
    open_target,
    selection_flags,
    selection_text,
)
from wds_load.storage import open_parent
from wds_load.terminal import Answer, counted, emit, format_size, positive

EXAMPLES = ("report cot -o report.html", "report cot -o mazes.html --task Mazes --samples 200")

# Every list and text has a limit, and so the page has.
# The rest of 10 MB is for the page's own code, and each card's task number.
CONTENT_BYTES = 9_800_000
USUAL_GALLERY = 48
MAX_GALLERY = 1000
MAX_TASKS = 300
MAX_TEMPLATE_CHARACTERS = 50_000
MAX_COMMAND_CHARACTERS = 100_000
# Of rejects and of notices.
MAX_KINDS = 60
# Rejected rows are listed up to both of these. Past them, each kind still gets its examples.
MAX_REJECTS = 2000
MAX_REJECT_BYTES = 1_000_000
MAX_EXAMPLES = 3

_FIGURES = ("samples", "shards", "tokens", "images", "bytes", "lengths", "splits")
_SUMS = ("samples", "tokens", "text_targets", "visual_targets")

# A place in the source, and what was found there.
Example = tuple[str, str]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", "-o", required=True, metavar="FILE", help="a path or URL")
    add(
        "--samples",
        type=positive,
        metavar="N",
        help=f"how many the gallery shows, if they fit (default: {USUAL_GALLERY}, or one for each "
        "split of each task if that is more)",
    )
    add_decoder_flag(parser)
    add_selection_flags(parser)


def run(flags: argparse.Namespace) -> None:
    target = open_target(flags.dataset)
    decoder = choose_decoder(flags.decoder, target.manifest)
    selection = target.select(flags)
    content = _page_content(target, selection, flags, decoder)
    suffix = " (selection)" if content["selected"] else ""
    title = f"{content['name']}{suffix}: dataset report"
    page = render("page", title, content, more_scripts=("gallery", "plots")).encode()
    store, name = open_parent(flags.output)
    store.write(name, page)
    answer = {"file": store.describe(name), "bytes": len(page), "samples": len(content["gallery"])}
    emit(flags, answer, _lines)


def _lines(answer: Answer) -> Iterator[str]:
    shown = counted(answer["samples"], "sample")
    yield f"wrote {answer['file']}: {format_size(answer['bytes'])}, with {shown} in its gallery"


def _page_content(
    target: Inspected, selection: Selection, flags: argparse.Namespace, decoder: Decoder | None
) -> Answer:
    """All that the page shows, as the JSON that its script reads.

    Without `--samples`, the gallery has a card for each split of each task at least.
    """
    summary = summarise(target, selection, bins=32)
    layout = summary["layout"]
    about = {}
    if summary["vision"]:
        about = {"model": summary["model"], "images": summary["vision"]["encoder"]}
    if "template" in layout:
        about["template"] = str(layout["template"])
    # The last name alone: the page is for sending, and the rest of a path is nobody's business.
    place = target.url if "://" in target.url else os.path.abspath(target.url)
    sources = target.manifest.sources if target.manifest else ()
    content = {
        "name": shortened(place.rstrip("/").rpartition("/")[2]),
        **{key: summary[key] for key in (*_FIGURES, "text_loss_share", "visual_loss_share")},
        "about": {key: shortened(value) for key, value in about.items()},
        "truncated": summary["truncated"],
        "flags": selection_flags(flags),
        "selected": bool(selection_flags(flags)),
        "caveats": [*_caveats(target, summary, selection_text(flags))],
        "tasks": _tasks(summary),
        "task_count": len(summary["tasks"]),
        "columns": [
            (shortened(name), shortened(column_text(column)))
            for name, column in islice(summary["columns"].items(), MAX_PAIRS)
        ],
        "left_out": pairs_of(summary["left_out"]),
        "layout": pairs_of(layout),
        "templates": _templates(target.manifest),
        "command": _command(target),
        "sources": pairs_of({source.path: source.rows for source in sources}),
        "more_sources": len(sources[MAX_PAIRS:]),
        "settings": pairs_of({k: v for k, v in summary["settings"].items() if v is not None}),
        "rejects": _rejects(target, summary["rejects"]),
        "notices": _notices(summary),
    }
    count = min(flags.samples or max(USUAL_GALLERY, len(summary["groups"])), MAX_GALLERY)
    chosen = _gallery_rows(selection, count)
    catalog = target.catalog
    numbers = catalog.shard_tasks[catalog.shard_of(chosen)].tolist()
    content["filters"] = _filters(summary, {catalog.tasks[number]: number for number in numbers})
    room = CONTENT_BYTES - len(embedded(content))
    cards = cards_of(target.samples(chosen), len(chosen), room, decoder, target.vocabulary)
    gallery = [card | {"task_number": number} for card, number in zip(cards, numbers, strict=False)]
    return content | {"gallery": gallery}


def _caveats(target: Inspected, summary: Answer, flags: str) -> Iterator[str]:
    if flags:
        total = counted(len(target.catalog), "sample")
        yield f"This is a selection of {summary['samples']:,} of {total}: {shortened(flags)}"
    if units := summary["units"]:
        yield f"This build is unfinished: {units['done']:,} of {units['total']:,} units are done."
    if target.manifest is None:
        yield (
            "This shard came with no tokenizer: the text is the source row's, and the rest is "
            "shown as ids."
        )
    elif target.state == "tar":
        yield "This is one shard, and not its whole dataset."


def _tasks(summary: Answer) -> list[Answer]:
    """The sums of each of the largest tasks, and of all the others as one."""
    names = sorted(summary["tasks"], key=lambda task: -summary["tasks"][task])
    shown = names if len(names) <= MAX_TASKS else names[: MAX_TASKS - 1]
    numbers = {task: number for number, task in enumerate(shown)}
    labels = [*map(shortened, shown)]
    if len(shown) < len(names):
        labels.append(f"{len(names) - len(shown):,} other tasks")
    tasks: list[Answer] = [{"name": n, **dict.fromkeys((*_SUMS, *SPLITS), 0)} for n in labels]
    for group in summary["groups"]:
        task = tasks[numbers.get(group["task"], -1)]
        task[group["split"]] += group["samples"]
        for key in _SUMS:
            task[key] += group[key]
    return tasks


def _filters(summary: Answer, numbers: Mapping[str, int]) -> dict[int, Answer]:
    """By each of those tasks' numbers: its name for links and commands, and its splits' sizes."""
    filters: dict[int, Answer] = {}
    for task, number in numbers.items():
        # Names that are too long may be shortened alike.
        name = task if len(task) <= MAX_NAME else f"{shortened(task)} ({number})"
        filters[number] = {"task": name, "splits": {}}
    for group in summary["groups"]:
        if group["task"] in numbers:
            filters[numbers[group["task"]]]["splits"][group["split"]] = group["samples"]
    return filters


def _command(target: Inspected) -> str:
    """A shell command that builds the dataset again, as `NEW`. It is whole, or else empty."""
    commands = read_commands(target.store, target.manifest) if target.manifest else []
    text = " &&\n".join(shlex.join(["wds-build", *each.arguments]) for each in commands)
    return text if len(text) <= MAX_COMMAND_CHARACTERS else ""


def _templates(manifest: Manifest | None) -> list[tuple[str, str]]:
    template = manifest.chat_template if manifest else None
    if template is None:
        return []
    sources = {
        f"Jinja source ({template.digest})": template.source,
        "Jinja source for chats with tools": template.source_with_tools,
    }
    limit = MAX_TEMPLATE_CHARACTERS
    return [(name, shortened(text, limit, "\n\t")) for name, text in sources.items() if text]


def _rejects(target: Inspected, counts: Mapping[str, int]) -> Answer:
    """Each kind of reject, with its rows. Their list is read only as far as any can be shown."""
    rejects: Iterable[Reject] = ()
    if target.progress:
        rejects = target.progress.rejects
    elif target.manifest:
        rejects = read_rejects(target.store, target.manifest)
    examples: dict[str, list[Example]] = {}
    wanted = Counter({kind: min(count, MAX_EXAMPLES) for kind, count in counts.items()})
    room = MAX_REJECT_BYTES
    for number, reject in enumerate(rejects):
        fits = number < MAX_REJECTS and room > 0
        if not (fits or wanted):
            break
        if fits or wanted[reject.kind]:
            example = f"{reject.file}, row {reject.row}", reject.cause
            examples.setdefault(reject.kind, []).append(example)
            room -= len(embedded({"row": [*map(shortened, example)]}))
            wanted -= Counter([reject.kind])
    return _kinds(counts, examples)


def _notices(summary: Answer) -> Answer:
    """Each kind of notice, with the first place where it arose: a build records no other."""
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


def _gallery_rows(selection: Selection, count: int) -> Ints:
    """The rows that the gallery shows: a fixed random choice, for which no index is read.

    They are dealt in rounds, of one sample of each split of each task. A round starts with one of
    each split and goes on with one of each task, so that a short gallery is still varied.
    """
    shard_groups = selection.catalog.shard_groups
    groups = np.unique(shard_groups[selection.sizes > 0])
    tasks, splits = np.divmod(groups, len(SPLITS))
    groups = groups[np.lexsort((equals_before(tasks), equals_before(splits) > 0))][:count]
    chance = random.Random(0)
    hands = []
    for group in groups:
        shards = np.flatnonzero(shard_groups == group)
        ends = np.cumsum(selection.sizes[shards])
        drawn = np.array(chance.sample(range(ends[-1]), min(count, ends[-1])))
        # A number within the group becomes a place, by its distance from its shard's end.
        which = ends.searchsorted(drawn, "right")
        hands.append(selection.edges[shards[which] + 1] - (ends[which] - drawn))
    rounds = np.concatenate([np.arange(len(hand)) for hand in hands])
    return selection.rows_at(np.concatenate(hands)[np.argsort(rounds, kind="stable")[:count]])
