"""The table of row formats, and the choice of one from a file's columns."""

import re
from collections.abc import Collection, Sequence

from wds_build.rows.chat.conversation import CHAT
from wds_build.rows.columns import top_column
from wds_build.rows.interleaved import INTERLEAVED
from wds_build.rows.records import CAPTION, EDIT, TEXT, VIDEO
from wds_build.rows.row_format import RowFormat, spellings
from wds_build.rows.thinkmorph import THINKMORPH, THINKMORPH_TEXT
from wds_build.rows.zebra import ZEBRA_COT
from wds_load.errors import DatasetError

# The first that fits is taken.
FORMATS = {
    "thinkmorph": THINKMORPH,
    "thinkmorph-text": THINKMORPH_TEXT,
    "zebra-cot": ZEBRA_COT,
    "chat": CHAT,
    "interleaved": INTERLEAVED,
    "edit": EDIT,
    "video": VIDEO,
    "caption": CAPTION,
    "text": TEXT,
}
# Names that any format may be given by `--column`.
SHARED_COLUMNS = ("id", "pid")

_PROMPTS_NOTE = "For prompts that have no answer, add --prompts-only."
_ALIASES = {"zebra": "zebra-cot"}
# A file that has lost its reasoning images must not quietly become another dataset.
# Interleaved documents have Cauldron's columns, so `chat` tells them by each row's content.
_NEVER_GUESSED = ("thinkmorph-text", "interleaved")
_BOOKKEEPING = re.compile(r"(.*_)?(id|key|index|name|path|url|width|height|split|task)(__)?")


def format_name(text: str) -> str:
    """A key of `FORMATS`, or a user's `module:function`."""
    if ":" in text:
        return text
    name = text.lower().replace("_", "-")
    name = _ALIASES.get(name, name)
    if name not in FORMATS:
        raise DatasetError(
            f"--format {text}: choose {', '.join(FORMATS)}, or package.module:function"
        )
    return name


def choose_format(
    file: str,
    columns: Sequence[str],
    mapping: Sequence[tuple[str, str]],
    asked: str | None,
    prompts_only: bool = False,
    ignored: Collection[str] = (),
) -> RowFormat:
    """The format `asked`, or the first that fits the columns and would lose no media or text."""
    mapped = [name for name, _ in mapping]
    names = [column for column in columns if column not in dict(mapping).values()] + mapped
    candidates = [asked] if asked else [name for name in FORMATS if name not in _NEVER_GUESSED]
    notes = []
    for name in candidates:
        row_format = FORMATS[name]
        answer = ["answer"] if prompts_only and row_format is CHAT else []
        if not _has_columns(row_format, [*names, *answer]):
            continue
        unread = unread_columns(row_format, names)
        if unknown := [column for column in unread if column in mapped and not _open_ended(name)]:
            known = ", ".join(spellings(row_format))
            notes.append(f"--column {unknown[0]}: {name} has no such column, only {known}.")
        elif not asked and (
            lost := [c for c in _lost(row_format, names, unread) if c not in ignored]
        ):
            notes.append(f"{name} would leave out {_listed(lost)}: --format {name} accepts that.")
        else:
            return row_format
    shown = [asked] if asked else FORMATS
    raise DatasetError(
        "\n".join(
            [
                f"{file} is not in the format {asked}." if asked else f"{file} fits no row format.",
                f"Columns found: {_listed(columns)}",
                "Columns expected:",
                *(f"  {name}: {_expected(FORMATS[name])}" for name in shown),
                *notes,
                "Map a column with --column NAME=YOURS, or give --format package.module:function.",
                *(
                    [_PROMPTS_NOTE]
                    if _has_columns(CHAT, [*names, "answer"]) != _has_columns(CHAT, names)
                    else []
                ),
            ]
        )
    )


def guess_note(row_format: RowFormat, columns: Sequence[str], used: Collection[str]) -> str:
    """A warning, before the build starts, that a guessed format leaves columns unread."""
    taken = {top_column(path, columns) for path in used}
    unread = [name for name in unread_columns(row_format, columns) if name not in taken]
    if not unread or row_format in (THINKMORPH, ZEBRA_COT):
        return ""
    name = next(name for name, each in FORMATS.items() if each is row_format)
    return f"reading rows as {name}, without the columns {_listed(unread)}"


def _has_columns(row_format: RowFormat, names: Collection[str]) -> bool:
    present = _present(row_format, names)
    return any(present.issuperset(needed) for needed in row_format.needs)


def unread_columns(row_format: RowFormat, names: Collection[str]) -> list[str]:
    read = {*SHARED_COLUMNS, *(name for spelt in spellings(row_format).values() for name in spelt)}
    return [name for name in names if name not in read]


def _present(row_format: RowFormat, names: Collection[str]) -> set[str]:
    return {name for name, spelt in spellings(row_format).items() if any(s in names for s in spelt)}


def _open_ended(name: str) -> bool:
    """Whether the format may read any column. Zebra-CoT's text names those that it uses."""
    return FORMATS[name] is ZEBRA_COT


def _lost(row_format: RowFormat, names: Sequence[str], unread: list[str]) -> list[str]:
    if row_format in (CAPTION, VIDEO) and "caption" not in _present(row_format, names):
        # Any other column could be the caption, under a name that is not known here.
        return [name for name in unread if not _BOOKKEEPING.fullmatch(name.lower())]
    return [name for name in unread if row_format.telltale(name)]


def _expected(row_format: RowFormat) -> str:
    return "; or ".join(", ".join(needed) for needed in row_format.needs)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 60} more" if len(names) > 60 else ""
    return ", ".join(name[:100] for name in names[:60]) + more if names else "none"
