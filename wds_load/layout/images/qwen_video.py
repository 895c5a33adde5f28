"""Qwen-VL's videos. Frames are merged in twos, and an odd last one is merged with itself."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.grid import fit_grid
from wds_load.layout.images.rule import ImageRule, Size, Spelling, VideoRule
from wds_load.layout.images.settings import (
    BICUBIC,
    CLIP,
    HALVES,
    Normalisation,
    class_named,
    normalisation,
    require,
    stated,
)
from wds_load.layout.settings import VISION_END, VISION_START
from wds_load.layout.turns import Clip, LayoutError

MERGED = 2
# What the processors assume of frames that come without their times.
_ASSUMED_RATE = 24


def pixel_range(config: Mapping[str, Any], least: int, most: int) -> tuple[int, int]:
    """The least and most pixels. Qwen's `shortest_edge` and `longest_edge` are areas."""
    size = stated(config.get("size") or {}, shortest_edge=least, longest_edge=most)
    return (
        config.get("min_pixels") or size["shortest_edge"],
        config.get("max_pixels") or size["longest_edge"],
    )


class QwenVideo(VideoRule):
    token = "<|video_pad|>"
    placeholder = f"{VISION_START}{token}{VISION_END}"
    # transformers' video processor, and its defaults.
    _class: ClassVar[str]
    _patch: ClassVar[int]
    _normalisation: ClassVar[Normalisation]
    _sampling: ClassVar[Mapping[str, Any]]

    def __init__(self, images: ImageRule) -> None:
        self._images, self._geometry = images, images.geometry
        self._settings: Mapping[str, Any] = images.geometry.processor["video"]

    @classmethod
    def read(cls, config: Mapping[str, Any], images: Geometry) -> dict[str, Any]:
        """The video processor's settings.

        Frames pass through the same vision tower as images, so their patches must be alike.
        """
        class_named(config, "video", (cls._class,))
        cut = stated(config, patch_size=cls._patch, merge_size=2, temporal_patch_size=MERGED)
        mean, std = normalisation(config, cls._normalisation)
        require(
            {**config, **cut, "image_mean": mean, "image_std": std},
            "video",
            resample=BICUBIC,
            cap_pixels_per_frame=False,
            patch_size=images.patch,
            merge_size=images.merge,
            temporal_patch_size=MERGED,
            image_mean=images.mean,
            image_std=images.std,
        )
        if images.temporal_patch != MERGED:
            raise DatasetError(f"its image processor's temporal_patch_size is not {MERGED}")
        sampling = stated(config, num_frames=None, min_frames=4, max_frames=768, **cls._sampling)
        least, most = cls._pixel_range(config)
        return {"min_pixels": least, "max_pixels": most} | sampling

    def choose_frames(self, count: int, rate: float) -> list[int]:
        sampled = self._settings["do_sample_frames"] and count >= MERGED
        return self._sample(count, rate) if sampled else [*range(count)]

    def fit(self, size: Size, frames: int, cap: int | None) -> Grid:
        stored = self._images.stored_size(size, cap) if cap and max(size) > cap else size
        return self._fit(stored, frames)

    def _runs(self, clip: Clip) -> list[list[int]]:
        """For each merged frame, the tokens of the frames in it."""
        # Qwen3-VL's processor refuses it too, and a sample could not tell it from an image.
        if clip.frames < MERGED:
            raise LayoutError("a video has only one frame: give it as an image", "video too short")
        firsts = range(0, clip.frames, MERGED)
        return [[clip.grid.positions, 0][: clip.frames - first] for first in firsts]

    def _times(self, clip: Clip) -> tuple[float, ...]:
        if clip.times and len(clip.times) != clip.frames:
            raise LayoutError(f"a video has {clip.frames} frames and {len(clip.times)} times")
        return clip.times or tuple(frame / _ASSUMED_RATE for frame in range(clip.frames))

    @classmethod
    @abstractmethod
    def _pixel_range(cls, config: Mapping[str, Any]) -> tuple[int, int]: ...

    @abstractmethod
    def _sample(self, count: int, rate: float) -> list[int]: ...

    @abstractmethod
    def _fit(self, size: Size, frames: int) -> Grid: ...


