"""One chat's text under a Jinja template: where its parts are, and which characters have loss.

The chat is rendered twice, with sentinels round its texts and without. The first rendering shows
where each part is in the second. Loss is on each answer, from the end of its generation prompt
through its end token.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from wds_load.layout.templates.messages import MessageBuilder, PartLocation, Sentinels
from wds_load.layout.turns import (
    Chat,
    Clip,
    LayoutError,
    Markup,
    PartIndex,
    SizedPart,
    SizedTurn,
    Slot,
    TemplateWarning,
    Thought,
    ToolCall,
    is_blank,
)
from wds_load.layout.vocabulary import any_of


class Switch(NamedTuple):
    """From `position` on in a template's text, there is loss or none."""

    position: int
    loss: bool
    #: Whether the markup from here on is a masked part's.
    masked: bool = False
    #: Before the first answer with loss: what its generation prompt has, and the text has not.
    prompt_end: str | None = None
    #: After an answer that has no end token: the one to add. Empty for the tokenizer's own.
    stop: str | None = None


class Rendering:
    def __init__(
        self,
        chat: Chat,
        builder: MessageBuilder[Sentinels],
        placeholders: Mapping[type, str],
        stop_tokens: Sequence[str],
        masked: Collection[PartIndex],
    ) -> None:
        """`placeholders` are what the template writes for a `Slot` and a `Clip`."""
        self._sentinels = sentinels = builder.sentinels
        self._turns = chat.turns
        self._capabilities = builder.capabilities
        self._placeholders = placeholders
        self._any_placeholder = any_of(placeholders.values())
        self._stop_tokens = stop_tokens
        self._masked = masked
        self._messages = builder.messages(chat)
        self._tools = sentinels.shield(chat.tools)
        self._windows = prompt_windows(chat.turns)

        render = self._capabilities.renderer.render
        #: It still has the sentinels of holes and of what is hidden.
        self.text = render(
            sentinels.without_bounds(self._messages), self._tools, chat.awaits_answer
        )
        bounded = render(self._messages, self._tools, chat.awaits_answer)
        #: In the order of the text.
        self.locations = sorted(sentinels.locate(bounded, self.text) + self._locate_media())
        if any(first.end > second.start for first, second in pairwise(self.locations)):
            raise LayoutError("the chat template writes an image inside one of the row's texts")
        self.warnings = list(self._check_left_out())
        #: In order. None lies inside a part.
        self.switches = self._find_loss()

    def _locate_media(self) -> list[PartLocation]:
        given = [
            ((number, place), self._placeholders[type(part)])
            for number, turn in enumerate(self._turns)
            for place, part in enumerate(turn.parts)
            if turn.role != "assistant" and isinstance(part, Slot | Clip)
        ]
        written = list(self._any_placeholder.finditer(self.text)) if self._placeholders else []
        if [match[0] for match in written] != [placeholder for _, placeholder in given]:
            raise LayoutError(
                f"the row gives {len(given)} images or videos, and the chat template places "
                f"{len(written)} of them, or places them in another order"
            )
        return [
            PartLocation(match.start(), match.end(), index)
            for match, (index, _) in zip(written, given, strict=True)
        ]

    def _check_left_out(self) -> Iterator[TemplateWarning]:
        """The warnings for what the template drops. Raises `LayoutError` if that is vital."""
        kept = {location.part for location in self.locations}
        kept_turns = {number for number, _ in kept}
        for number, turn in enumerate(self._turns):
            for place, part in enumerate(turn.parts):
                if (number, place) in kept or isinstance(part, Markup) or is_blank(part):
                    continue
                warning = _warning_for_dropped(part, turn, number in kept_turns)
                if warning is TemplateWarning.THOUGHT and number + 1 < len(self._turns):
                    warning = TemplateWarning.EARLIER_THOUGHT
                # An answer with no loss is as the model would be served it.
                if turn.loss or turn.role != "assistant":
                    yield warning
        if self._tools and not self._capabilities.writes_tools:
            yield TemplateWarning.TOOLS

    def _find_loss(self) -> list[Switch]:
        # A turn into which the template puts another, such as a tool's result, has several runs.
        runs = [list(run) for _, run in groupby(self.locations, lambda location: location.part[0])]
        starts = [run[0].start for run in runs] + [len(self.text)]
        switches: list[Switch] = []
        begun = set()
        reached = 0
        for run, limit in zip(runs, starts[1:], strict=True):
            number = run[0].part[0]
            start, end = run[0].start, run[-1].end
            turn = self._turns[number]
            if turn.role == "assistant":
                body_end, end, stop = self._answer_end(run[-1], limit)
                if turn.trained:
                    unwritten = ""
                    if number not in begun:
                        start, unwritten = self._answer_start(number, reached, start)
                    switches.append(Switch(start, True, prompt_end=None if switches else unwritten))
                    switches += self._masks(run, start, body_end) if self._masked else ()
                    switches.append(Switch(end, False, stop=stop))
                begun.add(number)
            reached = end
        return switches

    def _answer_start(self, number: int, start: int, first_part: int) -> tuple[int, str]:
        """Where the text from `start` to an answer's first part leaves the generation prompt.

        Also gives the rest of that prompt.
        """
        header = self._capabilities.answer_header
        before = self.text[start:first_part]
        prompt = self._prompt_before(number)
        if header and header in before and header in prompt:
            start += before.index(header)
            before = self.text[start:first_part]
            prompt = prompt[prompt.index(header) :]
        common = len(self._capabilities.common_start(before, prompt))
        return start + common, prompt[common:]

    def _prompt_before(self, number: int) -> str:
        """What the model is given between the turn before and this answer."""
        if number not in self._windows:
            return self._capabilities.generation_prompt
        window = [self._messages[each] for each in self._windows[number]]
        bounded = self._capabilities.renderer.render(window, self._tools, prompt=True)
        return self._any_placeholder.split(self._sentinels.after_last_part(bounded))[-1]

    def _answer_end(self, last: PartLocation, limit: int) -> tuple[int, int, str | None]:
        """The start and the end of the end token after an answer's last part, before `limit`.

        If there is none, both are where it belongs, and the third is a `Switch`'s `stop`.
        """
        capabilities, text = self._capabilities, self.text
        part = self._part_at(last)
        is_call = isinstance(part, ToolCall)
        found = any_of(capabilities.answer_ends).search(text, last.end, limit)
        if is_call and not found:
            found = any_of(capabilities.call_ends).search(text, last.end, limit)
        if found:
            is_tag = capabilities.answer_ends and capabilities.tag.fullmatch(found[0])
            if is_tag or found[0] in self._stop_tokens:
                return found.start(), found.end(), None
            end = found.end()
        elif isinstance(part, Thought):
            end = self._thought_end(last.end, limit)
        else:
            # The answer's wrapper is the answer's too, and may bring the end token.
            length, wrapper = self._sentinels.opening_markup(text[last.end : limit])
            end = last.end + length
            if any(token in wrapper for token in self._stop_tokens):
                return end, end, None
        # Some models stop on the token that opens the next turn.
        after = text[end:limit].lstrip()
        if stop := any_of(self._stop_tokens).match(text, limit - len(after), limit):
            return stop.start(), stop.end(), None
        ends_chat = limit == len(text) and not after
        openings = capabilities.next_tags[is_call] if ends_chat else ()
        return end, end, next((tag for tag in openings if tag in self._stop_tokens), "")

    def _masks(self, run: list[PartLocation], start: int, end: int) -> Iterator[Switch]:
        """The switches that take the loss off the markup of an answer's masked thoughts and calls.

        `start` and `end` are the answer's, without its end token.
        """
        edges = [start, *(self._edge_between(*pair) for pair in pairwise(run)), end]
        if isinstance(self._part_at(run[0]), ToolCall):
            edges[0] = self._call_start(start, run[0].start)
        for location, (first, last) in zip(run, pairwise(edges), strict=True):
            if location.part in self._masked and not isinstance(self._part_at(location), str):
                yield Switch(first, True, masked=True)
                yield Switch(last, True)

    def _edge_between(self, left: PartLocation, right: PartLocation) -> int:
        """Where the markup of one part ends, and that of the next begins."""
        start, end = left.end, right.start
        if isinstance(self._part_at(left), Thought):
            return self._thought_end(start, end)
        if isinstance(self._part_at(right), ToolCall):
            return self._call_start(start, end)
        return start + self._sentinels.last_markup(self.text[start:end])

    def _thought_end(self, start: int, limit: int) -> int:
        """The end of the tag that closes a thought's text, with the white space after it."""
        between = self.text[start:limit]
        length, _ = self._sentinels.opening_markup(between)
        if not length and (tag := self._capabilities.tag.search(between)):
            length = tag.end()
        return limit - len(between[length:].lstrip())

    def _call_start(self, start: int, name: int) -> int:
        """Where the call begins whose name is at that place. It is at `start` if no tag tells."""
        found = (self.text.rfind(tag, start, name) for tag in self._capabilities.call_tags)
        return next((place for place in found if place >= 0), start)

    def _part_at(self, location: PartLocation) -> SizedPart:
        number, place = location.part
        return self._turns[number].parts[place]


