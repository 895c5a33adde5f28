"""The parity check: a few probe chats and images, laid out by us and by the model's own code.

It runs before the first shard. A difference stops the build, since a model that is trained on other
ids than it is later given shows no error.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from importlib.metadata import version
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from tokenizers import Tokenizer

from wds_build.encoders.processors import stored_processor
from wds_build.media.images import png_bytes
from wds_build.model import Model
from wds_build.model.tokenizer import chat_template, quiet_logging, sources_of
from wds_load.codecs.checkpoint import Checkpoint, family_of
from wds_load.errors import DatasetError
from wds_load.format.manifest import TOKENIZER_NAME
from wds_load.format.sample import Grid
from wds_load.layout.assemble import Layout, assemble, assemble_document
from wds_load.layout.images.grids import GridRule
from wds_load.layout.images.processors import PROBES, ProcessorRule, explained, rebuild
from wds_load.layout.images.rule import ImageRule, Size
from wds_load.layout.images.tiles import SmolVLMRule
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.templates.jinja_template import JinjaTemplate
from wds_load.layout.templates.renderer import TODAY
from wds_load.layout.turns import (
    Chat,
    Clip,
    LayoutError,
    SizedTurn,
    Slot,
    Thought,
    ToolCall,
    Turn,
    shared_length,
)

# Scripts with combining marks, digits and runs of white space are where tokenizers go apart.
_TEXT = "Add 1234 to नमस्ते, สวัสดี, 你好 and café:\n\n    if x:  return 'y'"
_QUESTION: SizedTurn = Turn("user", [_TEXT])
_ANSWER: SizedTurn = Turn("assistant", ["It is\n  done."])
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A name."}}}
_FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": _SCHEMA}
_CALL = ToolCall("weather", {"city": "Oslo"}, "a1b2c3d4e")
_RESULT: SizedTurn = Turn("tool", ["Rain."], fields={"name": _CALL.name, "tool_call_id": _CALL.id})
_CHATS = {
    "one turn": Chat([_QUESTION, _ANSWER]),
    "many turns": Chat([_QUESTION, _ANSWER, Turn("user", ["And now?"]), _ANSWER]),
    "a system prompt": Chat([Turn("system", ["Be brief."]), _QUESTION, _ANSWER]),
    "a thought": Chat([_QUESTION, Turn("assistant", [Thought("Hm.", "field"), "Yes."])]),
    "a prompt": Chat([_QUESTION], awaits_answer=True),
    "tools": Chat(
        [_QUESTION, Turn("assistant", [_CALL]), _RESULT, _ANSWER],
        [{"type": "function", "function": _FUNCTION}],
    ),
}
_IMAGES = {"an image of 333x250": (333, 250), "an image of 90x700": (90, 700)}
_VIDEO_SIZE = (333, 250)
_VIDEO_FPS = 10
_VIDEO_FRAMES = (0, 6, 12, 18)

_JANUS_PROMPT = "use_default_system_prompt"
_SHOWN_TOKENS = 12
# On average, once normalised. Pillow and torchvision resample a little differently.
_PIXEL_TOLERANCE = 0.01


def check_parity(model: Model) -> list[str]:
    """The report's lines on the template and on what was compared. A difference is raised."""
    template = model.layout.settings.template
    lines = [f"template: {template}"]
    if model.checkpoint is None:
        return lines
    with quiet_logging():
        check = _ParityCheck(model, model.checkpoint)
        check.run()
    compared = "; ".join(check.compared) or "nothing was compared"
    lines.append(f"equal to the model's own code: {compared}")
    if check.skipped:
        lines.append(f"not compared: {'; '.join(check.skipped)}")
    if model.layout.chat_template is None and (chats := _chats_unlike_own_template(model)):
        lines.append(
            f"notice: the model's own chat template gives other tokens than {template} "
            f"for {', '.join(chats)}. --template model uses its own."
        )
    jinja = model.layout.template
    if isinstance(jinja, JinjaTemplate) and (unnamed := jinja.ends_that_do_not_stop()):
        lines.append(
            f"answers end on {' or '.join(unnamed)}, which the model's generation_config.json does "
            "not name: our trainers and transformers_inputs(batch, model=model) add it"
        )
    if _differs_from_tokenizer_file(model.checkpoint, model.reference):
        lines.append(
            f"notice: transformers {version('transformers')} splits some texts otherwise than the "
            "model's tokenizer.json does. The build follows transformers: train, serve and append "
            "with a version that does the same."
        )
    return lines


