"""The flags for images, sequence length and token layout, which fill `SampleSettings`."""

import argparse
import json
from typing import Any

from PIL import ImageColor

from wds_build.flags.fields import from_flags
from wds_build.pipeline.settings import DEFAULT_CAP, SampleSettings
from wds_load.format.codes import FLOAT_TYPES
from wds_load.layout.settings import IMAGE_PAD, VISION_END, VISION_START, LayoutSettings
from wds_load.terminal import positive

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def sample_settings(flags: argparse.Namespace) -> SampleSettings:
    layout = from_flags(LayoutSettings, flags, template=LayoutSettings.template)
    # Naming the default is no change to a build.
    store_as = None if flags.store_as == "png" else flags.store_as
    return from_flags(SampleSettings, flags, layout=layout, store_as=store_as)


def add_sample_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("images and length").add_argument
    add(
        "--vision",
        choices=("codes", "pixels", "none"),
        help="store images as codes, as PNG and JPEG bytes, or refuse them (default: the model's)",
    )
    add(
        "--code-type",
        choices=FLOAT_TYPES,
        help="how to store codes that are floats (default: as the encoder says; float16 for a VAE)",
    )
    add(
        "--keep-images",
        action=argparse.BooleanOptionalAction,
        help="store the images beside their codes (default: no)",
    )
    add(
        "--store-as",
        choices=("png", "jpeg"),
        help="how to store an image that the build has changed: png (default), or the smaller jpeg",
    )
    add(
        "--max-long-edge",
        type=positive,
        metavar="PIXELS",
        help=f"shrink larger images (default {DEFAULT_CAP}; no cap with --vision pixels)",
    )
    add("--max-sequence-length", type=positive, metavar="TOKENS", help="default 32768")
    add(
        "--overflow",
        choices=("shrink", "truncate"),
        help="for a longer sample: try smaller images (default), or cut the completion's end",
    )
    add(
        "--crop",
        type=positive,
        metavar="PIXELS",
        help="fill this square with the centre of every image, as Chameleon (512) expects",
    )
    add("--canvas", type=positive, metavar="PIXELS", help="fit generated images on this square")
    add(
        "--canvas-background",
        type=_colour,
        metavar="COLOUR",
        help="a grey level, R,G,B, #rrggbb or a name (default 128)",
    )

    add = parser.add_argument_group("token layout").add_argument
    add(
        "--template",
        help="model (the checkpoint's own), FILE.jinja, chatml, or for base models raw or plain "
        "(default: model, but chatml with codes)",
    )
    add(
        "--template-option",
        dest="template_options",
        action="append",
        type=_option,
        metavar="NAME=VALUE",
        help="a variable of the chat template, such as enable_thinking=false; may be repeated",
    )
    add("--system-prompt", metavar="TEXT", help="for rows with none of their own (default: none)")
    add(
        "--scaffold",
        metavar="TEXT",
        help=f"what announces a generated image (default {LayoutSettings.scaffold!r})",
    )
    add("--separator", metavar="TEXT", help="between the pieces of a response (default: nothing)")
    add("--answer-wrapper", metavar="TEXT", help="such as '<answer>{answer}</answer>'")
    add(
        "--allow-token",
        dest="allow_tokens",
        action="append",
        metavar="TOKEN",
        help="where a row spells this added token, it means the token; may be repeated",
    )
    add(
        "--add-control-tokens",
        action=argparse.BooleanOptionalAction,
        help="append the control tokens that the tokenizer lacks (default: no)",
    )

    add = parser.add_argument_group("the tokens of an image's codes").add_argument
    add(
        "--image-start",
        metavar="TOKENS",
        help=f"before an image; may hold {{rows}} and {{cols}} (default {VISION_START})",
    )
    add("--image-end", metavar="TOKENS", help=f"after an image (default {VISION_END})")
    add("--image-placeholder", metavar="TOKEN", help=f"at each position (default {IMAGE_PAD})")
    add("--row-end", metavar="TOKEN", help="after each row of codes (default: nothing)")
    add(
        "--image-end-loss",
        action=argparse.BooleanOptionalAction,
        help="train on the end of a generated image and of each of its rows (default: no)",
    )
    add(
        "--code-offset",
        type=int,
        metavar="ID",
        help="write index codes into input_ids and labels, starting at this id",
    )


def _option(text: str) -> tuple[str, Any]:
    """The value is JSON, Python's spelling of a constant, or else a string."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form enable_thinking=false")
    try:
        return name, json.loads(_CONSTANTS.get(value, value))
    except ValueError:
        return name, value


def _colour(text: str) -> tuple[int, ...]:
    levels = [level.strip() for level in text.split(",")]
    try:
        if not all(level.isdecimal() for level in levels):
            return ImageColor.getrgb(text)[:3]
        if len(levels) in (1, 3) and max(map(int, levels)) <= 255:
            return tuple(map(int, levels * (3 // len(levels))))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a grey level, R,G,B, #rrggbb or a name")
