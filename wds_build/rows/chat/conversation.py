"""The format `chat`: a row's columns to a conversation or a preference pair.

It reads the rows of TRL, LLaVA, ShareGPT, LLaMA-Factory, Cauldron and Alpaca, and multiple-choice
questions, whose options are lettered and written after the question.
"""

import re
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from wds_build.readers.cells import as_text, excerpt
from wds_build.rows.chat.markers import ANY_MARKER, texts_of, to_turns
from wds_build.rows.chat.messages import (
    Message,
    as_bool,
    messages_from_json,
    read_messages,
    read_tools,
    unsupported_audio,
)
from wds_build.rows.columns import Columns, RowFormat, is_media_column
from wds_build.rows.simple_formats import INTERLEAVED, is_interleaved
from wds_build.rows.tracking import (
    first_value,
    from_json,
    from_printed_list,
    items_of,
    peek,
    use_all,
)
from wds_build.trajectory import BadRow, RejectKind, Trajectory
from wds_load.layout.turns import Turn, joined_texts, shared_length, unmasked

_PROMPT_COLUMNS = ("messages", "texts", "question", "instruction", "input", "history")
_HH_RLHF_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_FRAME_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
# Options may have a column for each letter: `{A}` is the letter, and `{n}` its number from 1.
_LETTERS = "ABCDEFGHIJ"
_LETTER_COLUMNS = (
    *("option_{a}", "option_{A}", "option{A}", "op{a}", "option_{n}", "option{n}"),
    *("choice_{a}", "choice_{A}", "choice{A}", "choice_{n}", "choice{n}", "answer_{a}"),
)


def _convert(row: Columns) -> Trajectory:
    if not row.has("messages") and is_interleaved(row):
        return INTERLEAVED.convert(row)
    if _media_cells(row, "audios"):
        raise unsupported_audio()
    _use_true_kto_label(row)
    rejected: list[Message] = []
    if row.has("chosen") or row.has("rejected"):
        prompt, answer, rejected = _read_pair(row)
        prompt = [_without_loss(message) for message in prompt]
    else:
        prompt, answer = _read_conversation(row)
    _use_repeated_question(row, prompt)
    prompt = _with_options(row, prompt, answer)
    messages = _with_system(row, prompt) + answer
    cells = {"image": _media_cells(row, "images"), "video": _video_cells(row)}
    turns = to_turns(messages + rejected, cells, row)
    tools = read_tools(row.get("tools"))
    return Trajectory(turns[: len(messages)], turns[len(messages) :], tools=tools)


CHAT = RowFormat(
    _convert,
    needs=(
        ("messages",),
        ("question", "answer"),
        ("instruction", "answer"),
        ("chosen", "rejected"),
        ("texts",),
    ),
    aliases={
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
        "options": ("choices", "answer_choices"),
        **{
            letter: tuple(name.format(A=letter, a=letter.lower(), n=n) for name in _LETTER_COLUMNS)
            for n, letter in enumerate(_LETTERS, 1)
        },
    },
    hides={
        "question": ("messages", "texts"),
        "instruction": ("messages", "texts", "question"),
        "texts": ("messages",),
        "answer": ("chosen", "rejected"),
    },
    is_content=lambda column: is_media_column(column) or column.lower() in ("choices", "options"),
)
#: The columns that a chat can do without, and that `--ignore` therefore keeps from being read.
OPTIONAL_COLUMNS = frozenset(
    spelling
    for name, spellings in CHAT.spellings.items()
    if not any(name in needed for needed in CHAT.needs)
    for spelling in spellings
)


def _use_true_kto_label(row: Columns) -> None:
    """Only a true label agrees with what is built. A false one stays unused, and is refused."""
    label = row.get("kto_tag")
    is_true = as_bool(label) if row.own_name("kto_tag") == "kto_tag" else label is True
    if not is_true:
        row.mark_unused("kto_tag")


