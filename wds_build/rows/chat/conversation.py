"""Conversations and preference pairs: TRL, LLaVA, ShareGPT, LLaMA-Factory, Cauldron and Alpaca."""

import re
from dataclasses import replace
from typing import Any

from wds_build.readers.cells import as_text, excerpt
from wds_build.rows.chat.markers import place_media
from wds_build.rows.chat.masks import truth
from wds_build.rows.chat.messages import Message, read_messages, spells_messages, unsupported_audio
from wds_build.rows.chat.options import OPTION_COLUMNS, with_options
from wds_build.rows.chat.placeholders import ANY_PLACEHOLDER
from wds_build.rows.chat.tools import read_tools
from wds_build.rows.columns import Columns, names_media
from wds_build.rows.interleaved import interleaved, is_interleaved
from wds_build.rows.lists import list_of_texts
from wds_build.rows.row_format import RowContext, RowFormat, spellings
from wds_build.rows.tracking import listed, parsed, peek
from wds_build.trajectory import BadRow, Trajectory
from wds_load.layout.prefix import shared_length
from wds_load.layout.turns import Turn, unmasked

# A column given by `--column` is read even beside those that would otherwise come first.
_OUTRANKS = {
    "question": ("messages", "texts"),
    "instruction": ("messages", "texts", "question"),
    "texts": ("messages",),
    "answer": ("chosen", "rejected"),
}
_PROMPT_COLUMNS = ("messages", "texts", "question", "instruction", "input", "history")
_TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def convert(row: Columns, context: RowContext) -> Trajectory:
    outranked = {name for given in context.mapped for name in _OUTRANKS.get(given, ())}
    row.hide(outranked - context.mapped)
    if not row.has("messages") and is_interleaved(row):
        return interleaved(row, context)
    if _listed(row, "audios"):
        raise unsupported_audio()
    # Only true agrees with what is built. False stays unused, which makes a bad row.
    label = row.get("kto_tag")
    if not (truth(label) if row.own_name("kto_tag") == "kto_tag" else label is True):
        row.put_back("kto_tag")
    rejected: list[Message] = []
    if row.has("chosen") or row.has("rejected"):
        prompt, answer, rejected = _pair(row)
        prompt = [_without_loss(message) for message in prompt]
    else:
        prompt, answer = _conversation(row, context)
    # A `prompt` beside the messages often only repeats a user's turn.
    if isinstance(asked := row.peek("question"), str) and _texts([Turn("user", [asked])]) <= _texts(
        [m for m in prompt if m.role == "user"]
    ):
        row.get("question")
    messages = _with_system(row, with_options(row, prompt, answer, context.typed)) + answer
    cells = {"image": _listed(row, "images"), "video": _videos(row)}
    cauldron = row.has("texts")
    turns = place_media(
        messages + rejected, cells, context.media, user_only=cauldron, trim=context.trim
    )
    return Trajectory(
        turns[: len(messages)], turns[len(messages) :], tools=read_tools(row.get("tools"))
    )


def _conversation(row: Columns, context: RowContext) -> tuple[list[Message], list[Message]]:
    """The prompt and its answer. An answer column replaces that of the messages only if mapped."""
    messages = _prompt(row)
    whole = row.has("messages") or row.has("texts")
    if whole and messages and messages[-1].role == "assistant":
        if "answer" not in context.mapped:
            return messages[:-1], messages[-1:]
        messages, whole = messages[:-1], False
    answer = read_messages(row.get("answer"), "answer", "assistant")
    if not (whole or answer or context.prompts_only):
        raise BadRow("the answer is empty", "empty text")
    if not messages:
        raise BadRow("the question is empty", "empty text")
    return messages, answer


def _prompt(row: Columns) -> list[Message]:
    for column in ("messages", "texts"):
        if row.has(column):
            return read_messages(row.get(column), column)
    asked = read_messages(_question(row), "question", "user")
    return read_messages(row.get("history"), "history") + asked


def _question(row: Columns) -> Any:
    """Messages, or one text of Alpaca's `instruction`, the question and Alpaca's `input`."""
    names = [name for name in ("question", "instruction", "input") if row.has(name)]
    if not names:
        return None
    main = spells_messages(row.get(names[0]))
    if isinstance(main, list | dict):
        return main
    text = as_text(main, names[0])
    for name in names[1:]:
        more = as_text(row.get(name), row.own_name(name) or name).strip()
        # A `prompt` column has often been made of the other two.
        if more and not (names[0] == "question" and _has_words(text, more)):
            text = f"{more}\n{text}" if name == "instruction" else f"{text.rstrip()}\n{more}"
    return text


def _has_words(text: str, words: str) -> bool:
    before, found, after = text.partition(words)
    return bool(found) and not (before[-1:].isalnum() or after[:1].isalnum())


def _with_system(row: Columns, messages: list[Message]) -> list[Message]:
    system = read_messages(row.get("system"), "system", "system")
    if not any(message.role == "system" for message in messages[:1]):
        return system + messages
    if system != messages[:1]:
        row.put_back("system")
    return messages