class _ParityCheck:
    """Compares with as much of the model's processor as loads, and else with its tokenizer."""

    def __init__(self, model: Model, checkpoint: Checkpoint) -> None:
        #: In words: what was found equal, and what was not compared and why.
        self.compared: list[str] = []
        self.skipped: list[str] = []
        self._model = model
        self._tokenizer = model.reference
        self._layout = layout = _bare_layout(model)
        self._is_emu3 = bool(model.native_layout) and family_of(checkpoint) == "emu3"
        # Codes and plain grids are not for the model's own processor.
        self._rule = rule = layout.images if layout.geometry.family else None

        #: The whole processor, with its chat template and its video side.
        self._processor = None
        is_processors_template = layout.chat_template and layout.chat_template.of_processor
        if rule or is_processors_template or model.native_layout:
            self._processor = _attempt(lambda: _load_processor(checkpoint))
        if layout.settings.template == "file" and hasattr(self._processor, _JANUS_PROMPT):
            # A user's template takes the place of the system prompt too.
            setattr(self._processor, _JANUS_PROMPT, False)
        #: A processor for texts with images, and the part of one that takes images alone.
        self._media_processor = self._processor
        self._image_processor = None
        if rule and self._processor is None:
            self._image_processor = _attempt(lambda: _load_image_processor(checkpoint, rule))
        if self._image_processor:
            # Without its video processor, which needs torchvision.
            parts = (self._tokenizer, self._image_processor)
            self._media_processor = _attempt(
                lambda: rebuild(stored_processor(checkpoint, {}), *parts)
            )

    def run(self) -> None:
        if self._is_emu3:
            self._compare_native_layout()
        else:
            self._compare_text()
        if self._model.native_layout and self._layout.geometry.family == "janus":
            self._compare_drawing()
        if isinstance(self._layout.template, JinjaTemplate):
            self._compare_chats()
        if self._rule:
            self._compare_images(self._rule)
            self._compare_video()

    def _compare_text(self) -> None:
        ours = assemble_document(_TEXT, self._layout).input_ids.tolist()[:-1]
        theirs = self._tokenizer(_TEXT).input_ids[: len(ours)]
        _require_equal_ids(self._layout, "a plain text", ours, theirs)
        self.compared.append("the tokenizer on a plain text")

    def _compare_native_layout(self) -> None:
        """Compare the ids of a text and an image, with no template. The processor writes a BOS."""
        if self._processor is None:
            self.skipped.append("images' ids, since the model's processor does not load")
            return
        layout = replace(self._layout, settings=replace(self._layout.settings, template="plain"))
        rule = layout.image_rule()
        added = layout.vocabulary.added
        for name, size in _IMAGES.items():
            chat = Chat([Turn("user", [_TEXT, Slot(rule.fit(size, None))])])
            ours = assemble(chat, layout).input_ids
            # The model itself puts the ends of rows, like the codes, in the placeholders' stead.
            ours[ours == added.get(layout.settings.row_end or "")] = added[rule.token]
            made = self._processor(text=[_TEXT + rule.placeholder], images=[_picture(size)])
            _require_equal_ids(layout, name, ours.tolist(), np.ravel(made["input_ids"]).tolist())
        self.compared.append(f"the processor's ids for a text and {len(_IMAGES)} images")

    def _compare_drawing(self) -> None:
        """Compare the ids before an image that Janus draws with the prompt that it draws from."""
        jinja = self._layout.template
        if self._layout.settings.template != "model" or self._processor is None:
            return
        assert isinstance(jinja, JinjaTemplate)
        prompt = self._their_text(jinja, _CHATS["a prompt"])
        theirs = np.ravel(self._processor(text=[prompt], generation_mode="image")["input_ids"])
        image = Slot(self._layout.image_rule().fit(PROBES[0][0], None))
        ours = assemble(Chat([_QUESTION, Turn("assistant", [image])]), self._layout)
        before = ours.input_ids[: ours.images[0].span.start]
        _require_equal_ids(self._layout, "a drawn image", before.tolist(), theirs.tolist())
        self.compared.append("the processor's prompt for drawing")

    def _compare_chats(self) -> None:
        names = [name for name, chat in _CHATS.items() if self._compare_ids(name, chat)]
        if not names:
            raise DatasetError("transformers could apply the chat template to none of the probes")
        owner = "processor" if self._processor else "tokenizer"
        self.compared.append(f"the {owner}'s apply_chat_template on {', '.join(names)}")

    def _compare_images(self, rule: ImageRule) -> None:
        counts = {"ids": 0, "pixels": 0}
        options = {}
        if isinstance(rule, ProcessorRule):
            options = {"images_kwargs": rule.stored.options}
            self._compare_tensors(rule)
            del counts["pixels"]
        for name, size in _IMAGES.items():
            image = _picture(size)
            grid = rule.fit(size, None)
            media = {"images": [[image]]} | options
            if self._compare_ids(name, _chat_about(Slot(grid)), **media):
                counts["ids"] += 1
            if "pixels" in counts and self._compare_pixels(
                name, [image], grid, rule.placeholder, **media
            ):
                counts["pixels"] += 1
        both = _chat_about(*(Slot(rule.fit(size, None)) for size in _IMAGES.values()))
        pictures = [_picture(size) for size in _IMAGES.values()]
        self._compare_ids("two images in one turn", both, images=[pictures], **options)
        owner = "processor" if self._media_processor else "image processor"
        for what, count in counts.items():
            if count:
                self.compared.append(f"the {owner}'s {what} for {count} images")
            else:
                self.skipped.append(f"images' {what}, since {self._why_skipped(what)}")

    def _why_skipped(self, what: str) -> str:
        if what == "ids" and not isinstance(self._layout.template, JinjaTemplate):
            return f"the template is {self._layout.settings.template}"
        if self._media_processor or (what == "pixels" and self._image_processor):
            return "the template or the processor refuses the probes"
        return "the model's processor does not load"

    def _compare_video(self) -> None:
        video = self._layout.template.video
        if video is None:
            self.skipped.append("videos, whose frames are given as images")
            return
        if self._processor is None:
            self.skipped.append("videos, since their processor does not load: it needs torchvision")
            return
        frames = [_picture(_VIDEO_SIZE, shade) for shade in _VIDEO_FRAMES]
        grid = video.fit(_VIDEO_SIZE, len(frames), None)
        times = tuple(number / _VIDEO_FPS for number in _VIDEO_FRAMES)
        metadata = {"fps": _VIDEO_FPS, "frames_indices": [*_VIDEO_FRAMES], "total_num_frames": 24}
        media = {
            "videos": [np.stack([np.asarray(frame) for frame in frames])],
            "video_metadata": [metadata],
            "do_sample_frames": False,
        }
        chat = _chat_about(Clip(grid, len(frames), times))
        ids_compared = self._compare_ids("a video", chat, **media)
        if ids_compared and self._compare_pixels(
            "a video", frames, grid, video.placeholder, **media
        ):
            self.compared.append("the processor's ids and pixels for a video")
        else:
            self.skipped.append("videos, since the template or the processor refuses the probe")

    def _compare_ids(self, name: str, chat: Chat, **media: Any) -> bool:
        """Raise if a chat's ids differ. Returns False if either side refuses the chat."""
        jinja = self._layout.template
        if not isinstance(jinja, JinjaTemplate):
            return False
        # An answer with loss gets an end token, even where the template has none.
        chat = replace(chat, turns=[replace(turn, loss=False) for turn in chat.turns])
        try:
            ours = assemble(chat, self._layout).input_ids.tolist()
        except LayoutError:
            return False
        theirs = _attempt(lambda: self._their_ids(self._their_text(jinja, chat), media))
        if theirs is None:
            return False
        _require_equal_ids(self._layout, name, ours, theirs)
        return True

    def _their_text(self, jinja: JinjaTemplate, chat: Chat) -> str:
        template = self._layout.chat_template
        assert template
        # transformers adds the tokenizer's own, and 4.57 refuses to be given one twice.
        own = self._tokenizer.special_tokens_map | {TODAY: template.variables.get(TODAY)}
        options = {k: v for k, v in template.variables.items() if k not in own or own[k] != v}
        options |= {"tools": chat.tools or None, "add_generation_prompt": chat.awaits_answer}
        # The checkpoint's own is left for transformers to find, so that the choice is checked too.
        # A processor cannot find one that only its tokenizer has.
        is_hidden = template.of_processor and not getattr(self._processor, "chat_template", None)
        if is_hidden or self._layout.settings.template == "file":
            with_tools = template.source_with_tools if chat.tools else ""
            options["chat_template"] = with_tools or template.source
        owner = self._processor or self._tokenizer

        def render(typed: bool) -> str:
            messages = jinja.plain_messages(chat, typed)
            return str(owner.apply_chat_template(messages, tokenize=False, **options))

        # Users give typed parts, unless the template makes no placeholder of one.
        text: str = _attempt(lambda: render(typed=True)) or ""
        for rule in (self._rule, jinja.video):
            if rule and (rule.token in text or rule.placeholder in text):
                return text
        return render(typed=False)

    def _their_ids(self, text: str, media: dict[str, Any]) -> list[int] | None:
        template = self._layout.chat_template
        assert template
        has_bos = text.startswith(self._tokenizer.bos_token or "\0")
        if self._is_emu3 and not has_bos and version("transformers") < "5":
            # That Emu3 processor writes a BOS for each image, so none here. Later ones write one.
            text = self._tokenizer.bos_token + text
        encode = self._media_processor if media else self._processor or self._tokenizer
        if encode is None:
            return None
        # As `apply_chat_template`, which otherwise leaves that to the processor.
        adds_bos = template.of_processor and not has_bos
        made = encode(text=[text], **media | ({} if adds_bos else {"add_special_tokens": False}))
        return list(np.ravel(made["input_ids"]).tolist())

    def _compare_pixels(
        self, name: str, frames: list[PIL.Image.Image], grid: Grid, text: str, **media: Any
    ) -> bool:
        """Raise if `transformers_inputs` gives other pixels. False if no processor takes these."""
        key = "pixel_values_videos" if "videos" in media else "pixel_values"
        processor = self._media_processor or self._image_processor
        if processor is None:
            return False
        if self._media_processor:
            media["text"] = [text]
        theirs = _attempt(lambda: processor(**media)[key])
        if theirs is None:
            return False
        assert self._rule
        _require_close_pixels(name, key, _our_pixels(frames, grid, self._rule), np.array(theirs))
        return True

    def _compare_tensors(self, rule: ProcessorRule) -> None:
        """Compare all that the rebuilt processor gives. Only this shows that it is the model's."""
        images = [_picture(size) for size in PROBES[1]]
        options = {"images_kwargs": rule.stored.options, "return_tensors": "pt"}
        try:
            if self._media_processor is None:
                raise DatasetError("its processor does not load")
            theirs = self._media_processor(text=[rule.placeholder * 2], images=[images], **options)
        except Exception as error:
            raise DatasetError(
                f"{self._model.name}, a {rule.geometry.family} model, cannot be given images: "
                f"{explained(error)}. For text alone, add --vision none"
            ) from None
        _, ours = rule.processor.run([images], theirs["input_ids"].tolist())
        for argument, values in ours.items():
            _require_close_pixels("two images", argument, values, theirs[argument])
        self.compared.append("the processor's tensors for 2 images")


