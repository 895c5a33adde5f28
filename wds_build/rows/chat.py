"""Conversations and preference pairs: TRL, LLaVA, ShareGPT, LLaMA-Factory, Cauldron and Alpaca."""

import os
import re
from dataclasses import replace
from typing import Any

from wds_build.containers.cells import Row, as_list, as_text, excerpt, is_empty
from wds_build.containers.json_text import embedded
from wds_build.rows.columns import names_media
from wds_build.rows.markers import place_media
from wds_build.rows.messages import (
    Message,
    read_messages,
    read_parts,
    spells_messages,
    structured,
    unsupported_audio,
)
from wds_build.rows.row_format import Context, RowFormat
from wds_build.rows.tools import read_tools
from wds_build.trajectory import BadRow, Trajectory
from wds_load.layout.turns import Turn

# A column given by `--column` is read even beside those that would otherwise come first.
_OUTRANKS = {
    "question": ("messages", "texts"),
    "instruction": ("messages", "texts", "question"),
    "texts": ("messages",),
    "answer": ("chosen", "rejected"),
}
_TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def convert(row: Row, context: Context) -> Trajectory:
    outranked = {name for given in context.mapped for name in _OUTRANKS.get(given, ())}
    row = {**row, **dict.fromkeys(outranked - context.mapped)}
    if _listed(row, "audios"):
        raise unsupported_audio()
    if row.get("kto_tag") is False:
        raise BadRow("the response is labelled undesirable, and would be trained on", "no response")
    rejected: list[Message] = []
    if is_empty(row.get("chosen")) and is_empty(row.get("rejected")):
        messages = _with_system(row, _conversation(row, context))
    else:
        prompt, chosen, rejected = _pair(row)
        prompt = [replace(message, loss=False) for message in _with_system(row, prompt)]
        messages = prompt + chosen
    cells = {"image": _listed(row, "images"), "video": _videos(row)}
    cauldron = not is_empty(row.get("texts"))
    turns = place_media(
        messages + rejected, cells, context.media, user_only=cauldron, trim=context.trim
    )
    return Trajectory(
        turns[: len(messages)], turns[len(messages) :], tools=read_tools(row.get("tools"))
    )


def _conversation(row: Row, context: Context) -> list[Message]:
    """Beside messages that end in a response, an answer column repeats it, unless it is mapped."""
    messages = _prompt(row)
    whole = not is_empty(row.get("messages")) or not is_empty(row.get("texts"))
    if whole and messages and messages[-1].role == "assistant":
        if "answer" not in context.mapped:
            return messages
        messages, whole = messages[:-1], False
    answer = read_messages(row.get("answer"), "answer", "assistant")
    if not (whole or answer or context.prompts_only):
        raise BadRow("the answer is empty", "empty text")
    if not messages:
        raise BadRow("the question is empty", "empty text")
    return messages + answer


def _prompt(row: Row) -> list[Message]:
    if not is_empty(row.get("messages")):
        return read_messages(row["messages"], "messages")
    if not is_empty(row.get("texts")):
        return _exchanges(row["texts"], "texts")
    question = row.get("instruction" if is_empty(row.get("question")) else "question")
    if isinstance(question := spells_messages(question), str):
        # Alpaca's `input` follows the instruction, unless a prompt was already made of both.
        more = as_text(row.get("input"), "input").strip()
        made = more in question and not is_empty(row.get("question"))
        question = question if made or not more else f"{question.rstrip()}\n{more}"
    asked = read_messages(question, "question", "user")
    return _exchanges(row.get("history"), "history") + asked


def _exchanges(cell: Any, column: str) -> list[Message]:
    messages: list[Message] = []
    for item in as_list(structured(cell, column)):
        if isinstance(item, list) and len(item) == 2:
            item = dict(zip(("user", "assistant"), item, strict=True))
        if isinstance(item, dict) and ("user" in item or "assistant" in item):
            messages += [Turn(r, read_parts(item.get(r), column)) for r in ("user", "assistant")]
        else:
            messages += read_messages([item], column)
    return messages


def _with_system(row: Row, messages: list[Message]) -> list[Message]:
    system = read_messages(row.get("system"), "system", "system")
    return messages if any(m.role == "system" for m in messages[:1]) else system + messages


def _pair(row: Row) -> tuple[list[Message], list[Message], list[Message]]:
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
        prompt, chosen, rejected = before + chosen[:shared], chosen[shared:], rejected[shared:]
    elif prompt[-len(chosen) :] == chosen:
        prompt = prompt[: -len(chosen)]
    if not (prompt and chosen[0].trained and rejected[0].trained):
        raise BadRow("chosen and rejected do not continue one prompt with an assistant's turn each")
    return prompt, chosen, rejected


def _from_whole_texts(chosen: str, rejected: str) -> tuple[list[Message], list[Message]]:
    """Two texts that each hold the prompt: HH-RLHF's transcripts, or else the words they share."""
    if _TRANSCRIPT.match(chosen) and _TRANSCRIPT.match(rejected):
        return _transcript(chosen), _transcript(rejected)
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (they are not paths)
    cut = max(shared.rfind(" "), shared.rfind("\n"))
    if cut <= 0:
        raise BadRow(f"the pair has no prompt, and {excerpt(chosen)} shares none", "empty text")
    asked: Message = Turn("user", [chosen[:cut]])
    return [asked, Turn("assistant", [chosen[cut:]])], [asked, Turn("assistant", [rejected[cut:]])]


def _transcript(text: str) -> list[Message]:
    _, *pieces = _TRANSCRIPT.split(text)
    said = zip(pieces[::2], pieces[1::2], strict=True)
    return [Turn("user" if who == "Human" else "assistant", [words]) for who, words in said]


def _listed(row: Row, column: str) -> list[Any]:
    return as_list(embedded(row.get(column), lambda item: True))


def _videos(row: Row) -> list[Any]:
    """A flat list of picture files is one video's frames, as LLaVA-Video and Qwen-VL write it."""
    cells = _listed(row, "videos")
    paths = (cell.get("path") if isinstance(cell, dict) else cell for cell in cells)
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
    },
    lambda column: names_media(column) or column.lower() in ("choices", "options"),
)
