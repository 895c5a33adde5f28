"""Before the first shard: a few probe chats, laid out by us and by the model's own code.

A difference stops the build, since a model trained on other ids than it is later given shows no
error.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import PIL.Image

from wds_build.model.chat_template import chat_template, own_sources
from wds_build.model.model import Model
from wds_load.errors import DatasetError
from wds_load.layout.assemble import Layout, assemble, assemble_document
from wds_load.layout.images.rule import Size
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.templates.jinja import Jinja
from wds_load.layout.templates.jinja.sandbox import TODAY
from wds_load.layout.turns import Chat, LayoutError, SizedTurn, Slot, Thought, ToolCall, Turn

# Scripts with combining marks, digits and runs of white space are where tokenizers go apart.
_TEXT = "Add 1234 to नमस्ते, สวัสดี, 你好 and café:\n\n    if x:  return 'y'"
_ASKED: SizedTurn = Turn("user", [_TEXT])
_SAID: SizedTurn = Turn("assistant", ["It is\n  done."])
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A name."}}}
_FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": _SCHEMA}
_CALL = ToolCall("weather", {"city": "Oslo"}, "a1b2c3d4e")
_RESULT: SizedTurn = Turn("tool", ["Rain."], fields={"name": _CALL.name, "tool_call_id": _CALL.id})
_CHATS = {
    "one turn": Chat([_ASKED, _SAID]),
    "many turns": Chat([_ASKED, _SAID, Turn("user", ["And now?"]), _SAID]),
    "a system prompt": Chat([Turn("system", ["Be brief."]), _ASKED, _SAID]),
    "a thought": Chat([_ASKED, Turn("assistant", [Thought("Hm.", "field"), "Yes."])]),
    "a prompt": Chat([_ASKED], awaits_answer=True),
    "tools": Chat(
        [_ASKED, Turn("assistant", [_CALL]), _RESULT, _SAID],
        [{"type": "function", "function": _FUNCTION}],
    ),
}
_IMAGE_SIZES = ((333, 250), (90, 700))
_SHOWN_TOKENS = 12


def prove(model: Model) -> list[str]:
    """The report's lines on the template and on what was compared. A difference is raised."""
    settings = model.layout.settings
    lines = [f"template: {settings.template}"]
    if model.checkpoint is None:
        return lines
    # Flags that add to a chat are no part of the model's own form.
    layout = replace(model.layout, settings=LayoutSettings(settings.template))
    if template := layout.chat_template:
        # transformers can print no other date.
        variables = template.variables | {TODAY: datetime.now().isoformat()}
        layout = replace(layout, chat_template=replace(template, variables=variables))
    compared = []
    if settings.version > 1:
        ours = assemble_document(_TEXT, layout).input_ids.tolist()[:-1]
        _require_equal(layout, "a plain text", ours, model.reference(_TEXT).input_ids[: len(ours)])
        compared.append("the tokenizer on a plain text")
    if isinstance(layout.template, Jinja):
        with _quiet():
            compared += _Reference(model, layout, layout.template).compare()
    lines.append(f"equal to the model's own code: {'; '.join(compared) or 'nothing was compared'}")
    if layout.chat_template is None and (differing := _own_template_differs(model)):
        lines.append(
            f"notice: the model's own chat template gives other tokens than {settings.template} "
            f"for {', '.join(differing)}. --template model uses its own."
        )
    return lines


