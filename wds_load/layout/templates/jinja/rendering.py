"""One chat under one template: its text, where its parts are, and which characters have loss."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from wds_load.format.spans import Span
from wds_load.layout.templates.jinja.marks import Found
from wds_load.layout.templates.jinja.messages import Messages
from wds_load.layout.turns import (
    Chat,
    Clip,
    LayoutError,
    Markup,
    Slot,
    Thought,
    ToolCall,
    is_blank,
)
from wds_load.layout.vocabulary import any_of
from wds_load.layout.writer import Place


class Rendering:
    """A rendered chat. `text` still holds the marks for holes and for hidden tokens."""

    def __init__(
        self,
        chat: Chat,
        messages: Messages,
        placeholders: Mapping[type, str],
        stop_tokens: Sequence[str],
    ) -> None:
        self._chat, self._dialect, self._marks = chat, messages.dialect, messages.marks
        self._placeholders, self._stop_tokens = placeholders, stop_tokens
        self._messages = [messages.of(number, turn) for number, turn in enumerate(chat.turns)]
        self._tools = self._marks.shield(chat.tools)
        render, ending = self._dialect.sandbox.render, (self._tools, chat.awaits_answer)
        self.text = render(self._marks.unbounded(self._messages), *ending)
        found = self._marks.find(render(self._messages, *ending), self.text)
        self.found = sorted([*found, *self._find_media()])
        if any(a.end > b.start for a, b in zip(self.found, self.found[1:], strict=False)):
            raise LayoutError("the chat template writes an image inside one of the row's texts")
        #: What the template has left out or has no form for: see `TokenSequence.doubts`.
        self.doubts = [*self._left_out()]
        # For each turn, the user's turn and the assistant's turn that last came before it.
        self._latest: list[tuple[int | None, int | None]] = []
        latest: dict[str, int] = {}
        for number, turn in enumerate(chat.turns):
            self._latest.append((latest.get("user"), latest.get("assistant")))
            latest[turn.role] = number
        self.with_loss = [*self._answers()]

    def _find_media(self) -> Iterator[Found]:
        turns, by_type = self._chat.turns, self._placeholders
        given = [
            ((number, place), by_type[type(part)])
            for number, turn in enumerate(turns)
            for place, part in enumerate(turn.parts)
            if turn.role != "assistant" and isinstance(part, Slot | Clip)
        ]
        written = [*any_of(by_type.values()).finditer(self.text)]
        if [match[0] for match in written] != [placeholder for _, placeholder in given]:
            raise LayoutError(
                f"the row gives {len(given)} images or videos, and the chat template places "
                f"{len(written)} of them, or places them in another order"
            )
        return (Found(*m.span(), place) for m, (place, _) in zip(written, given, strict=True))

    def _left_out(self) -> Iterator[str]:
        """The doubts for parts that the template drops.

        Raises `LayoutError` if it drops a question, a call, a result, an image or an answer.
        """
        kept = {found.place for found in self.found}
        for number, turn in enumerate(self._chat.turns):
            places: list[Place] = [(number, place) for place in range(len(turn.parts))]
            calls = any(isinstance(part, ToolCall) for part in turn.parts)
            for place, part in zip(places, turn.parts, strict=True):
                inline = isinstance(part, Thought) and part.form == "inline"
                if inline and place in kept and self._dialect.ignores_think_tags:
                    yield "think tags"
                if place in kept or isinstance(part, Markup) or is_blank(part):
                    continue
                if isinstance(part, Thought) and not kept.isdisjoint(places):
                    yield "thought"
                elif isinstance(part, str) and (turn.role == "system" or calls):
                    yield "text beside a call" if calls else "system prompt"
                elif isinstance(part, ToolCall) or turn.role == "tool":
                    what = "a tool's result" if turn.role == "tool" else "a call of a tool"
                    raise LayoutError(f"the chat template leaves out {what}", "tool call")
                else:
                    raise LayoutError(f"the chat template leaves out what the {turn.role} says")
        if self._tools and not self._dialect.writes_tools:
            yield "list of tools"

    def _answers(self) -> Iterator[Span]:
        """The spans with loss: from after each answer's generation prompt through its end token.

        A turn into which the template puts another, such as a tool's result, has several spans.
        """
        runs = [[*run] for _, run in groupby(self.found, lambda found: found.place[0])]
        begun, reached = set(), 0
        for run, following in zip(runs, [*runs[1:], None], strict=True):
            number, (start, end) = run[0].place[0], (run[0].start, run[-1].end)
            turn = self._chat.turns[number]
            if turn.role == "assistant":
                if turn.trained and number not in begun:
                    start = self._start(number, reached, start)
                begun.add(number)
                limit = following[0].start if following else len(self.text)
                calls = isinstance(turn.parts[run[-1].place[1]], ToolCall)
                end += self._closing(self.text[end:limit], calls, turn.trained)
                if turn.trained:
                    yield Span(start, end)
            reached = end

    def _start(self, number: int, reached: int, first: int) -> int:
        """Where the text before a turn's `first` part stops following the generation prompt."""
        dialect, before = self._dialect, self.text[reached:first]
        prompt = self._prompt(number)
        if dialect.header and dialect.header in before and dialect.header in prompt:
            reached += before.index(dialect.header)
            before, prompt = self.text[reached:first], prompt[prompt.index(dialect.header) :]
        return reached + len(dialect.common_start(before, prompt))

    def _prompt(self, number: int) -> str:
        """What the model is given between the turn before and this one.

        It is rendered from the few turns that can decide it, so that time grows with the chat's
        length and not with its square.
        """
        turns, messages = self._chat.turns, self._messages
        if not number or turns[number - 1].role not in ("user", "tool"):
            return self._dialect.prompt
        asked, answered = self._latest[number]
        window = messages[:1] if turns[0].role == "system" else []
        window += [] if asked is None else [messages[asked]]
        window += messages[answered:number] if turns[number - 1].role == "tool" else []
        marked = self._dialect.sandbox.render(window, self._tools, True)
        tail = self._marks.after_last(marked)
        return any_of(self._placeholders.values()).split(tail)[-1]

    def _closing(self, after: str, calls: bool, trained: bool) -> int:
        """How much of the text after a turn's last part is still that turn's."""
        if match := any_of(self._dialect.answer_ends).search(after):
            return match.end()
        match = any_of(self._dialect.call_ends if calls else ()).search(after)
        # The answer's wrapper is the turn's too, and may bring the end token.
        wrapped, wrapper = self._marks.opening_markup(after)
        end = match.end() if match else wrapped
        # Some models stop on the token that opens the next turn.
        stop = any_of(self._stop_tokens).match(after, end or len(after) - len(after.lstrip()))
        if trained and not (match or stop or any(token in wrapper for token in self._stop_tokens)):
            self.doubts.append("end token")
        return stop.end() if stop else end