def _without_loss(message: Message) -> Message:
    return replace(message, parts=[*map(unmasked, message.parts)], loss=False)


def _pair(row: Columns) -> tuple[list[Message], list[Message], list[Message]]:
    """The prompt, and the two continuations, each of which starts with an assistant's turn."""
    prompt = _prompt(row)
    chosen, rejected = (read_messages(row.get(n), n, "assistant") for n in ("chosen", "rejected"))
    if rejected and not chosen and prompt and prompt[-1].role == "assistant":
        # ms-swift's form: the messages are the chosen side.
        fork = -1 if rejected[0].role == "assistant" else 0
        prompt, chosen = prompt[:fork], prompt[fork:]
    if not chosen or not rejected:
        raise BadRow(f"{'rejected' if chosen else 'chosen'} is empty", "empty text")
    texts = [spells_messages(row.get(name)) for name in ("chosen", "rejected")]
    if not prompt and all(isinstance(text, str) for text in texts):
        chosen, rejected = _from_whole_texts(*texts)
    if chosen[0].role != "assistant":
        # Each side has the prompt. A prompt column repeats it, or has turns that come before it.
        before = [message for message in prompt[:1] if message.role == "system" != chosen[0].role]
        shared = 0
        while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        if prompt and prompt[-1].role == "assistant" and prompt[len(before)] != chosen[0]:
            before = prompt
        if not _texts(prompt) <= _texts([*before, *chosen]):
            for name in _PROMPT_COLUMNS:
                row.put_back(name)
        prompt, chosen, rejected = before + chosen[:shared], chosen[shared:], rejected[shared:]
    elif prompt[-len(chosen) :] == chosen:
        prompt = prompt[: -len(chosen)]
    if not (prompt and chosen[0].trained and rejected[0].trained):
        raise BadRow("chosen and rejected do not continue one prompt with an assistant's turn each")
    return prompt, chosen, rejected


def _texts(messages: list[Message]) -> set[str]:
    """The messages' texts, without the markers and white space in which two copies may differ."""
    said = ("".join(p for p in message.parts if isinstance(p, str)) for message in messages)
    return {ANY_PLACEHOLDER.sub("", text).strip() for text in said}


def _from_whole_texts(chosen: str, rejected: str) -> tuple[list[Message], list[Message]]:
    """Split two texts that each hold the prompt: into HH-RLHF's turns, or after shared words."""
    if _TRANSCRIPT.match(chosen) and _TRANSCRIPT.match(rejected):
        return _transcript(chosen), _transcript(rejected)
    shared = chosen[: shared_length(chosen, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n"))
    if cut <= 0:
        raise BadRow(f"the pair has no prompt, and {excerpt(chosen)} shares none", "empty text")
    asked: Message = Turn("user", [chosen[:cut]])
    return [asked, Turn("assistant", [chosen[cut:]])], [asked, Turn("assistant", [rejected[cut:]])]


def _transcript(text: str) -> list[Message]:
    _, *pieces = _TRANSCRIPT.split(text)
    said = zip(pieces[::2], pieces[1::2], strict=True)
    return [Turn("user" if who == "Human" else "assistant", [words]) for who, words in said]


def _listed(row: Columns, column: str) -> list[Any]:
    return listed(parsed(list_of_texts(row.get(column))))


def _videos(row: Columns) -> list[Any]:
    """The row's video cells.

    A flat list of pictures is one video, as in LLaVA-Video and Qwen-VL.
    """
    cells = _listed(row, "videos")
    paths = (peek(cell, "path") if isinstance(cell, dict) else cell for cell in cells)
    pictures = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
    flat = cells and all(isinstance(p, str) and p.lower().endswith(pictures) for p in paths)
    return [cells] if flat else cells


CHAT = RowFormat(
    (
        ("messages",),
        ("question", "answer"),
        ("instruction", "answer"),
        ("chosen", "rejected"),
        ("texts",),
    ),
    convert,
    {
        "messages": ("conversations", "conversation"),
        "question": ("prompt", "question", "query", "problem"),
        "answer": ("completion", "response", "output", "solution", "answer"),
        "chosen": ("chosen_messages",),
        "rejected": ("rejected_messages", "rejected_response"),
        "images": ("image", "image_path", "file_name", "image_url"),
        "videos": ("video", "video_path"),
        "audios": ("audio",),
        "system": ("system_prompt",),
        "input": ("context",),
        "history": (),
        "tools": ("functions",),
        "kto_tag": ("label",),
        **OPTION_COLUMNS,
    },
    lambda column: names_media(column) or column.lower() in ("choices", "options"),
)
#: The columns that a chat can do without, and that `--ignore` therefore keeps from being read.
OPTIONAL_COLUMNS = frozenset(
    own
    for name, spelt in spellings(CHAT).items()
    if not any(name in needed for needed in CHAT.needs)
    for own in spelt
)