class Qwen2Video(QwenVideo):
    """One run of tokens. The pixel range is each frame's, and time is told by rotary positions."""

    _class, _patch, _normalisation = "Qwen2VLVideoProcessor", 14, CLIP
    _sampling: ClassVar = {"do_sample_frames": False, "fps": None}

    def spell(self, clip: Clip) -> Spelling:
        return [VISION_START, *(count for run in self._runs(clip) for count in run), VISION_END]

    def seconds_per_step(self, clip: Clip) -> float | None:
        if "tokens_per_second" not in self._settings:
            return None
        times = self._times(clip)
        return MERGED * (times[-1] - times[0]) / (clip.frames - 1)

    def time_positions(self, clip: Clip) -> list[int]:
        # In the model's own precision, which decides where a product falls just short of a whole.
        steps = np.arange(math.ceil(clip.frames / MERGED), dtype=np.float32)
        if (seconds := self.seconds_per_step(clip)) is not None:
            steps *= np.float32(seconds) * np.float32(self._settings["tokens_per_second"])
        return [int(step) for step in steps]

    @classmethod
    def _pixel_range(cls, config: Mapping[str, Any]) -> tuple[int, int]:
        return pixel_range(config, 128 * 28 * 28, 768 * 28 * 28)

    def _sample(self, count: int, rate: float) -> list[int]:
        own, wanted = self._settings, count
        if own["num_frames"]:
            wanted = min(count, round(own["num_frames"] / MERGED) * MERGED)
        elif own["fps"]:
            wanted = min(
                max(count / rate * own["fps"], own["min_frames"]), own["max_frames"], count
            )
            wanted = int(wanted // MERGED) * MERGED
        return [int(np.float32(place * (count / wanted))) for place in range(wanted)]

    def _fit(self, size: Size, frames: int) -> Grid:
        limits = {name: self._settings[name] for name in ("min_pixels", "max_pixels")}
        return fit_grid(*size, None, replace(self._geometry, **limits))


class Qwen3Video(QwenVideo):
    """Each merged frame is written as an image, after its time. The pixel range is the video's."""

    _class, _patch, _normalisation = "Qwen3VLVideoProcessor", 16, HALVES
    _sampling: ClassVar = {"do_sample_frames": True, "fps": 2}

    def spell(self, clip: Clip) -> Spelling:
        times = self._times(clip)
        spelling: list[str | int] = []
        for number, run in enumerate(self._runs(clip)):
            own = times[number * MERGED : (number + 1) * MERGED]
            spelling += [f"<{(own[0] + own[-1]) / 2:.1f} seconds>{VISION_START}", *run, VISION_END]
        return spelling

    @classmethod
    def _pixel_range(cls, config: Mapping[str, Any]) -> tuple[int, int]:
        return pixel_range({"size": config.get("size")}, 128 * 32 * 32, 768 * 32 * 32)

    def _sample(self, count: int, rate: float) -> list[int]:
        own = self._settings
        by_rate = min(max(int(count / rate * own["fps"]), own["min_frames"]), own["max_frames"])
        places = np.linspace(0, count - 1, min(own["num_frames"] or by_rate, count))
        return [round(place) for place in places]

    def _fit(self, size: Size, frames: int) -> Grid:
        geometry, step = self._geometry, self._geometry.step
        least, most = self._settings["min_pixels"], self._settings["max_pixels"]
        sides = [size[1], size[0]]
        if min(sides) < step:
            sides = [int(side * (step / min(size))) for side in sides]
        frames += -frames % MERGED
        counts = [round(side / step) for side in sides]
        exact, rounded = frames * math.prod(sides), frames * math.prod(counts) * step**2
        if rounded > most:
            counts = [max(1, math.floor(side / math.sqrt(exact / most) / step)) for side in sides]
        elif rounded < least:
            counts = [math.ceil(side * math.sqrt(least / exact) / step) for side in sides]
        return Grid(counts[0], counts[1], geometry.merge, geometry.patch)