class _Reference:
    """`apply_chat_template`: the processor's if one loads, else the tokenizer's."""

    def __init__(self, model: Model, layout: Layout, jinja: Jinja) -> None:
        assert model.checkpoint and layout.chat_template
        self._layout, self._jinja, self._template = layout, jinja, layout.chat_template
        self._tokenizer, self._processor, self._unloaded = model.reference, None, ""
        if self._template.of_processor:
            from transformers import AutoProcessor

            try:
                location = model.checkpoint.location
                loaded = AutoProcessor.from_pretrained(location, trust_remote_code=False)
                self._processor = loaded if hasattr(loaded, "image_processor") else None
            except Exception as error:  # mostly for want of torchvision
                self._unloaded = f" ({type(error).__name__})"

    def compare(self) -> Iterator[str]:
        names = [name for name, chat in _CHATS.items() if self._equal(name, chat)]
        if not names:
            raise DatasetError("transformers could apply the chat template to none of the probes")
        owner = "processor" if self._processor else "tokenizer"
        yield f"the {owner}'s apply_chat_template on {', '.join(names)}"
        rule = self._layout.images
        if rule is None:
            return
        sizes = [
            size
            for size in (_IMAGE_SIZES if self._processor else ())
            if self._equal(
                f"an image of {size[0]}x{size[1]}", _about(Slot(rule.fit(size, None))), size
            )
        ]
        if sizes:
            yield f"the processor on {len(sizes)} images"
        else:
            yield f"no image, since no processor loads that takes one{self._unloaded}"

    def _equal(self, name: str, chat: Chat, size: Size | None = None) -> bool:
        """False if either side refuses the chat. A row like it is then refused too."""
        try:
            ours = assemble(chat, self._layout).input_ids.tolist()
        except LayoutError:
            return False
        try:
            theirs = self._ids(chat, size)
        except Exception:  # a template and a processor can raise anything
            return False
        _require_equal(self._layout, name, ours, theirs)
        return True

    def _ids(self, chat: Chat, size: Size | None) -> list[int]:
        template, writing = self._template, self._jinja.messages(chat)
        messages = writing.marks.unbounded([writing.of(*turn) for turn in enumerate(chat.turns)])
        options = {name: value for name, value in template.variables.items() if name != TODAY}
        options |= {"tools": chat.tools or None, "add_generation_prompt": chat.awaits_answer}
        # The checkpoint's own is left for transformers to find, so that the choice is proved too.
        unloaded = template.of_processor and self._processor is None
        if unloaded or self._layout.settings.template == "file":
            with_tools = template.source_with_tools if chat.tools else ""
            options["chat_template"] = with_tools or template.source
        apply: Callable[..., Any] = (self._processor or self._tokenizer).apply_chat_template
        text = apply(messages, tokenize=False, **options)
        has_bos = text.startswith(self._tokenizer.bos_token or "\0")
        special = {"add_special_tokens": template.of_processor and not has_bos}
        if self._processor is None:
            return list(self._tokenizer(text, **special).input_ids)
        images = {"images": [[_picture(size)]]} if size else {}
        return list(
            np.ravel(self._processor(text=[text], **images, **special)["input_ids"]).tolist()
        )


def _own_template_differs(model: Model) -> list[str]:
    assert model.checkpoint
    differing = []
    with suppress(DatasetError):
        if sources := own_sources(model.checkpoint, model.reference):
            template = chat_template(sources, {}, model.checkpoint, model.reference)
            settings = replace(model.layout.settings, template="model")
            own = replace(model.layout, settings=settings, chat_template=template)
            for name, chat in _CHATS.items():
                if name == "a thought":
                    chat = Chat([_ASKED, Turn("assistant", [Thought("Hm."), "Yes."])])
                with suppress(LayoutError):
                    ours, theirs = (_text(layout, chat).rstrip() for layout in (model.layout, own))
                    differing += [name] if ours != theirs else []
    return differing


def _text(layout: Layout, chat: Chat) -> str:
    return layout.vocabulary.decode(assemble(chat, layout).input_ids.tolist())


def _about(image: Slot) -> Chat:
    return Chat([Turn("user", [image, "What is this?"]), _SAID])


def _picture(size: Size) -> PIL.Image.Image:
    return PIL.Image.new("RGB", size, "grey")


def _require_equal(layout: Layout, name: str, ours: Sequence[int], theirs: Sequence[int]) -> None:
    if ours == theirs:
        return
    pairs = enumerate(zip(ours, theirs, strict=False))
    first = next((place for place, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    near = slice(max(0, first - _SHOWN_TOKENS), first + _SHOWN_TOKENS)
    shown = [
        f"  {whose}, {len(ids):,} tokens: {layout.vocabulary.decode(ids[near])!r} {ids[near]}"
        for whose, ids in (("this build", ours), ("the model's own code", theirs))
    ]
    raise DatasetError(
        "\n".join(
            [
                f"for {name}, this build would not give the ids that the model's own code gives. "
                f"They part at token {first}:",
                *shown,
                "Nothing was built. Please report this, with the model's name.",
            ]
        )
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers comments on each probe, and on each option that it passes to a template."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
