"""The built-in row formats other than `chat`: each one's function, and then its columns."""

import re
from collections.abc import Iterable, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from wds_build.readers.cells import as_text, is_empty
from wds_build.readers.id_file import IdReader
from wds_build.rows.columns import MEDIA_SETTINGS, Columns, RowFormat, is_media_column, load_media
from wds_build.rows.normalise import integers
from wds_build.rows.tracking import first_key, from_json, items_of, peek, use_all
from wds_build.trajectory import BadRow, Ids, Image, MediaTurn, RejectKind, Trajectory
from wds_load.format.sample import IGNORE_INDEX
from wds_load.layout.turns import Thought, Turn

# ThinkMorph and Zebra-CoT: reasoning with images


def _thinkmorph(row: Columns) -> Trajectory:
    task = _thinkmorph_task(row)
    problem = row.image("problem_image_0")
    reasoning = row.image("reasoning_image_0")
    # The misspelling is the dataset's.
    before = Thought(_required_text(row, "resoning_thought_0"))
    after = Thought(_required_text(row, "resoning_thought_1"))
    prompt = Turn("user", (_required_text(row, "question") + "\n", problem))
    response = Turn("assistant", (before, reasoning, after, _required_text(row, "answer")))
    return Trajectory((prompt, response), task=task, pid=_required_text(row, "pid"))


def _thinkmorph_text(row: Columns) -> Trajectory:
    """Visual-OPSD's student, which sees the image before the question and reasons in words."""
    task = _thinkmorph_task(row)
    problem = row.image("problem_image_0")
    # Its own loader trims nothing.
    text = partial(_required_text, row, trim=False)
    prompt = Turn("user", (problem, text("question")))
    thought = Thought(text("full_text_only_thought"))
    response: MediaTurn = Turn("assistant", (thought, text("answer")))
    return Trajectory((prompt, response), task=task, pid=_required_text(row, "pid"))


def _thinkmorph_task(row: Columns) -> str | None:
    task = row.text("task").strip()
    of_folder = row.context.folder_task
    if of_folder and "task" in row and task != of_folder:
        raise BadRow(
            f"its task {task!r} is not the folder's, {of_folder!r} "
            "(--task-column task takes the rows' word for it)",
            RejectKind.WRONG_TASK,
        )
    return task or None


def _required_text(row: Columns, column: str, trim: bool = True) -> str:
    """A text that must be there. With `trim`, it loses its outer white space."""
    text = row.text(column)
    if not text.strip():
        raise BadRow(f"{column} is empty", RejectKind.EMPTY_TEXT)
    return text.strip() if trim else text


_PROBLEM = ("pid", "question", "answer", "problem_image_0")
_REASONING = ("resoning_thought_0", "reasoning_image_0", "resoning_thought_1")
THINKMORPH = RowFormat(
    _thinkmorph,
    needs=((*_PROBLEM, *_REASONING),),
    aliases={
        "task": (),
        "resoning_thought_0": ("reasoning_thought_0",),
        "resoning_thought_1": ("reasoning_thought_1",),
    },
    trims=True,
    redundant=("full_text_only_thought",),
    has_markers=False,
)
THINKMORPH_TEXT = RowFormat(
    _thinkmorph_text,
    needs=((*_PROBLEM, "full_text_only_thought"),),
    aliases={"task": ()},
    # A file that has lost its reasoning images must not quietly become another dataset.
    guessable=False,
    redundant=(*_REASONING, "reasoning_thought_0", "reasoning_thought_1"),
    has_markers=False,
)

_ZEBRA_TRACE = "Text Reasoning Trace"
_ZEBRA_IMAGE = re.compile(r"<image_start>\[([^\[\]]{1,200})\]<image_end>")
_ZEBRA_THOUGHT = re.compile(r"THOUGHT\s*\d+:\s*")


