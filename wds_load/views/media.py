"""Views of images, edits and videos. Each puts a record's first images in the user's turn.

Images keep their stored order, so a record's codes and pixels pass through untouched.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from wds_load.format.index import Table
from wds_load.format.record import with_sequence
from wds_load.format.sample import Grid, Sample
from wds_load.format.spans import Ints
from wds_load.layout.assemble import Layout, assemble, assemble_all
from wds_load.layout.disassemble import disassemble
from wds_load.layout.inline_codes import inline_codes
from wds_load.layout.turns import Chat, Clip, Markup, SizedPart, Slot, Tokens, Turn
from wds_load.views.lengths import SLACK, Piecewise, between, further_digits
from wds_load.views.view import Context, Draw, Examples, Mask, Wanted, choose, of_kind
from wds_load.views.wordings import CAPTION, Wording, sides


@dataclass(frozen=True)
class Form:
    """A task such as `t2i`. `given` is how many of n images the user gives.

    `caption` is the role whose turn has the caption.
    """

    name: str
    kind: str
    given: Callable[[Any], Any]
    caption: str | None
    fewest_images: int = 1

    @property
    def generates(self) -> bool:
        return self.caption != "assistant"

    @property
    def uniar(self) -> bool:
        """Whether it uses UniAR's prompt: the text, any source image, and the target's marker."""
        return self.generates and self.kind != "video"

    def fits(self, images: Any, captions: Any) -> Any:
        """Whether a record with so many images and captions gives an example. Takes arrays too."""
        one_target = images - self.given(images) == 1 if self.uniar else True
        return (images >= self.fewest_images) & one_target & (self.generates | (captions > 0))

    def chat(
        self,
        grids: Sequence[Grid],
        times: tuple[float, ...],
        wording: Wording,
        caption: str,
        layout: Layout,
        in_pieces: bool,
    ) -> Chat:
        """The example's chat. `in_pieces` keeps caption and wording apart, for `Piecewise`."""
        asked, around = sides(wording, self.name)
        before, hole, after = asked.partition(CAPTION)
        words = [before, caption if hole else "", after]
        words = words if in_pieces else ["".join(words)]
        count = self.given(len(grids))
        slots = [Slot(grid, self.kind == "video", scaffold=not self.uniar) for grid in grids]
        given: Sequence[SizedPart] = slots[:count]
        if self.kind == "video" and count == 1 and layout.video_rule("user"):
            # A model's own form of a video needs two frames.
            given = [Slot(grids[0])]
        elif self.kind == "video" and count:
            given = [Clip(grids[0], count, times[:count])]
        prompt = [*given, *words]
        if self.uniar:
            marker = Markup(layout.settings.scaffold_for(grids[-1].rows, grids[-1].cols))
            prompt = [*words, *given, marker]
        response: Sequence[SizedPart] = [caption.join(around)]
        if self.generates:
            response = [around[0], *slots[count:], around[1]]
        elif in_pieces and any(around):
            response = [between(around, Tokens(layout.vocabulary.encode(caption), caption), layout)]
        return Chat([Turn("user", prompt), Turn("assistant", response)])

    def __reduce__(self) -> tuple[object, ...]:
        return _form_named, (self.name,)