def _bare_layout(model: Model) -> Layout:
    """The build's layout without the flags that add to a chat, which the model's own code lacks."""
    native = model.native_layout.options if model.native_layout else {}
    settings = LayoutSettings(model.layout.settings.template, **native)
    template = model.layout.chat_template
    if template:
        # transformers can print no other date.
        today = {TODAY: datetime.now().isoformat()}
        template = replace(template, variables=template.variables | today)
    return replace(model.layout, settings=settings, chat_template=template)


def _chat_about(*images: Slot | Clip) -> Chat:
    return Chat([Turn("user", [*images, "What is this?"]), _ANSWER])


def _picture(size: Size, shade: int = 0) -> PIL.Image.Image:
    """A smooth probe image that changes when it is cropped, turned or taken out of order."""
    ramp = PIL.Image.linear_gradient("L")
    bands = (ramp, ramp.rotate(90), PIL.Image.new("L", ramp.size, 10 * shade))
    return PIL.Image.merge("RGB", bands).resize(size)


def _our_pixels(frames: list[PIL.Image.Image], grid: Grid, rule: ImageRule) -> NDArray[np.float32]:
    import torch

    from wds_load.adapters.pixels import cut_tiles, pixel_values

    stored = [(png_bytes(frame), grid) for frame in frames]
    if isinstance(rule, SmolVLMRule):
        return cut_tiles(stored, rule)[0].numpy()
    merged_frames = min(len(frames), rule.geometry.temporal_patch)
    return pixel_values(stored, merged_frames, rule.geometry, torch.device("cpu")).numpy()


