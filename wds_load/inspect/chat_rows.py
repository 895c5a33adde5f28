"""A sample as the rows of chats that wds-build, TRL or LLaMA-Factory reads.

A row has the chat as the build read it, so without `--separator` and `--answer-wrapper`.

Only wds-build reads `"weight": 0`. TRL masks a row's `prompt`, so for TRL each learnt answer can be
the `completion` of a row of its own. Any other mask would be lost, and is refused.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any, Literal

from wds_load.errors import DatasetError
from wds_load.format.sample import Sample
from wds_load.layout.chats import chat_of, style_of, write_messages
from wds_load.layout.settings import THINK_END, THINK_START
from wds_load.layout.templates.renderer import Message
from wds_load.layout.turns import (
    Chat,
    Clip,
    Masked,
    SizedPart,
    SizedTurn,
    Slot,
    Thought,
    ToolCall,
    unmasked,
)

Row = dict[str, Any]
Form = Literal["weighted", "chats", "completions", "sharegpt"]

_SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
# As LLaMA-Factory's own converter joins the results of parallel calls.
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


def has_masked_answer(sample: Sample) -> bool:
    """Whether TRL needs the form `completions` for it."""
    return sample.kind == "trajectory" and any(map(_is_masked, chat_of(sample).turns))


def chat_rows(sample: Sample, form: Form, paths: Sequence[str]) -> Iterator[Row]:
    """The sample's rows. `paths` are those of its images' files, a pair's shared ones once."""
    chat = chat_of(sample)
    turns = chat.turns
    prompt_turns = len([*takewhile(lambda turn: not turn.trained, turns)])
    rejected = chat_of(sample.rejected) if sample.rejected else None
    rejected_turns = rejected.turns[prompt_turns:] if rejected else []
    all_turns = [*turns, *rejected_turns]
    if sample.kind != "prompt" and form != "weighted":
        # Every trainer masks a pair's prompt.
        _check_masks(sample, all_turns[prompt_turns:] if rejected else turns, form)
    if form == "sharegpt":
        row = _sharegpt_row(sample, turns, rejected_turns, prompt_turns)
        yield row | _media(all_turns, paths)
        return

    messages = _messages(sample, chat)
    options = {"tools": sample.tools, "chat_template_kwargs": sample.details.get("options")}
    options = {name: value for name, value in options.items() if value}
    if rejected:
        row = {"prompt": messages[:prompt_turns], "chosen": messages[prompt_turns:]}
        row["rejected"] = _messages(sample, rejected)[prompt_turns:]
    elif sample.kind == "prompt":
        # A build reads the reference from either name.
        name = "completion" if "answer" in sample.columns else "answer"
        row = {"prompt": messages, name: sample.answer}
    elif form == "completions":
        for number, turn in enumerate(turns):
            if turn.trained:
                row = {"prompt": messages[:number], "completion": [messages[number]]}
                yield row | options | _media(turns[: number + 1], paths)
        return
    else:
        row = {"messages": messages}
    yield row | options | _media(all_turns, paths)


def _is_masked(turn: SizedTurn) -> bool:
    return turn.role == "assistant" and (not turn.loss or Masked in map(type, turn.parts))


def _check_masks(sample: Sample, turns: Sequence[SizedTurn], form: Form) -> None:
    """Refuse a mask among those turns that the form's trainer would learn."""
    masked = [turn for turn in turns if _is_masked(turn)]
    only_whole_answers = not (sample.rejected or any(turn.loss for turn in masked))
    if masked and not (form == "completions" and only_whole_answers):
        raise DatasetError(
            f"sample {sample.sample_id} has an answer, or part of one, with no loss, which "
            f"{'LLaMA-Factory' if form == 'sharegpt' else 'TRL'} would learn. Leave it out with "
            "--task, --where or --subset, or keep the mask with --format "
            + ("chats, for TRL" if only_whole_answers else "weighted, for wds-build")
        )


