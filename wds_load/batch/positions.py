"""Qwen-VL's rotary positions: text advances three axes together, an image spreads over two."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry
from wds_load.format.sample import PlacedImage, Sample
from wds_load.layout.images import image_rule
from wds_load.layout.images.videos import own_videos


def three_axis_positions(sample: Sample, geometry: Geometry | None = None) -> NDArray[np.int64]:
    """`[3, length]`, from 0. Only `geometry` knows how Qwen2-VL and Qwen2.5-VL count time."""
    positions = np.empty((3, len(sample)), np.int64)
    token = following = 0
    for image, times in _blocks(sample, geometry):
        start, grid = image.span.start, image.grid
        if image.positions != grid.positions or image.runs or (token and start == token):
            raise DatasetError(
                f"sample {sample.sample_id} has no three-axis positions: its images are not plain "
                "grids, or it has a video and is in no batch of a Loader or a Mixture"
            )
        first = following + start - token
        positions[:, token:start] = np.arange(following, first)
        block = np.stack(np.meshgrid(times, range(grid.rows), range(grid.cols), indexing="ij"))
        token, following = start + block[0].size, first + int(block.max()) + 1
        positions[:, start:token] = block.reshape(3, -1) + first
    positions[:, token:] = np.arange(following, following + len(sample) - token)
    return positions


def _blocks(sample: Sample, geometry: Geometry | None) -> Iterator[tuple[PlacedImage, list[int]]]:
    """Each run of image tokens: its first image, and where in time each of its frames is."""
    rule = image_rule(geometry) if geometry else None
    blocks = {place: [0] for place, image in enumerate(sample.images) if image.positions}
    for places, clip in own_videos(sample).items():
        if times := rule and rule.video and rule.video.time_positions(clip):
            blocks = {place: own for place, own in blocks.items() if place not in places}
            blocks[places.start] = times
    return ((sample.images[place], blocks[place]) for place in sorted(blocks))