def _chats_unlike_own_template(model: Model) -> list[str]:
    """The probes for which the model's own template gives another text than the build's."""
    sources = sources_of(model.own_template)
    if not sources:
        return []
    inline_thought = Chat([_QUESTION, Turn("assistant", [Thought("Hm."), "Yes."])])
    differing = []
    with suppress(DatasetError):
        own = replace(
            model.layout,
            settings=replace(model.layout.settings, template="model"),
            chat_template=chat_template(sources, {}, model.own_template),
        )
        for name, chat in (_CHATS | {"a thought": inline_thought}).items():
            with suppress(LayoutError):
                if _text_of(chat, model.layout) != _text_of(chat, own):
                    differing.append(name)
    return differing


def _text_of(chat: Chat, layout: Layout) -> str:
    return layout.vocabulary.decode(assemble(chat, layout).input_ids.tolist()).rstrip()


def _differs_from_tokenizer_file(checkpoint: Checkpoint, loaded: Any) -> bool:
    """transformers 5 builds many tokenizers from their class, and heeds only part of the file."""
    path = checkpoint.find(TOKENIZER_NAME)
    saved = _attempt(lambda: Tokenizer.from_file(str(path))) if path else None
    if saved is None:
        return False
    saved.no_padding()
    saved.no_truncation()
    text = _TEXT + "\n\n1. Mix [\n    20, 3]"
    loaded_ids: list[int] = loaded(text, add_special_tokens=False).input_ids
    return loaded_ids != list(saved.encode(text, add_special_tokens=False).ids)


