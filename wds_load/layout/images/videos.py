"""Finding the videos that a sample holds in its model's own form."""

from wds_load.format.sample import Sample
from wds_load.layout.disassemble import disassemble
from wds_load.layout.turns import Clip, Slot


def own_videos(sample: Sample) -> dict[range, Clip]:
    """The videos whose frames are merged, by their frames' indices in `sample.images`."""
    images, videos, first = sample.images, {}, 0
    if all(image.positions for image in images):
        return {}
    for part in (part for turn in disassemble(sample).turns for part in turn.parts):
        if isinstance(part, Clip):
            places = range(first, first + part.frames)
            if not all(images[place].positions for place in places):
                videos[places] = part
        first += part.frames if isinstance(part, Clip) else isinstance(part, Slot)
    return videos