def _use_repeated_question(row: Columns, prompt: list[Message]) -> None:
    """A `prompt` column beside the messages often only repeats a user's turn."""
    question = row.peek("question")
    if isinstance(question, str):
        asked = _bare_texts([message for message in prompt if message.role == "user"])
        if _bare_text(question) in asked:
            row.get("question")


def _bare_text(text: str) -> str:
    """The text without the markers and white space in which two copies of it may differ."""
    return ANY_MARKER.sub("", text).strip()


def _bare_texts(messages: list[Message]) -> set[str]:
    return {_bare_text("".join(texts_of(message))) for message in messages}


def _with_system(row: Columns, messages: list[Message]) -> list[Message]:
    system = read_messages(row.get("system"), "system", "system")
    if not messages or messages[0].role != "system":
        return system + messages
    if system != messages[:1]:
        row.mark_unused("system")
    return messages


def _media_cells(row: Columns, column: str) -> list[Any]:
    return items_of(from_json(from_printed_list(row.get(column))))


def _video_cells(row: Columns) -> list[Any]:
    """The row's videos. A flat list of pictures is one video, as in LLaVA-Video and Qwen-VL."""
    cells = _media_cells(row, "videos")
    paths = (peek(cell, "path") if isinstance(cell, dict) else cell for cell in cells)
    if cells and all(isinstance(p, str) and p.lower().endswith(_FRAME_ENDINGS) for p in paths):
        return [cells]
    return cells


# Conversations


def _read_conversation(row: Columns) -> tuple[list[Message], list[Message]]:
    """The prompt and its answer. An answer column replaces that of the messages only if mapped."""
    messages = _read_prompt(row)
    needs_answer = not (row.has("messages") or row.has("texts"))
    if not needs_answer and messages and messages[-1].role == "assistant":
        if not row.is_mapped("answer"):
            return messages[:-1], messages[-1:]
        messages.pop()
        needs_answer = True
    answer = read_messages(row.get("answer"), "answer", "assistant")
    if needs_answer and not answer and not row.context.prompts_only:
        raise BadRow("the answer is empty", RejectKind.EMPTY_TEXT)
    if not messages:
        raise BadRow("the question is empty", RejectKind.EMPTY_TEXT)
    return messages, answer


def _read_prompt(row: Columns) -> list[Message]:
    for column in ("messages", "texts"):
        if row.has(column):
            return read_messages(row.get(column), column)
    question = read_messages(_question_cell(row), "question", "user")
    return read_messages(row.get("history"), "history") + question


def _question_cell(row: Columns) -> Any:
    """Messages, or one text of Alpaca's `instruction`, the question and Alpaca's `input`."""
    names = [name for name in ("question", "instruction", "input") if row.has(name)]
    if not names:
        return None
    main, *others = names
    cell = messages_from_json(row.get(main))
    if isinstance(cell, list | dict):
        return cell
    text = as_text(cell, main)
    for name in others:
        more = as_text(row.get(name), row.own_name(name) or name).strip()
        # A `prompt` column has often been made of the other two.
        if not more or (main == "question" and _contains_words(text, more)):
            continue
        text = f"{more}\n{text}" if name == "instruction" else f"{text.rstrip()}\n{more}"
    return text


def _contains_words(text: str, words: str) -> bool:
    before, found, after = text.partition(words)
    return bool(found) and not (before[-1:].isalnum() or after[:1].isalnum())


# Preference pairs


