"""The probes through the model's own tokenizer and processor, beside our ids and pixels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from wds_build.media.images import png_bytes
from wds_build.model.model import Model
from wds_build.model.proof.differences import require_alike, require_equal
from wds_build.model.proof.probes import (
    CHATS,
    IMAGE_SIZES,
    TEXT,
    VIDEO_FRAMES,
    VIDEO_RATE,
    VIDEO_SIZE,
    about,
    picture,
)
from wds_build.model.proof.processors import (
    attempt,
    load_image_processor,
    load_whole,
    load_without_video,
)
from wds_load.errors import DatasetError
from wds_load.format.sample import Grid
from wds_load.layout.assemble import Layout, assemble
from wds_load.layout.images.rule import ImageRule
from wds_load.layout.images.tiles import TileRule
from wds_load.layout.templates.jinja import Jinja
from wds_load.layout.templates.jinja.sandbox import TODAY
from wds_load.layout.turns import Chat, Clip, LayoutError, Slot, Turn


class Reference:
    """As much of the model's processor as loads, and else its tokenizer."""

    def __init__(self, model: Model, layout: Layout) -> None:
        assert model.checkpoint
        self._layout, self._tokenizer, checkpoint = layout, model.reference, model.checkpoint
        self._has_own_form = model.own_form is not None
        # Codes, and the images of layout 1, are not for the model's own processor.
        self._rule = layout.images if layout.geometry.family else None
        #: What was not compared, and why.
        self.left_out: list[str] = []
        self._whole = self._images = self._for_images = None
        of_processor = layout.chat_template and layout.chat_template.of_processor
        if self._rule or of_processor or self._has_own_form:
            self._whole = self._for_images = attempt(lambda: load_whole(checkpoint))
        if (rule := self._rule) and self._whole is None:
            self._images = attempt(lambda: load_image_processor(checkpoint, rule))
            parts = layout.geometry.family, self._images, self._tokenizer
            self._for_images = self._images and attempt(
                lambda: load_without_video(checkpoint, *parts)
            )

    def compare(self) -> Iterator[str]:
        if self._has_own_form:
            yield from self._compare_own_form()
        if isinstance(self._layout.template, Jinja):
            names = [name for name, chat in CHATS.items() if self._same_ids(name, chat)]
            if not names:
                raise DatasetError(
                    "transformers could apply the chat template to none of the probes"
                )
            owner = "processor" if self._whole else "tokenizer"
            yield f"the {owner}'s apply_chat_template on {', '.join(names)}"
        if self._rule:
            yield from self._compare_images(self._rule)
            yield from self._compare_video(self._rule)

    def _compare_own_form(self) -> Iterator[str]:
        """Compare the ids of a text and an image, with no template.

        The processor writes the BOS.
        """
        if self._whole is None:
            self.left_out.append("images' ids, since the model's processor does not load")
            return
        layout = replace(self._layout, settings=replace(self._layout.settings, template="plain"))
        rule, added = layout.image_rule(), layout.vocabulary.added
        for size in IMAGE_SIZES:
            chat = Chat([Turn("user", [TEXT, Slot(rule.fit(size, None))])])
            ours = assemble(chat, layout).input_ids
            # The model itself puts the ends of rows, like the codes, in the placeholders' stead.
            ours[ours == added.get(layout.settings.row_end or "")] = added[rule.token]
            made = self._whole(text=[TEXT + rule.placeholder], images=[picture(size)])
            name = f"an image of {size[0]}x{size[1]}"
            require_equal(layout, name, ours.tolist(), np.ravel(made["input_ids"]).tolist())
        yield f"the processor's ids for a text and {len(IMAGE_SIZES)} images"

    def _compare_images(self, rule: ImageRule) -> Iterator[str]:
        ids = pixels = 0
        for size in IMAGE_SIZES:
            name, shown, grid = (
                f"an image of {size[0]}x{size[1]}",
                picture(size),
                rule.fit(size, None),
            )
            given = {"images": [[shown]]}
            ids += self._same_ids(name, about(Slot(grid)), **given)
            pixels += self._same_pixels(name, [shown], grid, rule.placeholder, **given)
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
        frames = [picture(VIDEO_SIZE, shade) for shade in VIDEO_FRAMES]
        grid = video.fit(VIDEO_SIZE, len(frames), None)
        clip = Clip(grid, len(frames), tuple(number / VIDEO_RATE for number in VIDEO_FRAMES))
        facts = {"fps": VIDEO_RATE, "frames_indices": [*VIDEO_FRAMES], "total_num_frames": 24}
        given = {
            "videos": [np.stack([*map(np.asarray, frames)])],
            "video_metadata": [facts],
            "do_sample_frames": False,
        }
        if self._same_ids("a video", about(clip), **given) and self._same_pixels(
            "a video", frames, grid, video.placeholder, **given
        ):
            yield "the processor's ids and pixels for a video"
        else:
            self.left_out.append("videos, since the template or the processor refuses the probe")

    def _same_ids(self, name: str, chat: Chat, **media: Any) -> bool:
        """Compare a chat's ids, and raise if they differ. False if either side refuses the chat."""
        if not isinstance(jinja := self._layout.template, Jinja):
            return False
        try:
            ours = assemble(chat, self._layout).input_ids.tolist()
        except LayoutError:
            return False
        if (theirs := attempt(lambda: self._ids(jinja, chat, media))) is None:
            return False
        require_equal(self._layout, name, ours, theirs)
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
        # A processor cannot find one that only its tokenizer has.
        unloaded = template.of_processor and not getattr(self._whole, "chat_template", None)
        if unloaded or self._layout.settings.template == "file":
            with_tools = template.source_with_tools if chat.tools else ""
            options["chat_template"] = with_tools or template.source
        apply: Callable[..., Any] = (self._whole or self._tokenizer).apply_chat_template
        text = apply(messages, tokenize=False, **options)
        has_bos = text.startswith(self._tokenizer.bos_token or "\0")
        if self._has_own_form and not has_bos and version("transformers") < "5":
            # That Emu3 processor writes a BOS for each image, so none here. Later ones write one.
            text = self._tokenizer.bos_token + text
        special = {"add_special_tokens": template.of_processor and not has_bos}
        if (encode := self._for_images if media else self._whole or self._tokenizer) is None:
            return None
        return list(np.ravel(encode(text=[text], **media, **special)["input_ids"]).tolist())

    def _same_pixels(
        self, name: str, frames: list[PIL.Image.Image], grid: Grid, text: str, **media: Any
    ) -> bool:
        """Compare the pixels of `transformers_inputs`. False if no processor takes the probe."""
        processor, key = (
            self._images,
            "pixel_values_videos" if "videos" in media else "pixel_values",
        )
        if self._for_images:
            processor, media = self._for_images, media | {"text": [text]}
        if processor is None or (made := attempt(lambda: processor(**media)[key])) is None:
            return False
        assert self._rule
        require_alike(name, _our_pixels(frames, grid, self._rule), np.asarray(made))
        return True


def _our_pixels(frames: list[PIL.Image.Image], grid: Grid, rule: ImageRule) -> NDArray[np.float32]:
    import torch

    from wds_load.adapters.patches import pixel_values
    from wds_load.adapters.tiles import cut_tiles

    stored, geometry = [(png_bytes(frame), grid) for frame in frames], rule.geometry
    if isinstance(rule, TileRule):
        return cut_tiles(stored, rule)[0].numpy()
    merged = min(len(frames), geometry.temporal_patch)
    return pixel_values(stored, merged, geometry, torch.device("cpu")).numpy()
