"""Samples from trajectories written by hand, through the builder's own steps."""

import dataclasses
import hashlib

import numpy as np

from tests.making import picture
from wds_build.config import BuildConfig
from wds_build.model import open_model
from wds_build.pipeline.sample_builder import SampleBuilder
from wds_build.rows.normalise import normalise
from wds_build.trajectory import Image, Trajectory
from wds_load.format.manifest import CodeSpec
from wds_load.format.record import Origin, decode_sample, encode_sample
from wds_load.layout.turns import Thought, Turn

PAD, IM_START, IM_END, VISION_START, VISION_END, IMAGE_PAD = range(256, 262)


def image(cols=2, rows=1, seed=0):
    return Image(picture(32 * cols, 32 * rows, seed))


def talk(prompt, response, rejected=None):
    turns = [Turn("user", prompt), Turn("assistant", response)]
    if rejected is None:
        return Trajectory(turns)
    return Trajectory(turns, [Turn("assistant", rejected)], kind="pair")


def code_of(pixels, spec):
    """Stored codes that follow from the picture alone, so that a mixed-up image shows."""
    rng = np.random.default_rng(list(hashlib.sha256(pixels.tobytes()).digest()))
    shape = (pixels.shape[0] * pixels.shape[1] // 1024, *spec.shape)
    if spec.type == "bits":
        return np.packbits(rng.integers(0, 2, shape, np.uint8), axis=-1).tobytes()
    return rng.integers(0, np.iinfo(spec.dtype).max + 1, shape).astype(spec.dtype).tobytes()


def drafted(*trajectories, codes: CodeSpec | None = None, layout=None, **settings):
    """With the built-in tokenizer. Sample n has the id n and the task `task{n}`."""
    config = BuildConfig(**{"vision": "codes"} | settings)
    model = open_model("builtin", BuildConfig(vision=config.vision))
    own_layout = dataclasses.replace(model.layout, settings=layout or config.layout)
    model = dataclasses.replace(model, settings=config, layout=own_layout)
    if codes:
        model = dataclasses.replace(model, vision=dataclasses.replace(model.vision, codes=codes))
    builder, samples = SampleBuilder(model), []
    for number, trajectory in enumerate(trajectories):
        origin = Origin(f"{number:024x}", f"task{number}")
        pending = builder.prepare(builder.draft(normalise(trajectory), origin))
        stored = [code_of(pixels, model.vision.codes) for pixels in pending.to_encode]
        samples.append(decode_sample(encode_sample(builder.finish(pending, stored))))
    return samples


def varied(**settings):
    """Samples with one, zero, three and zero generated images; the last has no image at all."""
    steps = [Thought("a"), image(1, 1, 4), image(3, 2, 5), Thought("b"), image(1, 4, 6), "far"]
    return drafted(
        talk(["Where?", image(2, 1, 1)], [Thought("look"), image(2, 3, 2), Thought("so"), "left"]),
        talk([image(1, 2, 3), "And what is this?"], ["a wall"]),
        talk(["Draw the way."], steps),
        talk(["Two and two?"], ["four"]),
        **settings,
    )