def _read_pair(row: Columns) -> tuple[list[Message], list[Message], list[Message]]:
    """The prompt, chosen and rejected. Both of the last two start with an assistant's turn."""
    prompt = _read_prompt(row)
    chosen = read_messages(row.get("chosen"), "chosen", "assistant")
    rejected = read_messages(row.get("rejected"), "rejected", "assistant")
    if rejected and not chosen and prompt and prompt[-1].role == "assistant":
        # ms-swift's form: the messages are the chosen side.
        chosen_from = -1 if rejected[0].role == "assistant" else 0
        chosen = prompt[chosen_from:]
        prompt = prompt[:chosen_from]
    if not chosen or not rejected:
        raise BadRow(f"{'rejected' if chosen else 'chosen'} is empty", RejectKind.EMPTY_TEXT)
    cells = [messages_from_json(row.get(name)) for name in ("chosen", "rejected")]
    if not prompt and all(isinstance(cell, str) for cell in cells):
        chosen, rejected = _split_whole_texts(*cells)
    if chosen[0].role != "assistant":
        # Each side has its own copy of the prompt.
        shared = _count_shared_messages(chosen, rejected)
        prompt = _messages_before(chosen, prompt, row) + chosen[:shared]
        chosen = chosen[shared:]
        rejected = rejected[shared:]
    elif prompt[-len(chosen) :] == chosen:
        prompt = prompt[: -len(chosen)]
    if not (prompt and chosen[0].trained and rejected[0].trained):
        raise BadRow("chosen and rejected do not continue one prompt with an assistant's turn each")
    return prompt, chosen, rejected


def _count_shared_messages(chosen: list[Message], rejected: list[Message]) -> int:
    """How many first messages the two sides share. Each keeps at least its last."""
    most = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(most) if chosen[index] != rejected[index]), most)


def _messages_before(chosen: list[Message], prompt: list[Message], row: Columns) -> list[Message]:
    """What of a prompt column comes before a side that has the prompt itself.

    The column may repeat that prompt, add a system message, or hold earlier exchanges. If it says
    anything else, it counts as unused.
    """
    if not prompt:
        return []
    adds_system = prompt[0].role == "system" and chosen[0].role != "system"
    before = prompt[:1] if adds_system else []
    if prompt[-1].role == "assistant" and prompt[len(before)] != chosen[0]:
        before = prompt
    if not _bare_texts(prompt) <= _bare_texts(before + chosen):
        for name in _PROMPT_COLUMNS:
            row.mark_unused(name)
    return before