def _require_equal_ids(
    layout: Layout, probe: str, ours: Sequence[int], theirs: Sequence[int]
) -> None:
    if ours == theirs:
        return
    first = shared_length(ours, theirs)
    near = slice(max(0, first - _SHOWN_TOKENS), first + _SHOWN_TOKENS)
    sides = [
        f"{len(ids):,} tokens: {layout.vocabulary.decode(ids[near])!r} {ids[near]}"
        for ids in (ours, theirs)
    ]
    raise _difference(probe, "ids", f"They part at token {first}", *sides)


def _floats(values: Any) -> NDArray[np.float32]:
    """An array, a tensor of any type, or a list of either, without its sides of length 1."""
    if isinstance(values, list):
        return np.concatenate([np.zeros(0, np.float32), *(_floats(v).ravel() for v in values)])
    return np.squeeze(
        np.asarray(values.float() if hasattr(values, "float") else values, np.float32)
    )


def _require_close_pixels(probe: str, argument: str, ours: Any, theirs: Any) -> None:
    ours = _floats(ours)
    theirs = _floats(theirs)
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _PIXEL_TOLERANCE:
        sides = [
            f"shape {list(values.shape)}, mean {values.mean():.3f}, spread {values.std():.3f}"
            for values in (ours, theirs)
        ]
        raise _difference(probe, "pixels", f"Their {argument} are", *sides)


def _difference(probe: str, what: str, how: str, ours: str, theirs: str) -> DatasetError:
    return DatasetError(
        f"for {probe}, this build would not give the {what} that the model's own code gives. "
        f"{how}:\n  this build, {ours}\n  the model's own code, {theirs}\n"
        "Nothing was built. Please report this, with the model's name."
    )


def _attempt(step: Callable[[], Any]) -> Any:
    """The step's result, or `None` if it fails. A template and a processor can raise anything."""
    with suppress(Exception):
        return step()
    return None


def _load_processor(checkpoint: Checkpoint) -> Any:
    from transformers import AutoProcessor

    loaded = AutoProcessor.from_pretrained(checkpoint.location, trust_remote_code=False)
    return loaded if hasattr(loaded, "image_processor") else None


def _load_image_processor(checkpoint: Checkpoint, rule: ImageRule) -> Any:
    import transformers

    stated = checkpoint.configs["image"]
    size = stated.get("size")
    options = {}
    # There, Qwen's processor on Pillow forgets the checkpoint's `size`.
    if transformers.__version__ < "5" and isinstance(rule, GridRule) and size:
        options["min_pixels"] = stated.get("min_pixels") or size.get("shortest_edge")
        options["max_pixels"] = stated.get("max_pixels") or size.get("longest_edge")
    load: Callable[..., Any] = transformers.AutoImageProcessor.from_pretrained
    return load(checkpoint.location, trust_remote_code=False, **options)
