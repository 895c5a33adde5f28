"""Multiple-choice questions: their options are lettered and written after the question, and an
answer that counts them becomes its letter."""

import re
from collections.abc import Iterable
from dataclasses import replace
from string import ascii_uppercase

from wds_build.readers.cells import as_text, excerpt
from wds_build.rows.chat.messages import Message, texts_of, with_line
from wds_build.rows.columns import Columns, Spellings
from wds_build.rows.tracking import first_value, from_json, items_of, use_all
from wds_build.trajectory import BadRow, RejectKind

_LETTERS = "ABCDEFGHIJ"
# Options may have a column for each letter: `{a}` is the letter, and `{n}` its number from 1.
_LETTER_COLUMNS = (
    *("option_{a}", "option{a}", "op{a}", "option_{n}", "option{n}"),
    *("choice_{a}", "choice{a}", "choice_{n}", "choice{n}", "answer_{a}"),
)
OPTION_COLUMNS: Spellings = {
    "options": ("choices", "answer_choices"),
    **{
        letter: tuple(name.format(a=letter.lower(), n=n) for name in _LETTER_COLUMNS)
        for n, letter in enumerate(_LETTERS, 1)
    },
}
#: Names of the answer's column that say where its numbers start.
FIRST_OPTIONS = {"answer_from_0": 0, "answer_from_1": 1}
_NUMBER = re.compile(r"(-?\d{1,99})(\.0)?")
_LETTER = re.compile(r"\(?([A-Z])[.)]?")


def with_options(
    row: Columns, prompt: list[Message], answer: list[Message]
) -> tuple[list[Message], list[Message]]:
    """The prompt, with the options after its last message unless it has them, and the answer."""
    options = _read_options(row) if prompt and prompt[-1].role == "user" else {}
    if not options:
        return prompt, answer
    answer_text = "".join(text for message in answer for text in texts_of(message)).strip()
    if letter := _letter_meant(row, answer_text, options):
        answer = [replace(answer[0], parts=[letter])]
    asked = "\n".join(text for each in prompt if each.role == "user" for text in texts_of(each))
    if all(_lists_option(asked, letter, text) for letter, text in options.items()):
        return prompt, answer
    question = "".join(texts_of(prompt[-1]))
    if all(re.search(rf"(?m)^\(?{re.escape(letter)}[.):] ", question) for letter in options):
        raise BadRow(
            "the question has other options than the row's: --ignore their column to keep its own",
            RejectKind.ANSWER_OPTIONS,
        )
    lines = "\n".join(f"{letter}. {text}" for letter, text in options.items())
    return [*prompt[:-1], with_line(prompt[-1], lines)], answer


def _first_option(rows: Iterable[Columns]) -> int | None:
    """The number from which those rows' answers count their options. `None` if they do not show it.

    Where both would fit, only a known set's count from 0.
    """
    possible = {0, 1}
    may_be_texts = True
    usually_0 = False
    for row in rows:
        usually_0 = row.context.counts_from_0
        try:
            options = _read_options(row)
            answer = row.text("answer").strip()
        except BadRow:
            continue  # it is refused in its own turn
        if not options or not answer:
            continue
        number = _NUMBER.fullmatch(answer)
        if not number:
            return None
        possible = {first for first in possible if 0 <= int(number[1]) - first < len(options)}
        is_known_index = usually_0 and isinstance(row.peek("answer"), int)
        if is_known_index or answer not in (*options, *options.values()):
            may_be_texts = False
    if may_be_texts or not possible or (len(possible) > 1 and not usually_0):
        return None
    return min(possible)


def _letter_meant(row: Columns, answer: str, options: dict[str, str]) -> str | None:
    """The letter of an answer that counts the options. Raises `BadRow` if it names none of them."""
    is_an_options_text = answer in options.values()
    letter = _LETTER.fullmatch(answer)
    if letter and letter[1] not in map(str.upper, options) and not is_an_options_text:
        cause = f"the answer {answer} is none of the options {', '.join(options)}"
        raise BadRow(cause, RejectKind.ANSWER_OPTIONS)
    number = _NUMBER.fullmatch(answer)
    if not number:
        return None
    names = (*row.context.mapping, row.own_name("answer"))
    stated = [FIRST_OPTIONS[name] for name in names if name in FIRST_OPTIONS]
    first = stated[0] if stated else row.context.of_first_rows(_first_option)
    if first is not None:
        index = int(number[1]) - first
        if 0 <= index < len(options) and ascii_uppercase[index] in options:
            return ascii_uppercase[index]
        cause = f"the answer {answer[:20]} is none of the options, counted from {first}"
        raise BadRow(cause, RejectKind.ANSWER_OPTIONS)
    may_be_a_number = not row.context.file.is_typed or isinstance(row.peek("answer"), int | float)
    could_be_index = may_be_a_number and 0 <= int(number[1]) <= len(options)
    if answer in options or (is_an_options_text and not could_be_index):
        return None
    column = row.own_name("answer") or "YOURS"
    raise BadRow(
        f"the answer {answer[:20]} is a number, which may count the options from 0 or from 1: say "
        f"which with --column answer_from_0={column} or --column answer_from_1={column}; or "
        "--ignore the columns that are not options",
        RejectKind.ANSWER_OPTIONS,
    )


def _read_options(row: Columns) -> dict[str, str]:
    """The row's options by letter, without the empty ones."""
    if row.has("options"):
        options = _options_from_cell(row)
    elif ("A" in row or "B" in row) and sum(letter in row for letter in _LETTERS) > 1:
        # Small letters are as often the terms of a sum.
        answer = str(row.peek("answer")).strip().upper()
        if row.own_name("B") == "b" and not _LETTER.fullmatch(answer):
            return {}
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
    cell = from_json(row.get("options"))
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
