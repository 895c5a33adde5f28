"""What a row teaches, settled before it is laid out.

`--loss-on` chooses the answers that are learnt, and the template may leave out nothing unasked. In
text that has been through a chat template already, the end token goes, and a whole chat is bad.
Any other control token that a text spells is only a mention, and stays text.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from wds_build.model import Model
from wds_build.notices import Notice
from wds_build.pipeline.fitting import texts_of
from wds_build.trajectory import BadRow, MediaTurn, Trajectory
from wds_load.layout.settings import IM_END
from wds_load.layout.turns import Masked, TemplateWarning, is_blank, unmasked

#: Each of a row's samples repeats the turns before it, so their size grows with the square of this.
MAX_SAMPLES = 1000

_OTHER_TEMPLATE = "give a --template FILE.jinja that writes"
DROPPED: dict[str, Notice] = {
    TemplateWarning.THOUGHT: Notice("thoughts that the template drops", f"{_OTHER_TEMPLATE} them"),
    TemplateWarning.EARLIER_THOUGHT: Notice(
        "thoughts of earlier turns that the template drops",
        "--loss-on each learns them, in chats that are no pairs",
    ),
    TemplateWarning.SYSTEM_PROMPT: Notice(
        "system prompts that the template drops", "put that text in the user's turn"
    ),
    TemplateWarning.TEXT_BESIDE_CALL: Notice(
        "texts beside a call that the template drops", f"{_OTHER_TEMPLATE} both"
    ),
    TemplateWarning.TOOLS: Notice(
        "lists of tools that the template drops", "describe the tools in the system prompt"
    ),
}

_KIND = "templated text"
# Rows are often templated for another model than the build's.
TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<\uff5cend▁of▁sentence\uff5c>")
_TURN_ENDS = (IM_END, "<|eot_id|>", "<|end|>", "<end_of_turn>")
# What opens a turn, as in ChatML, Llama 3, Gemma, Phi, GLM and DeepSeek.
_HEADER = r"(?:<\|[a-z_]+\|?>|<start_of_turn>)(?:{0})(?:\n|<\|)|<[|\uff5c](?:{0})[|\uff5c]>"
_BOS = r"\s*(?:(?:<[^<>\s]{1,40}>|\[gMASK\])\s*){0,2}?"
_OPENS_PROMPT = re.compile(rf"{_BOS}({_HEADER.format('system|user')}|\[INST\])", re.IGNORECASE)
_OPENS_ANSWER = re.compile(rf"{_HEADER.format('assistant|model')}|\[/INST\]", re.IGNORECASE)


def refuse_dropped(warnings: Iterable[str], ignore: Collection[str], accepted: set[str]) -> None:
    """Raise `BadRow` for what a template has left out, unless `--ignore` spells out its name."""
    for warning in warnings:
        notice = DROPPED[warning]
        if warning not in accepted and notice.kind not in ignore:
            raise BadRow(
                f"the row has {notice.kind}: {notice.remedy}. To train without them, add "
                f"--ignore '{notice.kind}'",
                "dropped by the template",
            )


def answers_with_loss(chat: Trajectory, only_last: bool) -> list[int]:
    """The numbers of the turns that get a sample each. Empty for what is no plain chat."""
    if chat.kind != "trajectory" or chat.rejected:
        return []
    numbers = [number for number, turn in enumerate(chat.turns) if turn.trained]
    if len(numbers) > MAX_SAMPLES and not only_last:
        cause = f"the chat would give over {MAX_SAMPLES:,} samples: choose --loss-on all or last"
        raise BadRow(cause, "too long")
    return numbers[-1:] if only_last else numbers


def ending_on(chat: Trajectory, number: int) -> Trajectory:
    """The chat up to that turn, which alone has loss."""
    prompt = [
        replace(turn, parts=[*map(unmasked, turn.parts)], loss=False) if turn.trained else turn
        for turn in chat.turns[:number]
    ]
    return replace(chat, turns=[*prompt, chat.turns[number]])


class TemplatedText:
    """Finds templated text in the rows for one model."""

    def __init__(self, model: Model) -> None:
        own = model.own_template
        self._allowed = model.settings.allow_tokens
        self._separators = {*own.stop_tokens}.difference(self._allowed)
        # A token of `--allow-token` stays, unless the build would write it a second time.
        written = [*own.stop_tokens, *({IM_END} & {*model.layout.template.tokens})]
        self._text_ends = (*own.stop_tokens, *{*TEXT_ENDS}.difference(self._allowed))
        self._answer_ends = (*written, *{*TEXT_ENDS, *_TURN_ENDS}.difference(self._allowed))
        self._bos = own.variables.get("bos_token", "") if model.layout.bos_ids else ""

    def remove_from(self, row: Trajectory) -> Trajectory:
        """The row without the tokens that the build writes itself. Raises `BadRow`."""
        texts = texts_of([*row.turns, *row.rejected])
        for text in texts:
            self._refuse_chat(text)
        if row.kind == "text" and texts:
            self._refuse_documents(texts[0])
            text = texts[0].removeprefix(self._bos)
            if text.rstrip().endswith(self._text_ends):
                text = _without_end(text, self._text_ends, self._speaks_of_tokens(text))
            if is_blank(text):
                raise BadRow("the text is nothing but a control token", _KIND)
            if text != texts[0]:
                row = replace(row, turns=[replace(row.turns[0], parts=[text])])
            return row
        if not any(text.rstrip().endswith(self._answer_ends) for text in texts):
            return row
        is_subject = any(self._speaks_of_tokens(text) for text in texts)
        turns = [self._answer_without_end(turn, is_subject) for turn in row.turns]
        rejected = [self._answer_without_end(turn, is_subject) for turn in row.rejected]
        return replace(row, turns=turns, rejected=rejected)

    def _refuse_chat(self, text: str) -> None:
        opening = _OPENS_PROMPT.match(text)
        is_chat = _OPENS_ANSWER.search(text) if opening else _OPENS_ANSWER.match(text)
        if is_chat and not any(token in is_chat[0] for token in self._allowed):
            raise BadRow(
                f"a text is templated already, with {is_chat[0].strip()} for the assistant's turn: "
                "give its turns as messages. If its tokens are this model's, --template plain "
                "with --allow-token for each of them keeps it as it is",
                _KIND,
            )

    def _refuse_documents(self, text: str) -> None:
        for token in self._separators:
            if text.partition(f"\n{token}\n")[2].strip():
                cause = f"{token} divides the text into several: add --allow-token '{token}'"
                raise BadRow(cause, _KIND)

    def _speaks_of_tokens(self, text: str) -> bool:
        inside = text.rstrip()[:-1]
        return "token" in text.lower() or any(end in inside for end in self._answer_ends)

    def _answer_without_end(self, turn: MediaTurn, is_subject: bool) -> MediaTurn:
        if turn.role != "assistant" or not turn.parts:
            return turn
        *parts, last = turn.parts
        text = unmasked(last)
        if not isinstance(text, str):
            return turn
        if text := _without_end(text, self._answer_ends, is_subject):
            parts.append(Masked(text) if isinstance(last, Masked) else text)
        if all(map(is_blank, parts)):
            raise BadRow("an answer is nothing but an end token", _KIND)
        return replace(turn, parts=parts)


def _without_end(text: str, ends: tuple[str, ...], is_subject: bool) -> str:
    """`text` without the end tokens on which it ends. `is_subject`: its row is about tokens."""
    # A turn's end may be followed by the text's.
    for _ in range(2):
        bare = text.rstrip()
        token = next((end for end in ends if bare.endswith(end)), None)
        if token is None:
            break
        before = bare.removesuffix(token)
        closes_html = token == "</s>" and "<s>" in before[1:]
        is_last_word = before.endswith(" ") and before.rstrip()[-1:] not in ".!?"
        if closes_html or (is_last_word and is_subject):
            break
        text = before
    return text
