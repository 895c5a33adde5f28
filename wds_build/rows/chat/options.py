"""The options of a multiple-choice question, lettered and written after it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase

from wds_build.readers.cells import as_text, excerpt
from wds_build.rows.chat.messages import Message
from wds_build.rows.columns import Columns
from wds_build.rows.lists import list_of_texts
from wds_build.rows.tracking import first, listed, parsed, whole
from wds_build.trajectory import BadRow
from wds_load.layout.turns import joined_texts

_LETTERS = "ABCDEFGHIJ"
_SPELLINGS = (
    *("option_{a}", "option_{A}", "option{A}", "op{a}", "option_{n}", "option{n}"),
    *("choice_{a}", "choice_{A}", "choice{A}", "choice_{n}", "choice{n}", "answer_{a}"),
)
#: A chat's columns for options: one that lists them, or one for each letter.
OPTION_COLUMNS = {
    "options": ("choices", "answer_choices"),
    **{
        letter: tuple(name.format(A=letter, a=letter.lower(), n=n) for name in _SPELLINGS)
        for n, letter in enumerate(_LETTERS, 1)
    },
}
_KIND = "answer options"


def with_options(
    row: Columns, prompt: list[Message], answer: Sequence[Message], typed: bool
) -> list[Message]:
    """The prompt, with the options after its last turn unless that has them already.

    `typed` is whether the file tells numbers from texts.
    """
    if not prompt or prompt[-1].role != "user" or not (options := _read(row)):
        return prompt
    said = "".join(p for turn in answer for p in turn.parts if isinstance(p, str)).strip()
    number = re.fullmatch(r"(-?\d{1,99})(\.0)?", said)
    may_count = not typed or isinstance(row.peek("answer"), int | float)
    is_index = number and may_count and 0 <= int(number[1]) <= len(options)
    if number and said not in options and (is_index or said not in options.values()):
        raise BadRow(
            f"the answer {said[:20]} is a number, which may count the options from 0 or from 1: "
            "give the letter or the option's text, with --column answer=YOURS or your own --format"
            "; or --ignore the columns that are not options",
            _KIND,
        )
    letter = re.fullmatch(r"\(?([A-Z])[.)]?", said)
    if letter and letter[1] not in map(str.upper, options) and said not in options.values():
        raise BadRow(f"the answer {said} is none of the options {', '.join(options)}", _KIND)
    asked = "".join(part for part in prompt[-1].parts if isinstance(part, str))
    earlier = (p for turn in prompt if turn.role == "user" for p in turn.parts)
    everything = "\n".join(part for part in earlier if isinstance(part, str))
    if all(_is_lettered(everything, *option) for option in options.items()):
        return prompt
    if all(re.search(rf"(?m)^\(?{re.escape(each)}[.):] ", asked) for each in options):
        cause = "the question has other options than the row's: --ignore their column to keep its"
        raise BadRow(f"{cause} own", _KIND)
    lines = "\n".join(f"{letter}. {text}" for letter, text in options.items())
    parts = [*prompt[-1].parts, lines if asked.endswith("\n") else f"\n{lines}"]
    return [*prompt[:-1], replace(prompt[-1], parts=joined_texts(parts))]


def _read(row: Columns) -> dict[str, str]:
    if row.has("options"):
        options = _from_list(row)
    elif ("A" in row or "B" in row) and sum(letter in row for letter in _LETTERS) > 1:
        options = {letter: as_text(row.get(letter), letter) for letter in _LETTERS}
    else:
        return {}
    # Some rows have written the letters into the options.
    bare = {k: re.sub(rf"^\(?{re.escape(k)}[.):]\s+", "", v) for k, v in options.items() if v}
    lettered = all(text != options[letter] for letter, text in bare.items())
    return {letter: text if lettered else options[letter] for letter, text in bare.items()}


def _from_list(row: Columns) -> dict[str, str]:
    """The options by letter: from texts, `label` and `text` objects, or an object of letters."""
    cell = list_of_texts(parsed(row.get("options")))
    items = listed(cell)
    if items and items[0] is cell:
        # A text, or an object of other keys, may be options of another kind, such as a sampler's.
        if not isinstance(cell, dict) or any(len(key) != 1 for key in cell):
            row.put_back("options")
            return {}
        return {letter: as_text(text, "an option") for letter, text in whole(cell).items()}
    if len(items) > len(ascii_uppercase):
        raise BadRow(f"the row has {len(items)} options, more than there are letters", _KIND)
    options = {}
    for letter, item in zip(ascii_uppercase, items, strict=False):
        if isinstance(item, dict) and "text" in item:
            letter, item = as_text(first(item, ("label",)), "a label") or letter, item["text"]
        if letter in options:
            raise BadRow(f"two options have the label {excerpt(letter)}", _KIND)
        options[letter] = as_text(item, "an option")
    return options


def _is_lettered(question: str, letter: str, text: str) -> bool:
    """Whether the question already lists that option. `A. 10` is not taken for `A. 1`."""
    end = r"[ \t]*($|[\r\n<]|[,;.?!](?!\d)|((or|and) )?\(?\w[.):](?!\d))"
    option = rf"{re.escape(letter)}[.):]\s*{re.escape(text.strip())}"
    return re.search(option + end, question) is not None