def prompt_windows(turns: Sequence[SizedTurn]) -> dict[int, list[int]]:
    """For each answer with loss to a user or a tool, the few turns that can decide its prompt.

    With all earlier turns, time would grow with the square of the chat's length.
    """
    windows = {}
    system = [0] if turns[0].role == "system" else []
    question: list[int] = []
    last_answer = 0
    for number, turn in enumerate(turns):
        previous_role = turns[number - 1].role if number else None
        if turn.trained and previous_role in ("user", "tool"):
            calls_and_results = range(last_answer, number) if previous_role == "tool" else ()
            windows[number] = [*system, *question, *calls_and_results]
        if turn.role == "user":
            question = [number]
        elif turn.role == "assistant":
            last_answer = number
    return windows


def _warning_for_dropped(part: SizedPart, turn: SizedTurn, turn_is_kept: bool) -> TemplateWarning:
    """Raises `LayoutError` for a question, a call, a result, an image or an answer."""
    if isinstance(part, Thought) and turn_is_kept:
        return TemplateWarning.THOUGHT
    if isinstance(part, str) and any(isinstance(other, ToolCall) for other in turn.parts):
        return TemplateWarning.TEXT_BESIDE_CALL
    if isinstance(part, str) and turn.role == "system":
        return TemplateWarning.SYSTEM_PROMPT
    if turn.role == "tool":
        raise LayoutError("the chat template leaves out a tool's result", "tool call")
    if isinstance(part, ToolCall):
        raise LayoutError("the chat template leaves out a call of a tool", "tool call")
    raise LayoutError(f"the chat template leaves out what the {turn.role} says")
