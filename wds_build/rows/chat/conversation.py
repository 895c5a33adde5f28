"""The format `chat`: a row's columns to a conversation or a preference pair.

It reads the rows of TRL, LLaVA, ShareGPT, LLaMA-Factory, Cauldron and Alpaca, the tuning files of
OpenAI, Anthropic and Gemini, and sets of questions and answers.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from wds_build.readers.cells import as_text, excerpt
from wds_build.rows.chat.markers import ANY_MARKER, NUMBERED, to_turns
from wds_build.rows.chat.messages import (
    Message,
    as_bool,
    messages_from_json,
    read_messages,
    read_transcript,
    texts_of,
    unsupported_audio,
    with_line,
)
from wds_build.rows.chat.options import FIRST_OPTIONS, OPTION_COLUMNS, with_options
from wds_build.rows.chat.tools import in_order_of_calls, read_tools, with_spelt_calls
from wds_build.rows.columns import MEDIA_SETTINGS, Columns, RowFormat, is_media_column, written_out
from wds_build.rows.simple_formats import INTERLEAVED, is_interleaved
from wds_build.rows.tracking import first_value, from_json, items_of, peek, use_all
from wds_build.trajectory import BadRow, RejectKind, Trajectory
from wds_load.layout.turns import Thought, Turn, shared_length, unmasked

_PROMPT_COLUMNS = ("messages", "texts", "question", "instruction", "input", "context", "history")
_TEMPLATE_OPTIONS = ("enable_thinking", "reasoning_effort")
_FRAME_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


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
    prompt, answer = with_options(row, _with_context(row, prompt), answer)
    if answer and not rejected and row.has("thought"):
        answer[0] = replace(answer[0], parts=[Thought(row.text("thought")), *answer[0].parts])
    as_written = row.context.calls_as_text
    messages = with_spelt_calls(_with_system(row, prompt) + answer, as_written)
    rejected = with_spelt_calls(rejected, as_written)
    images, numbers = _image_cells(row, messages)
    turns = to_turns(
        messages + rejected, {"image": images, "video": _video_cells(row)}, numbers, row
    )
    is_unanswered = row.context.is_test and not answer and turns[-1].role == "user"
    return Trajectory(
        in_order_of_calls(turns[: len(messages)]),
        in_order_of_calls(turns[len(messages) :]),
        kind="prompt" if is_unanswered else "trajectory",
        tools=read_tools(row.get("tools"), messages),
        template_options=_template_options(row),
    )


CHAT = RowFormat(
    _convert,
    needs=(
        ("messages",),
        ("question", "answer"),
        ("question", "answers"),
        ("instruction", "answer"),
        ("input", "answer"),
        ("chosen", "rejected"),
        ("texts",),
        ("questions",),
    ),
    aliases={
        "messages": ("conversations", "conversation", "contents", "chat"),
        "questions": ("qa_pairs",),
        "question": ("prompt", "question", "query", "problem", "question_stem"),
        "answer": (
            *("completion", "response", "output", "solution", "answer", *FIRST_OPTIONS),
            *("answerKey", "answer_index", "answer_idx", "correct_choice_idx"),
        ),
        "answers": ("multiple_choice_answer",),
        "chosen": ("chosen_messages", "preferred_output"),
        "rejected": ("rejected_messages", "rejected_response", "non_preferred_output"),
        "images": ("image", "image_path", "file_name", "image_url", "decoded_image", "img"),
        "image_#": (),
        "videos": ("video", "video_path"),
        "audios": ("audio",),
        "system": ("system_prompt", "system_message", "system_instruction", "systemInstruction"),
        "input": (),
        "context": ("passage",),
        "thought": (),
        "history": (),
        "tools": ("functions",),
        "kto_tag": ("label",),
        **dict.fromkeys(("chat_template_kwargs", *_TEMPLATE_OPTIONS), ()),
        **OPTION_COLUMNS,
        **MEDIA_SETTINGS,
    },
    hides={
        "question": ("messages", "texts", "questions"),
        "instruction": ("messages", "texts", "questions", "question"),
        "texts": ("messages",),
        "answer": ("chosen", "rejected"),
    },
    is_content=lambda column: is_media_column(column) or column.lower() in ("choices", "options"),
)
_NEEDED = {name for needed in CHAT.needs for name in needed} - {"input"}
_OPTIONAL = [name for name in CHAT.spellings if name not in _NEEDED]


def optional_columns(columns: Iterable[str]) -> list[str]:
    """Those that a chat can do without, and that `--ignore` therefore keeps from being read."""
    found = CHAT.match(columns)
    return sorted({column for name in _OPTIONAL for column in found[name]})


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
    cell = row.get("system")
    if isinstance(cell, dict) and "parts" in cell:
        cell.get("role")  # Gemini ignores it too
        cell = cell["parts"]
    elif isinstance(cell, str) and isinstance(row.peek("messages"), str):
        cell = cell.removeprefix("SYSTEM: ")  # a transcript's speaker
    system = read_messages(cell, "system", "system")
    if not messages or messages[0].role != "system":
        return system + messages
    if system != messages[:1]:
        row.mark_unused("system")
    return messages


def _with_context(row: Columns, prompt: list[Message]) -> list[Message]:
    """Beside messages, a `context` may say anything, so only one that is mapped is written."""
    first = next((index for index, each in enumerate(prompt) if each.role == "user"), None)
    if first is None or not row.is_mapped("context"):
        return prompt
    context = written_out(row.get("context"), "context").strip()
    if context in "".join(text for message in prompt for text in texts_of(message)):
        return prompt
    return [*prompt[:first], with_line(prompt[first], context), *prompt[first + 1 :]]


def _template_options(row: Columns) -> dict[str, Any]:
    options = use_all(from_json(row.get("chat_template_kwargs"))) or {}
    if not isinstance(options, dict):
        raise BadRow(f"chat_template_kwargs holds {excerpt(options)}, not an object")
    for name in filter(row.has, _TEMPLATE_OPTIONS):
        truth = as_bool(row.get(name))
        options.setdefault(name, row.text(name) if truth is None else truth)
    return options


def _media_cells(row: Columns, column: str) -> list[Any]:
    return items_of(from_json(row.get(column)))


def _image_cells(row: Columns, messages: list[Message]) -> tuple[list[Any], list[int]]:
    """The row's images, and the number of each one's marker if the row gives them numbers."""
    cell = from_json(row.get("images"))
    if isinstance(cell, dict) and all(map(NUMBERED.fullmatch, cell)):
        # MiniCPM-V's object of markers and files.
        files = {int(NUMBERED.findall(key)[0]): cell[key] for key in sorted(cell) if cell[key]}
        return list(files.values()), list(files)
    columns = {} if cell else row.numbered("image_#")
    files = {number: row.get(column) for number, column in columns.items()}
    if files:
        # An image that only the explanation shows, as some of MMMU's are, may give the answer away.
        texts = "".join(text for message in messages for text in texts_of(message))
        explained = set(NUMBERED.findall(str(row.peek("explanation"))))
        for number in explained.difference(NUMBERED.findall(texts)):
            files.pop(int(number), None)
    return list(files.values()) or items_of(cell), list(files)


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
    needs_answer = not any(map(row.has, ("messages", "texts", "questions")))
    if not needs_answer and messages and messages[-1].role == "assistant":
        if not row.is_mapped("answer"):
            return messages[:-1], messages[-1:]
        messages.pop()
        needs_answer = True
    cell = row.get("answer")
    if cell is None and row.has("answers"):
        cell = _answer_among(row.get("answers"))
    if not cell and _is_unanswerable(row):
        cell = "unanswerable"
    answer = read_messages(cell, "answer", "assistant")
    if needs_answer and not answer and not (row.context.prompts_only or row.context.is_test):
        raise BadRow("the answer is empty", RejectKind.EMPTY_TEXT)
    if not messages:
        raise BadRow("the question is empty", RejectKind.EMPTY_TEXT)
    return messages, answer


def _is_unanswerable(row: Columns) -> bool:
    """Whether the row says, as those of SQuAD 2 do, that its context holds no answer."""
    spans = peek(row.tracked, "answers")
    has_no_spans = isinstance(spans, dict) and "answer_start" in spans and not row.context.is_test
    return row.has("context") and (has_no_spans or row.get("is_impossible") is True)


def _answer_among(cell: Any) -> Any:
    """Of several people's answers, the first that most gave. xLAM's are the calls of one answer."""
    items = items_of(from_json(cell))
    if items and all(isinstance(item, dict) and "arguments" in item for item in items):
        return [{"role": "assistant", "tool_calls": items}]
    # TriviaQA's test set has this for the answer that it withholds.
    counts = Counter(text for text in _answer_texts(cell) if text.strip() not in ("", "<unk>"))
    return max(counts, key=counts.__getitem__, default="")


def _answer_texts(cell: Any) -> list[str]:
    keys = ("answer", "text", "input_text")
    items = items_of(from_json(cell))
    cells = (first_value(item, keys) if isinstance(item, dict) else item for item in items)
    return [as_text(each, "an item of answers") for each in cells]


def _read_prompt(row: Columns) -> list[Message]:
    for column in ("messages", "texts"):
        if row.has(column):
            return read_messages(row.get(column), column)
    if row.has("questions"):
        exchanges = items_of(from_json(row.get("questions")))
        if not all(isinstance(item, dict) for item in exchanges):
            answers = _answer_texts(row.get("answers"))
            if len(answers) != len(exchanges):
                raise BadRow(f"the row has {len(exchanges)} questions and {len(answers)} answers")
            exchanges = [list(pair) for pair in zip(exchanges, answers, strict=True)]
        return read_messages(exchanges, "questions")
    question = read_messages(_question_cell(row), "question", "user")
    return read_messages(row.get("history"), "history") + question


def _question_cell(row: Columns) -> Any:
    """Messages, or one text of Alpaca's `instruction`, the question, `input` and `context`."""
    names = [name for name in ("question", "instruction", "input", "context") if row.has(name)]
    if not names:
        return None
    main, *others = names
    cell = messages_from_json(row.get(main))
    if isinstance(cell, list | dict):
        return cell
    text = as_text(cell, main)
    for name in others:
        more = written_out(row.get(name), row.own_name(name) or name).strip()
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
    transcripts = read_transcript(chosen), read_transcript(rejected)
    if all(transcripts):
        return transcripts
    shared = chosen[: shared_length(chosen, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n"))
    if cut <= 0:
        cause = f"the pair has no prompt, and {excerpt(chosen)} shares none"
        raise BadRow(cause, RejectKind.EMPTY_TEXT)
    asked: Message = Turn("user", [chosen[:cut]])
    return [asked, Turn("assistant", [chosen[cut:]])], [asked, Turn("assistant", [rejected[cut:]])]


def _without_loss(message: Message) -> Message:
    return replace(message, parts=[unmasked(part) for part in message.parts], loss=False)