FORMS = (
    Form("t2i", "caption", lambda n: 0, "user"),
    Form("i2t", "caption", lambda n: n, "assistant"),
    Form("i2i", "edit", lambda n: n - 1, "user", 2),
    Form("t2v", "video", lambda n: 0, "user"),
    Form("v2t", "video", lambda n: n, "assistant"),
    Form("vcont", "video", lambda n: n // 2, None, 2),
    Form("i2v", "video", lambda n: 1, "user", 2),
)


@dataclass(frozen=True)
class MediaView:
    """One example a record, in one of those forms that fit it."""

    forms: tuple[Form, ...]
    worded: bool = False

    def serves(self, counts: Table, rows: Ints) -> Mask:
        return np.asarray(np.any([_served(form, counts, rows) for form in self.forms], axis=0))

    def examples(self, context: Context, rows: Ints) -> Examples:
        lengths = np.zeros(len(rows), np.int64)
        for form in self.forms:
            if (served := _served(form, context.catalog.counts, rows)).any():
                bounds = self._bounds(context, form, rows[served])
                lengths[served] = np.maximum(lengths[served], bounds)
        return Examples(rows, lengths, partial(self._make, context, lengths))

    def _wordings(self, context: Context, form: Form) -> Sequence[Wording]:
        plain = CAPTION if form.caption == "user" else ""
        return context.settings.wordings[form.name] if self.worded else [plain]

    def _bounds(self, context: Context, form: Form, rows: Ints) -> Ints:
        layout, vocabulary = context.layout, Piecewise(context.vocabulary)
        images, positions, caption_tokens, stored = (
            context.catalog.counts.column(name, rows)
            for name in ("images", "positions", "caption_tokens", "tokens")
        )
        digits = vocabulary.digit_tokens()
        side = max(range(1, 10), key=digits.__getitem__)
        caption, rule = "a" if form.caption else "", layout.image_rule()
        grid = rule.fit_square(side * layout.geometry.step)
        # The index counts neither the markers between tiles nor merged frames. The stored sample
        # has all of those markers, and a frame that is drawn is no longer merged with the next.
        if form.kind == "video" and layout.video_rule("user"):
            positions = stored * (layout.geometry.temporal_patch if form.generates else 1)
        elif not rule.fixed_markers:
            positions = stored

        def template(count: int, wording: Wording) -> int:
            """All the tokens but the payloads and the caption."""
            chat = form.chat([grid] * count, (), wording, caption, layout, in_pieces=True)
            laid = assemble(chat, layout, vocabulary)
            payloads = sum(image.positions for image in laid.images)
            return len(laid.input_ids) - payloads - len(vocabulary.encode(caption))

        # Every two further images add the same, also where they are shared between the turns.
        fewest, wordings = form.fewest_images, self._wordings(context, form)
        longest = max(wordings, key=partial(template, fewest))
        first = np.array([template(fewest + more, longest) for more in range(3)])
        twos, odd = np.divmod(images - fewest, 2)
        bounds = first[odd] + twos * (first[2] - first[0]) + positions + SLACK
        sizes = (images - form.given(images)) * _sizes_in(layout.settings.scaffold)
        sizes += images * _sizes_in(rule.marked_placeholder)
        bounds += sizes * further_digits(positions) * max(digits)
        return np.asarray(bounds + caption_tokens if form.caption else bounds)

    def _make(self, context: Context, bounds: Ints, wanted: Sequence[Wanted]) -> list[Sample]:
        layout, offset, made = context.layout, context.layout.settings.code_offset, []
        chats = [self._drawn(context, record, draw) for record, _, draw in wanted]
        sequences = assemble_all([chat(in_pieces=False) for chat in chats], layout)
        for (record, number, _), chat, laid in zip(wanted, chats, sequences, strict=True):
            if len(laid.input_ids) > bounds[number]:
                laid = assemble(chat(in_pieces=True), layout, Piecewise(context.vocabulary))
            laid = inline_codes(laid, record.record["codes"], record.code_spec, offset)
            made.append(with_sequence(record, laid))
        return made

    def _drawn(self, context: Context, record: Sample, draw: Draw) -> Callable[..., Chat]:
        """`Form.chat` of the form, the caption and the wording that the draw picks."""
        captions = [part.text for part in record.parts if part.kind == "caption"]
        grids, layout = [image.grid for image in record.images], context.layout
        forms = [
            f for f in self.forms if f.kind == record.kind and f.fits(len(grids), len(captions))
        ]
        # All ranks generate, or all describe, so that they use the same heads.
        form = choose(
            [f for f in forms if f.generates == (draw.direction < 0.5)] or forms, draw.form
        )
        if context.settings.first_caption and not form.generates:
            captions = captions[:1]
        caption = choose(captions, draw.caption) if captions and form.caption else ""
        wording = choose(self._wordings(context, form), draw.wording)
        dropped = record.split == "train" and draw.dropout < context.settings.caption_dropout
        # The wording goes with the caption: guidance compares with a prompt that has no text.
        if form.caption == "user" and (dropped or not caption):
            wording = ""
        return partial(form.chat, grids, _frame_times(record), wording, caption, layout)


def _served(form: Form, counts: Table, rows: Ints) -> Mask:
    fits = form.fits(counts.column("images", rows), counts.column("captions", rows))
    return np.asarray(of_kind(counts, rows, form.kind) & fits)


def _frame_times(record: Sample) -> tuple[float, ...]:
    turns = disassemble(record).turns if record.kind == "video" and record.details else ()
    return next((p.times for turn in turns for p in turn.parts if isinstance(p, Clip)), ())


def _sizes_in(markup: str) -> int:
    """How many times the markup spells an image's `{rows}` or `{cols}`."""
    return max(markup.count(number) for number in ("{rows}", "{cols}"))


def _form_named(name: str) -> Form:
    return next(form for form in FORMS if form.name == name)