def _media(turns: Sequence[SizedTurn], paths: Sequence[str]) -> Row:
    """The columns `images` and `videos` of those turns, whose files are the first of `paths`."""
    files = iter(paths)
    columns: Row = {}
    for part in (part for turn in turns for part in turn.parts):
        if isinstance(part, Slot):
            columns.setdefault("images", []).append(next(files))
        elif isinstance(part, Clip):
            columns.setdefault("videos", []).append([next(files) for _ in range(part.frames)])
    return columns


def _messages(sample: Sample, chat: Chat) -> list[Message]:
    """One of its chats as messages with masks, and with no files: those are in the columns."""
    style = replace(style_of(sample), separator="", answer_wrapper="{answer}")
    messages = write_messages(chat, style, _times_of)
    for message, turn in zip(messages, chat.turns, strict=True):
        has_late_thought = Thought in map(type, turn.parts[1:])
        if has_late_thought or Masked in map(type, turn.parts):
            # The usual keys cannot say where each part stands, nor which has loss.
            message.clear()
            message |= {"role": turn.role, "content": [*map(_typed_part, turn.parts)]}
        if not turn.loss and sample.kind != "prompt":
            message["weight"] = 0
    return messages


def _times_of(part: Slot | Clip) -> Message:
    return {"frame_times": part.times} if isinstance(part, Clip) and part.times else {}


def _typed_part(part: SizedPart) -> Message:
    said = unmasked(part)
    weight = {"weight": 0} if isinstance(part, Masked) else {}
    if isinstance(said, ToolCall):
        return {"type": "tool_call", **vars(said), **weight}
    if isinstance(said, Thought) and said.form == "field":
        return {"type": "thinking", "thinking": said.text, **weight}
    if isinstance(said, Slot):
        return {"type": "image"}
    return {"type": "text", "text": _text(said), **weight}


def _sharegpt_row(
    sample: Sample, turns: Sequence[SizedTurn], rejected: Sequence[SizedTurn], prompt_turns: int
) -> Row:
    """`rejected` are the turns that follow the prompt on a pair's other side."""
    messages = [*_sharegpt_messages(turns)]
    answers = [each["from"] in ("gpt", "function_call") for each in messages]
    answers = answers[1:] if turns[0].role == "system" else answers
    is_one_answer = not rejected or len(rejected) == len(turns) - prompt_turns == 1
    # It would skip such a row, with a warning.
    if answers != [False, True] * (len(answers) // 2) or not is_one_answer:
        raise DatasetError(
            "LLaMA-Factory takes questions and answers by turns, and one answer on each side of a "
            f"pair. Sample {sample.sample_id} is otherwise: leave it out, or use --format chats"
        )
    row: Row = {"conversations": messages}
    if rejected:
        row["chosen"] = messages.pop()
        (row["rejected"],) = _sharegpt_messages(rejected)
    return row | {"tools": json.dumps(sample.tools, ensure_ascii=False) if sample.tools else ""}


def _sharegpt_messages(turns: Sequence[SizedTurn]) -> Iterator[Message]:
    for role, run in groupby(turns, lambda turn: turn.role):
        said = [[unmasked(part) for part in turn.parts] for turn in run]
        texts = ["".join(map(_text, parts)) for parts in said]
        if role == "tool":
            yield {"from": _SPEAKERS[role], "value": _BETWEEN_RESULTS.join(texts)}
            continue
        for parts, text in zip(said, texts, strict=True):
            calls = [_function(part) for part in parts if isinstance(part, ToolCall)]
            spelt = json.dumps(calls, ensure_ascii=False)
            if calls:
                text = f"{text}<tool_call>{spelt}</tool_call>" if text else spelt
            yield {"from": "function_call" if calls else _SPEAKERS[role], "value": text}


def _function(call: ToolCall) -> Message:
    arguments = json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
    return {"name": call.name, "arguments": arguments}


def _text(part: object) -> str:
    """A part as it stands in a text. A call has no place there."""
    if isinstance(part, Thought) and part.form == "field":
        return f"{THINK_START}\n{part.text}\n{THINK_END}\n\n"
    if isinstance(part, Thought):
        return f"{THINK_START}{part.text}{THINK_END}"
    return part if isinstance(part, str) else {Slot: "<image>", Clip: "<video>"}.get(type(part), "")
