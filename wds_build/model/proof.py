"""Before the first shard: a few probe chats, laid out by us and by the model's own code.

A difference stops the build, since a model trained on other ids than it is later given shows no
error.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from wds_build.media.images import png_bytes
from wds_build.model.chat_template import chat_template, own_sources
from wds_build.model.model import Model
from wds_load.errors import DatasetError
from wds_load.format.sample import Grid
from wds_load.layout.assemble import Layout, assemble, assemble_document
from wds_load.layout.images.rule import ImageRule, Size
from wds_load.layout.images.tiles import TileRule
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.templates.jinja import Jinja
from wds_load.layout.templates.jinja.sandbox import TODAY
from wds_load.layout.turns import Chat, Clip, LayoutError, SizedTurn, Slot, Thought, ToolCall, Turn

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
_VIDEO_SIZE, _VIDEO_RATE, _VIDEO_FRAMES = (333, 250), 10, (0, 6, 12, 18)
_SHOWN_TOKENS = 12
# On average, once normalised. Pillow and torchvision resample a little differently.
_PIXEL_TOLERANCE = 0.01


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
    with _quiet():
        reference = _Reference(model, layout)
        compared += reference.compare()
    lines.append(f"equal to the model's own code: {'; '.join(compared) or 'nothing was compared'}")
    if reference.left_out:
        lines.append(f"not compared: {'; '.join(reference.left_out)}")
    if layout.chat_template is None and (differing := _own_template_differs(model)):
        lines.append(
            f"notice: the model's own chat template gives other tokens than {settings.template} "
            f"for {', '.join(differing)}. --template model uses its own."
        )
    return lines


class _Reference:
    """As much of the model's processor as loads, and else its tokenizer."""

    def __init__(self, model: Model, layout: Layout) -> None:
        assert model.checkpoint
        self._layout, self._checkpoint, self._tokenizer = layout, model.checkpoint, model.reference
        # Codes, and the images of layout 1, are not for the model's own processor.
        self._rule = layout.images if layout.geometry.family else None
        #: What was not compared, and why.
        self.left_out: list[str] = []
        self._whole = self._images = self._for_images = None
        if self._rule or (layout.chat_template and layout.chat_template.of_processor):
            self._whole = self._for_images = _attempt(self._load_whole)
        if self._rule and self._whole is None:
            self._images = _attempt(self._load_image_processor)
            self._for_images = self._images and _attempt(self._load_without_video)

    def compare(self) -> Iterator[str]:
        if isinstance(self._layout.template, Jinja):
            names = [name for name, chat in _CHATS.items() if self._same_ids(name, chat)]
            if not names:
                raise DatasetError(
                    "transformers could apply the chat template to none of the probes"
                )
            owner = "processor" if self._whole else "tokenizer"
            yield f"the {owner}'s apply_chat_template on {', '.join(names)}"
        if self._rule:
            yield from self._compare_images(self._rule)
            yield from self._compare_video(self._rule)

    def _compare_images(self, rule: ImageRule) -> Iterator[str]:
        ids = pixels = 0
        for size in _IMAGE_SIZES:
            name, picture, grid = (
                f"an image of {size[0]}x{size[1]}",
                _picture(size),
                rule.fit(size, None),
            )
            given = {"images": [[picture]]}
            ids += self._same_ids(name, _about(Slot(grid)), **given)
            pixels += self._same_pixels(name, [picture], grid, rule.placeholder, **given)
        owner = "processor" if self._for_images else "image processor"
        for what, count in (("ids", ids), ("pixels", pixels)):
            if count:
                yield f"the {owner}'s {what} for {count} images"
            else:
                self.left_out.append(f"images' {what}, since {self._why_not(what)}")

    def _why_not(self, what: str) -> str:
        if what == "ids" and not isinstance(self._layout.template, Jinja):
            return f"the template is {self._layout.settings.template}"
        if not (self._for_images or (what == "pixels" and self._images)):
            return "the model's processor does not load"
        return "the template or the processor refuses the probes"

    def _compare_video(self, rule: ImageRule) -> Iterator[str]:
        if (video := self._layout.template.video) is None:
            self.left_out.append("videos, whose frames are given as images")
            return
        if self._whole is None:
            self.left_out.append(
                "videos, since their processor does not load: it needs torchvision"
            )
            return
        frames = [_picture(_VIDEO_SIZE, shade) for shade in _VIDEO_FRAMES]
        grid = video.fit(_VIDEO_SIZE, len(frames), None)
        clip = Clip(grid, len(frames), tuple(number / _VIDEO_RATE for number in _VIDEO_FRAMES))
        facts = {"fps": _VIDEO_RATE, "frames_indices": [*_VIDEO_FRAMES], "total_num_frames": 24}
        given = {
            "videos": [np.stack([*map(np.asarray, frames)])],
            "video_metadata": [facts],
            "do_sample_frames": False,
        }
        if self._same_ids("a video", _about(clip), **given) and self._same_pixels(
            "a video", frames, grid, video.placeholder, **given
        ):
            yield "the processor's ids and pixels for a video"
        else:
            self.left_out.append("videos, since the template or the processor refuses the probe")

    def _same_ids(self, name: str, chat: Chat, **media: Any) -> bool:
        """False if either side refuses the chat. A row like it is then refused too."""
        if not isinstance(jinja := self._layout.template, Jinja):
            return False
        try:
            ours = assemble(chat, self._layout).input_ids.tolist()
        except LayoutError:
            return False
        if (theirs := _attempt(lambda: self._ids(jinja, chat, media))) is None:
            return False
        _require_equal(self._layout, name, ours, theirs)
        return True

    def _ids(self, jinja: Jinja, chat: Chat, media: dict[str, Any]) -> list[int] | None:
        template, writing = self._layout.chat_template, jinja.messages(chat)
        assert template
        messages = writing.marks.unbounded([writing.of(*turn) for turn in enumerate(chat.turns)])
        # transformers adds the tokenizer's own, and 4.57 refuses to be given one twice.
        own = self._tokenizer.special_tokens_map | {TODAY: template.variables.get(TODAY)}
        options = {k: v for k, v in template.variables.items() if k not in own or own[k] != v}
        options |= {"tools": chat.tools or None, "add_generation_prompt": chat.awaits_answer}
        # The checkpoint's own is left for transformers to find, so that the choice is proved too.
        unloaded = template.of_processor and self._whole is None
        if unloaded or self._layout.settings.template == "file":
            with_tools = template.source_with_tools if chat.tools else ""
            options["chat_template"] = with_tools or template.source
        apply: Callable[..., Any] = (self._whole or self._tokenizer).apply_chat_template
        text = apply(messages, tokenize=False, **options)
        has_bos = text.startswith(self._tokenizer.bos_token or "\0")
        special = {"add_special_tokens": template.of_processor and not has_bos}
        if (encode := self._for_images if media else self._whole or self._tokenizer) is None:
            return None
        return list(np.ravel(encode(text=[text], **media, **special)["input_ids"]).tolist())

    def _same_pixels(
        self, name: str, frames: list[PIL.Image.Image], grid: Grid, text: str, **media: Any
    ) -> bool:
        """Those that `transformers_inputs` gives. False if no processor takes the probe."""
        processor, key = (
            self._images,
            "pixel_values_videos" if "videos" in media else "pixel_values",
        )
        if self._for_images:
            processor, media = self._for_images, media | {"text": [text]}
        if processor is None or (made := _attempt(lambda: processor(**media)[key])) is None:
            return False
        assert self._rule
        _require_alike(name, _our_pixels(frames, grid, self._rule), np.asarray(made))
        return True

    def _load_whole(self) -> Any:
        from transformers import AutoProcessor

        loaded = AutoProcessor.from_pretrained(self._checkpoint.location, trust_remote_code=False)
        return loaded if hasattr(loaded, "image_processor") else None

    def _load_image_processor(self) -> Any:
        import transformers

        location, options = self._checkpoint.location, {}
        size = self._checkpoint.configs["image"].get("size")
        # There, Qwen's processor on Pillow forgets the checkpoint's `size`.
        if transformers.__version__ < "5" and not isinstance(self._rule, TileRule) and size:
            names = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
            stated = self._checkpoint.configs["image"]
            options = {old: stated.get(old) or size.get(new) for old, new in names.items()}
        load: Callable[..., Any] = transformers.AutoImageProcessor.from_pretrained
        return load(location, trust_remote_code=False, **options)

    def _load_without_video(self) -> Any:
        """The processor's own class, let off the video processor that needs torchvision."""
        import transformers

        configs = self._checkpoint.configs
        named = (config.get("processor_class") for config in configs.values())
        own: Any
        if name := next(filter(None, named), None):
            own = getattr(transformers, name)
        else:
            config = transformers.CONFIG_MAPPING[self._layout.geometry.family]
            own = transformers.PROCESSOR_MAPPING[config]
        lenient = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
        taken = inspect.signature(own.__init__).parameters
        settings = {key: value for key, value in configs["processor"].items() if key in taken}
        parts = {"image_processor": self._images, "tokenizer": self._tokenizer}
        return lenient(**settings | parts | {"video_processor": None})