def _zebra_cot(row: Columns) -> Trajectory:
    def with_images(text: str) -> list[str | Image]:
        # `split` gives texts and the names of columns alternately.
        pieces = _ZEBRA_IMAGE.split(text)
        return [row.image(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    prompt = with_images(_required_text(row, "Question"))
    response: list[str | Thought | Image] = []
    for part in with_images(row.text(_ZEBRA_TRACE)):
        response += map(Thought, _ZEBRA_THOUGHT.split(part)) if isinstance(part, str) else [part]
    response += with_images(_required_text(row, "Final Answer"))
    return Trajectory((Turn("user", prompt), Turn("assistant", response)))


ZEBRA_COT = RowFormat(
    _zebra_cot,
    needs=(("Question", _ZEBRA_TRACE, "Final Answer"),),
    reads_any_column=True,
    trims=True,
    # A picture that the trace does not place is no part of it.
    redundant=frozenset(f"reasoning_image_{number}" for number in range(100)),
)


# Interleaved documents, as OBELICS and MINT-1T have them: parallel lists of texts and images


def is_interleaved(row: Columns) -> bool:
    """Whether `texts` lists plain texts, where Cauldron's lists exchanges."""
    texts = from_json(row.peek("texts"))
    if not (isinstance(texts, list) and texts and "images" in row):
        return False
    return None in texts or not all(isinstance(from_json(text), dict | list) for text in texts)


def _interleaved(row: Columns) -> Trajectory:
    texts = items_of(from_json(row.get("texts")))
    images = items_of(from_json(row.get("images"))) or [None] * len(texts)
    if len(texts) != len(images):
        raise BadRow(
            f"texts has {len(texts)} items and images {len(images)}: in an interleaved document "
            "each list has a null wherever the other has a value"
        )
    parts: list[str | Image] = []
    for index, (cell, image) in enumerate(zip(texts, images, strict=True)):
        text = as_text(cell, f"texts[{index}]")
        if text and not is_empty(image):
            raise BadRow(f"texts and images both have a value at {index}, so they have no order")
        if not is_empty(image):
            parts.append(row.context.media.image(image, f"images[{index}]"))
        elif text:
            last = parts[-1] if parts else None
            run_together = isinstance(last, str) and not (last[-1].isspace() or text[0].isspace())
            parts.append(f"\n{text}" if run_together else text)
    role = "assistant" if row.context.generate_images else "user"
    return Trajectory([Turn(role, parts)], kind="document")


# Cauldron's chats have the same columns, so `chat` is guessed, and tells them apart row by row.
INTERLEAVED = RowFormat(
    _interleaved, needs=(("texts", "images"),), is_content=is_media_column, guessable=False
)


# Records, from which views make examples: edits, captioned videos and images, and texts


def _edit(row: Columns) -> Trajectory:
    """An image edit. BAGEL's rows list source and target, and several wordings for each step."""
    cells = {name: row.get(name) for name in ("source", "target")}
    if not (row.has("source") or row.has("target")) and row.has("image_list"):
        images = items_of(from_json(row.get("image_list")))
        if len(images) != 2:
            raise BadRow(
                f"image_list has {len(images)} images, and an edit has two: choose them with "
                "--column source=image_list.0 --column target=image_list.1 "
                "--column instruction=instruction_list.0"
            )
        cells = {"image_list[0]": images[0], "image_list[1]": images[1]}
    steps = items_of(row.get("instruction"))
    wordings = _texts_in(steps[0] if len(steps) == 1 else steps, "instruction")
    if not wordings:
        raise BadRow("instruction is empty", RejectKind.EMPTY_TEXT)
    source, target = (row.context.media.image(cell, name) for name, cell in cells.items())
    turns = (Turn("user", (source, wordings[0])), Turn("assistant", (target,)))
    return Trajectory(turns, kind="edit", captions=wordings)


def _captioned(kind: str, media_kind: str, row: Columns) -> Trajectory:
    media = load_media(row, media_kind, row.get(media_kind), media_kind, {})
    captions = _captions(row)
    turns: list[MediaTurn] = [Turn("user", (media,))]
    if captions:
        turns.append(Turn("assistant", captions[:1]))
    return Trajectory(turns, kind=kind, captions=captions)


def _captions(row: Columns) -> tuple[str, ...]:
    """A row's captions. An object holds them by style; JSON text in `caption` stays a caption."""
    column = row.own_name("caption") or "caption"
    numbered = row.numbered("caption").values()
    cell = [row.get(each) for each in numbered] if column in numbered else row.get("caption")
    if column.lower() in ("captions", "sentences"):
        cell = from_json(cell, lambda item: isinstance(item, dict))
    if isinstance(cell, list):
        cell = [_caption_in(item) for item in cell]
    elif isinstance(cell, dict):
        if key := first_key(cell, _CAPTION_KEYS):
            cell = cell[key]
        else:
            styles = [key for key in cell if not isinstance(peek(cell, key), int | float)]
            cell = [use_all(cell[style]) for style in styles]
    return _texts_in(cell, column)


def _caption_in(item: Any) -> Any:
    key = first_key(item, _CAPTION_KEYS) if isinstance(item, dict) else None
    return item[key] if key else item


def _texts_in(cell: Any, column: str) -> tuple[str, ...]:
    """The texts of a cell that holds one or a list of them, without those that are blank."""
    items = items_of(from_json(cell, lambda item: isinstance(item, str)))
    texts = (as_text(item, column) for item in items)
    return tuple(text for text in texts if text.strip())


def _text(row: Columns) -> Trajectory:
    text = row.text("text")
    if not text.strip():
        raise BadRow("text is empty", RejectKind.EMPTY_TEXT)
    return Trajectory((Turn("user", (text,)),), kind="text")


# Beside one of these, a text is part of a conversation or a pair, and not all that the row says.
_CHAT_COLUMN = re.compile(
    "questions?|query|instruction|answers?|response|completion|output|solution|chosen|rejected"
    "|messages|conversations"
)
_CAPTION_NAMES = (
    *("captions", "text", "txt", "prompt", "description"),
    *("sentences", "sentences_raw", "caption_#"),
)
_CAPTION_KEYS = ("text", "caption", "raw")


def _is_media_or_chat(column: str) -> bool:
    return is_media_column(column) or _CHAT_COLUMN.fullmatch(column.lower()) is not None


EDIT = RowFormat(
    _edit,
    needs=(("source", "instruction", "target"), ("image_list", "instruction")),
    aliases={
        # `source` alone often says where a row came from, so the plainer names are tried first.
        "source": (
            *("source_image", "input_image", "original_image", "source_img", "src_img"),
            *("input_images", "source", "image"),
        ),
        "instruction": (
            *("edit_instruction", "edit_prompt", "edit", "prompt"),
            *("instruction_list", "edited_prompt_list"),
        ),
        "target": (
            *("target_image", "edited_image", "output_image", "target_img", "edited_img"),
            *("output_images", "target"),
        ),
    },
    is_content=is_media_column,
)
VIDEO = RowFormat(
    partial(_captioned, "video", "video"),
    needs=(("video", "caption"), ("video",)),
    aliases={
        "video": ("frames", "mp4", "video_path", "video_url"),
        "caption": _CAPTION_NAMES,
        **MEDIA_SETTINGS,
    },
    is_content=_is_media_or_chat,
)
CAPTION = RowFormat(
    partial(_captioned, "caption", "image"),
    needs=(("image", "caption"), ("image",)),
    aliases={
        "image": ("img", "jpg", "png", "image_path", "file_name", "filename", "image_url"),
        "caption": _CAPTION_NAMES,
        **MEDIA_SETTINGS,
    },
    is_content=_is_media_or_chat,
)
TEXT = RowFormat(
    _text,
    needs=(("text",),),
    aliases={"text": ("content", "document")},
    is_content=_is_media_or_chat,
)


# Token ids, as `datasets.map(tokenizer)` and `IdReader` give them

# Shorter rows may be equally long by chance.
_SHORTEST_CUT = 32


def _ids(row: Columns) -> Trajectory:
    ids, labels = _unpadded_ids(row)
    context = row.context
    is_whole = isinstance(context.file, IdReader) or len(ids) != context.of_first_rows(_cut_length)
    # An end token after a text that goes on would teach a stop.
    if labels is None and not is_whole:
        labels = ids
    return Trajectory((Turn("user", (Ids(ids, labels),)),), kind="text")


def _unpadded_ids(row: Columns) -> tuple[Any, Any]:
    """A row's ids, and its labels if it has those or a mask of the loss."""
    ids = integers(from_json(row.get("input_ids")), "input_ids")

    def for_each_id(name: str) -> Any:
        # One label for a whole row is a class.
        if not row.has(name) or not isinstance(from_json(row.peek(name)), Sized):
            return None
        return integers(from_json(row.get(name)), name, len(ids))

    labels = for_each_id("labels")
    if (has_loss := for_each_id("loss_mask")) is not None:
        labels = np.where(has_loss, ids if labels is None else labels, IGNORE_INDEX)
    is_token = for_each_id("attention_mask")
    kept = slice(None) if is_token is None else is_token > 0
    return ids[kept], None if labels is None else labels[kept]


def _cut_length(rows: Iterable[Columns]) -> int | None:
    """The length of the longest rows of ids if several have it, as blocks and truncated rows do."""
    lengths = []
    for row in rows:
        with suppress(BadRow):
            lengths.append(len(_unpadded_ids(row)[0]))
    longest = max(lengths, default=0)
    return longest if longest >= _SHORTEST_CUT and lengths.count(longest) > 1 else None


IDS = RowFormat(
    _ids,
    needs=(("input_ids",),),
    aliases={
        "input_ids": ("token_ids",),
        "labels": (),
        "attention_mask": (),
        "loss_mask": ("completion_mask", "assistant_masks"),
    },
    is_content=is_media_column,
    redundant=("token_type_ids", "special_tokens_mask", "length"),
)
