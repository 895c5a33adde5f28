"""What a file's columns say about its rows: their format, and the published set that they are."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from wds_build.rows import simple_formats
from wds_build.rows.chat.conversation import CHAT
from wds_build.rows.columns import RowFormat, folded
from wds_load.errors import DatasetError

#: By the name that `--format` takes. A guess is the first that fits.
FORMATS = {
    "thinkmorph": simple_formats.THINKMORPH,
    "thinkmorph-text": simple_formats.THINKMORPH_TEXT,
    "zebra-cot": simple_formats.ZEBRA_COT,
    "chat": CHAT,
    "interleaved": simple_formats.INTERLEAVED,
    "edit": simple_formats.EDIT,
    "video": simple_formats.VIDEO,
    "caption": simple_formats.CAPTION,
    "text": simple_formats.TEXT,
    "ids": simple_formats.IDS,
}

_BOOKKEEPING = re.compile(r"(.*_|file)?(id|key|index|name|path|url|width|height|split|task)(__)?")
_MAX_LISTED = 60


def format_name(text: str) -> str:
    """`--format`'s value as a key of `FORMATS`, or as a user's `module:function`."""
    if ":" in text:
        return text
    name = text.lower().replace("_", "-")
    name = "zebra-cot" if name == "zebra" else name
    if name not in FORMATS:
        raise DatasetError(
            f"--format {text}: choose {', '.join(FORMATS)}, or package.module:function"
        )
    return name


def choose_format(
    file: str,
    columns: Sequence[str],
    mapping: Mapping[str, str],
    asked: str | None,
    prompts_only: bool,
    ignored: Collection[str],
) -> str:
    """The name `asked`, or that of the first format which fits and would lose no media or text.

    `mapping` is `--column`'s, and the columns `ignored` may be lost. If no format fits, it raises
    a `DatasetError` that says why.
    """
    names = [column for column in columns if column not in mapping.values()] + list(mapping)
    candidates = [asked] if asked else [name for name in FORMATS if FORMATS[name].guessable]
    near_misses = []
    for name in candidates:
        row_format = FORMATS[name]
        optional = ["answer"] if prompts_only and row_format is CHAT else []
        if not _has_needed_columns(row_format, names + optional):
            continue
        unknown = [column for column in _unread_columns(row_format, names) if column in mapping]
        lost = [column for column in _lost_content(row_format, names) if column not in ignored]
        if unknown and not row_format.reads_any_column:
            known = _listed(list(row_format.spellings))
            near_misses.append(f"--column {unknown[0]}: {name} has no such column, only {known}.")
        elif lost and not asked:
            near_misses.append(f"{name} would leave out {_listed(lost)}.")
        else:
            return name

    lines = [f"{file} is not in the format {asked}." if asked else f"{file} fits no row format."]
    lines += [f"Columns found: {_listed(columns)}", "Columns expected:"]
    for name in [asked] if asked else FORMATS:
        expected = "; or ".join(", ".join(needed) for needed in FORMATS[name].needs)
        lines.append(f"  {name}: {expected}")
    lines += near_misses
    lines.append("Map a column with --column NAME=YOURS, or give --format package.module:function.")
    if near_misses:
        lines.append("A column on which nothing depends can be left out with --ignore NAME.")
    if _has_needed_columns(CHAT, [*names, "answer"]) and not _has_needed_columns(CHAT, names):
        lines.append("For prompts that have no answer, add --prompts-only.")
    raise DatasetError("\n".join(lines))


def _unread_columns(row_format: RowFormat, columns: Collection[str]) -> list[str]:
    read = {"id", "pid"}.union(*row_format.match(columns).values())
    return [column for column in columns if column not in read]


def _has_needed_columns(row_format: RowFormat, columns: Collection[str]) -> bool:
    found = row_format.match(columns)
    return any(all(found[name] for name in needed) for needed in row_format.needs)


def _lost_content(row_format: RowFormat, columns: Sequence[str]) -> list[str]:
    """The columns that the format does not read, and that look like content."""
    unread = _unread_columns(row_format, columns)
    if "caption" in row_format.spellings and not row_format.match(columns)["caption"]:
        # Any other column could be the caption, under a name that is not known here.
        return [column for column in unread if not _BOOKKEEPING.fullmatch(column.lower())]
    return [column for column in unread if row_format.is_content(column)]


def _listed(names: Sequence[str]) -> str:
    if not names:
        return "none"
    shown = ", ".join(name[:100] for name in names[:_MAX_LISTED])
    more = len(names) - _MAX_LISTED
    return f"{shown} and {more} more" if more > 0 else shown


# Published sets


@dataclass(frozen=True)
class KnownSet:
    """What the names of a set's columns do not say. A file is of the set if it has all `columns`.

    Most sets need no entry. One does if a column that the answer depends on has a name of its own,
    or if it has prose or media that only comment on the row, which would otherwise stop the build.
    """

    columns: tuple[str, ...]
    #: Columns on which no answer depends. They are not read, whatever their names.
    notes: tuple[str, ...] = ()
    #: As `--column` would map them, for a name of `chat`'s that the file has no column for.
    reads: Mapping[str, str] = field(default_factory=dict)
    #: Whether an answer that is a number counts the options from 0.
    counts_from_0: bool = False
    #: A pattern that the file's location must have too, where the columns could be anybody's.
    location: str = ""


_MATHVISTA = {"context": "Unit: {unit}", "input": "Decimal places: {precision}"}

KNOWN_SETS = {
    # Questions about images
    "ScienceQA": KnownSet(
        ("choices", "answer", "hint"),
        ("lecture", "solution", "skill"),
        {"context": "hint"},
        counts_from_0=True,
    ),
    "MMBench": KnownSet(("a", "b", "answer", "hint"), ("comment",), {"context": "hint"}),
    "AI2D": KnownSet(("image", "question", "options", "answer"), counts_from_0=True),
    "A-OKVQA": KnownSet(("choices", "correct_choice_idx"), ("rationales",), counts_from_0=True),
    "MMMU": KnownSet(("options", "image_1"), ("explanation",)),
    "MathVista": KnownSet(("question", "query", "answer_type"), ("query", "metadata"), _MATHVISTA),
    "MathVista, with its images": KnownSet(("question", "decoded_image"), ("image",)),
    "ChartQA": KnownSet(("image", "query", "label"), reads={"answers": "label"}),
    "TextVQA": KnownSet(("question", "answers", "ocr_tokens"), ("ocr_tokens", "ocr_info")),
    "DocVQA": KnownSet(("question", "answers", "docid"), ("ocr_results",)),
    "GQA": KnownSet(
        ("question", "fullanswer"), ("fullanswer", "semantic", "semanticstr", "annotations")
    ),
    "GQA, beside its images": KnownSet(
        ("question", "fullanswer", "imageid"), reads={"images": "images/{imageId}.jpg"}
    ),
    "PixMo-CapQA": KnownSet(
        ("image_url", "question", "answer", "messages"), ("question", "answer")
    ),
    "CoSyn": KnownSet(("image", "qa_pairs"), ("qa_pairs.explanation", "data", "code")),
    "LLaVA-Pretrain": KnownSet(("image", "conversations", "blip_caption"), ("blip_caption",)),
    # Captions
    "COCO, as questions": KnownSet(("question", "answer", "coco_url"), reads={"answers": "answer"}),
    "PixMo-Cap": KnownSet(("caption", "transcripts"), ("transcripts",)),
    # Edits
    "InstructPix2Pix": KnownSet(
        ("edit_prompt", "edited_image"), ("original_prompt", "edited_prompt")
    ),
    "UltraEdit": KnownSet(
        ("source_image", "edit_prompt", "edited_image"),
        ("source_caption", "target_caption", "mask", "mask_image"),
    ),
    "MagicBrush": KnownSet(("source_img", "instruction", "target_img"), ("mask_img",)),
    "OmniEdit": KnownSet(("src_img", "edited_prompt_list"), ("sc_reasoning", "pq_reasoning")),
    "HQ-Edit": KnownSet(
        ("input_image", "edit", "output_image"), ("input", "output", "inverse_edit")
    ),
    # Text
    "Alpaca": KnownSet(("instruction", "input", "output", "text"), ("text",)),
    "UltraChat": KnownSet(("prompt", "prompt_id", "messages"), ("prompt",)),
    "MMLU": KnownSet(("question", "subject", "choices", "answer"), counts_from_0=True),
    "MMLU-Pro": KnownSet(("options", "answer", "answer_index"), ("cot_content",)),
    "MetaMathQA": KnownSet(("query", "response", "original_question"), ("original_question",)),
    "OpenR1-Math": KnownSet(
        ("messages", "solution", "generations"), ("solution", "answer", "generations")
    ),
    "SQuAD 2": KnownSet(("question", "is_impossible"), ("plausible_answers", "is_impossible")),
    "HotpotQA": KnownSet(("question", "context", "supporting_facts"), ("supporting_facts",)),
    "TriviaQA": KnownSet(
        ("question", "answer", "entity_pages", "search_results"),
        ("answer", "entity_pages", "search_results"),
        {"answers": "answer.value"},
    ),
    "NQ-open": KnownSet(("question", "answer"), reads={"answers": "answer"}, location="nq[-_]open"),
    "SciQ, without options": KnownSet(
        ("question", "correct_answer", "distractor3", "support"),
        ("distractor1", "distractor2", "distractor3"),
        {"answer": "correct_answer", "context": "support"},
    ),
    "MedMCQA": KnownSet(("opa", "cop"), ("exp",), {"answer": "cop"}, counts_from_0=True),
    "Magicoder": KnownSet(("problem", "solution", "seed", "raw_index"), ("seed",)),
    "Medical-o1": KnownSet(("question", "complex_cot"), reads={"thought": "complex_cot"}),
    "FLAN, Aya": KnownSet(("inputs", "targets"), reads={"question": "inputs", "answer": "targets"}),
    "verl": KnownSet(("prompt", "reward_model"), ("reward_model", "extra_info")),
    "OpenAI's pairs": KnownSet(
        ("input", "preferred_output"), reads={"messages": "input.messages", "tools": "input.tools"}
    ),
}


def known_set(columns: Collection[str], location: str) -> KnownSet:
    """All that the table says of a file with those columns, which it spells as the file does."""
    own = {folded(column): column for column in columns}
    found = [each for each in KNOWN_SETS.values() if own.keys() >= set(each.columns)]
    found = [each for each in found if re.search(each.location, location.lower())]
    notes = [own.get(note, note) for each in found for note in each.notes]
    reads = {name: own.get(path, path) for each in found for name, path in each.reads.items()}
    return KnownSet((), tuple(notes), reads, any(each.counts_from_0 for each in found))