def _attempt(step: Callable[[], Any]) -> Any:
    """`None` if it fails. A template and a processor can raise anything."""
    with suppress(Exception):
        return step()
    return None


def _our_pixels(frames: list[PIL.Image.Image], grid: Grid, rule: ImageRule) -> NDArray[np.float32]:
    import torch

    from wds_load.adapters.patches import pixel_values
    from wds_load.adapters.tiles import cut_tiles

    stored, geometry = [(png_bytes(frame), grid) for frame in frames], rule.geometry
    if isinstance(rule, TileRule):
        return cut_tiles(stored, rule)[0].numpy()
    merged = min(len(frames), geometry.temporal_patch)
    return pixel_values(stored, merged, geometry, torch.device("cpu")).numpy()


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


def _about(image: Slot | Clip) -> Chat:
    return Chat([Turn("user", [image, "What is this?"]), _SAID])


def _picture(size: Size, shade: int = 0) -> PIL.Image.Image:
    """Smooth, and unlike itself when cropped, turned or taken out of order."""
    ramp = PIL.Image.linear_gradient("L")
    bands = ramp, ramp.rotate(90), PIL.Image.new("L", ramp.size, 10 * shade)
    return PIL.Image.merge("RGB", bands).resize(size)


def _require_equal(layout: Layout, name: str, ours: Sequence[int], theirs: Sequence[int]) -> None:
    if ours == theirs:
        return
    pairs = enumerate(zip(ours, theirs, strict=False))
    first = next((place for place, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    near = slice(max(0, first - _SHOWN_TOKENS), first + _SHOWN_TOKENS)
    sides = [
        f"{len(ids):,} tokens: {layout.vocabulary.decode(ids[near])!r} {ids[near]}"
        for ids in (ours, theirs)
    ]
    raise _difference(name, "ids", f"They part at token {first}", sides)


def _require_alike(name: str, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
    ours, theirs = np.squeeze(ours), np.squeeze(theirs)
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _PIXEL_TOLERANCE:
        sides = [
            f"shape {list(values.shape)}, mean {values.mean():.3f}, spread {values.std():.3f}"
            for values in (ours, theirs)
        ]
        raise _difference(name, "pixels", "They are", sides)


def _difference(name: str, what: str, how: str, sides: Sequence[str]) -> DatasetError:
    return DatasetError(
        f"for {name}, this build would not give the {what} that the model's own code gives. "
        f"{how}:\n  this build, {sides[0]}\n"
        f"  the model's own code, {sides[1]}\n"
        "Nothing was built. Please report this, with the model's name."
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers comments on each probe, and on each option that it passes to a template."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