def _split_whole_texts(chosen: str, rejected: str) -> tuple[list[Message], list[Message]]:
    """Split two texts that each hold the prompt: into HH-RLHF's turns, or after shared words."""
    if _HH_RLHF_SPEAKER.match(chosen) and _HH_RLHF_SPEAKER.match(rejected):
        return _read_transcript(chosen), _read_transcript(rejected)
    shared = chosen[: shared_length(chosen, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n"))
    if cut <= 0:
        cause = f"the pair has no prompt, and {excerpt(chosen)} shares none"
        raise BadRow(cause, RejectKind.EMPTY_TEXT)
    asked: Message = Turn("user", [chosen[:cut]])
    return [asked, Turn("assistant", [chosen[cut:]])], [asked, Turn("assistant", [rejected[cut:]])]


def _read_transcript(text: str) -> list[Message]:
    _, *pieces = _HH_RLHF_SPEAKER.split(text)
    return [
        Turn("user" if speaker == "Human" else "assistant", [words])
        for speaker, words in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def _without_loss(message: Message) -> Message:
    return replace(message, parts=[unmasked(part) for part in message.parts], loss=False)


# Multiple-choice options


def _with_options(row: Columns, prompt: list[Message], answer: list[Message]) -> list[Message]:
    """The prompt, with the options after its last message unless it has them already."""
    options = _read_options(row) if prompt and prompt[-1].role == "user" else {}
    if not options:
        return prompt
    answer_text = "".join(text for message in answer for text in texts_of(message)).strip()
    may_be_a_number = not row.context.file.is_typed or isinstance(row.peek("answer"), int | float)
    _check_answer(answer_text, options, may_be_a_number)
    asked = "\n".join(text for each in prompt if each.role == "user" for text in texts_of(each))
    if all(_lists_option(asked, letter, text) for letter, text in options.items()):
        return prompt
    question = "".join(texts_of(prompt[-1]))
    if all(re.search(rf"(?m)^\(?{re.escape(letter)}[.):] ", question) for letter in options):
        raise BadRow(
            "the question has other options than the row's: --ignore their column to keep its own",
            RejectKind.ANSWER_OPTIONS,
        )
    lines = "\n".join(f"{letter}. {text}" for letter, text in options.items())
    parts = [*prompt[-1].parts, lines if question.endswith("\n") else f"\n{lines}"]
    return [*prompt[:-1], replace(prompt[-1], parts=joined_texts(parts))]


def _check_answer(answer: str, options: dict[str, str], may_be_a_number: bool) -> None:
    """Refuse an answer that could be an option's index, or is a letter that no option has."""
    is_an_options_text = answer in options.values()
    number = re.fullmatch(r"(-?\d{1,99})(\.0)?", answer)
    if number and answer not in options:
        could_be_index = may_be_a_number and 0 <= int(number[1]) <= len(options)
        if could_be_index or not is_an_options_text:
            raise BadRow(
                f"the answer {answer[:20]} is a number, which may count the options from 0 or "
                "from 1: give the letter or the option's text, with --column answer=YOURS or your "
                "own --format; or --ignore the columns that are not options",
                RejectKind.ANSWER_OPTIONS,
            )
    letter = re.fullmatch(r"\(?([A-Z])[.)]?", answer)
    if letter and letter[1] not in map(str.upper, options) and not is_an_options_text:
        cause = f"the answer {answer} is none of the options {', '.join(options)}"
        raise BadRow(cause, RejectKind.ANSWER_OPTIONS)


def _read_options(row: Columns) -> dict[str, str]:
    """The row's options by letter, without the empty ones."""
    if row.has("options"):
        options = _options_from_cell(row)
    elif ("A" in row or "B" in row) and sum(letter in row for letter in _LETTERS) > 1:
        options = {letter: row.text(letter) for letter in _LETTERS}
    else:
        return {}
    options = {letter: text for letter, text in options.items() if text}
    # Some rows have written the letters into all the options.
    unlettered = {
        letter: re.sub(rf"^\(?{re.escape(letter)}[.):]\s+", "", text)
        for letter, text in options.items()
    }
    return unlettered if all(unlettered[each] != options[each] for each in options) else options


def _options_from_cell(row: Columns) -> dict[str, str]:
    """From a list of texts, a list of `label` and `text` objects, or an object of letters."""
    cell = from_printed_list(from_json(row.get("options")))
    items = items_of(cell)
    if items and items[0] is cell:
        # A text, or an object of other keys, may be options of another kind, such as a sampler's.
        if not isinstance(cell, dict) or any(len(key) != 1 for key in cell):
            row.mark_unused("options")
            return {}
        return {letter: as_text(text, "an option") for letter, text in use_all(cell).items()}
    if len(items) > len(ascii_uppercase):
        cause = f"the row has {len(items)} options, more than there are letters"
        raise BadRow(cause, RejectKind.ANSWER_OPTIONS)
    options = {}
    for letter, item in zip(ascii_uppercase, items, strict=False):
        if isinstance(item, dict) and "text" in item:
            letter = as_text(first_value(item, ("label",)), "a label") or letter
            item = item["text"]
        if letter in options:
            cause = f"two options have the label {excerpt(letter)}"
            raise BadRow(cause, RejectKind.ANSWER_OPTIONS)
        options[letter] = as_text(item, "an option")
    return options


def _lists_option(question: str, letter: str, text: str) -> bool:
    """Whether the question already lists that option. `A. 10` is not taken for `A. 1`."""
    option = rf"{re.escape(letter)}[.):]\s*{re.escape(text.strip())}"
    end = r"[ \t]*($|[\r\n<]|[,;.?!](?!\d)|((or|and) )?\(?\w[.):](?!\d))"
    return re.search(option + end, question) is not None
