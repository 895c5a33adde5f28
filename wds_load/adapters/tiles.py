"""The pixel arguments of models that take square tiles, made by transformers' image processors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wds_load.adapters.pictures import decode_picture, in_threads, stored_images
from wds_load.batch.batch import Batch
from wds_load.errors import DatasetError
from wds_load.format.sample import Grid
from wds_load.layout.images.gemma3 import Gemma3Rule
from wds_load.layout.images.smolvlm import SmolVLMRule
from wds_load.layout.images.tiles import TileRule


def tile_inputs(batch: Batch, rule: TileRule) -> dict[str, Any]:
    tiles = cut_tiles([image for s in batch.samples for image in stored_images(s)], rule)
    return _ARGUMENTS.get(type(rule), _flat)(batch, tiles)


def cut_tiles(images: Sequence[tuple[bytes, Grid]], rule: TileRule) -> list[Tensor]:
    """Each image's `[tiles, channel, height, width]`."""
    processor = _image_processor(rule)

    def cut(image: tuple[bytes, Grid]) -> Tensor:
        # transformers 4 would take the rows of an image a few pixels high for its channels.
        made = processor(images=[decode_picture(image[0])], input_data_format="channels_last")
        values = np.asarray(made["pixel_values"])
        tiles = torch.from_numpy(values.reshape(-1, *values.shape[-3:]))
        if len(tiles) != rule.count_tiles(image[1]):
            raise DatasetError(
                f"the installed {type(processor).__name__} cuts an image into {len(tiles)} tiles, "
                f"and its sample has tokens for {rule.count_tiles(image[1])}"
            )
        return tiles

    return in_threads(cut, images)


def _image_processor(rule: TileRule) -> Any:
    """The Pillow image processor, which needs no torchvision. transformers 4 omits its suffix."""
    import transformers

    geometry, name = rule.geometry, rule.geometry.processor["class"]
    if name not in rule.image_processors:
        raise DatasetError(f"dataset.json names {name!r}, no image processor of {geometry.family}")
    make = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    return make(image_mean=[*geometry.mean], image_std=[*geometry.std], **rule.arguments)


def _flat(batch: Batch, tiles: list[Tensor]) -> dict[str, Any]:
    return {"pixel_values": torch.cat(tiles).to(batch.device)}


def _with_token_types(batch: Batch, tiles: list[Tensor]) -> dict[str, Any]:
    """Gemma 3's arguments. Its token types let an image's tokens attend to its later ones."""
    # In a packed row, its sliding layers look those up by a token's place in its own sample.
    if batch.packed:
        raise DatasetError(
            "in a packed row, Gemma 3 takes the wrong tokens for its images and lets them see "
            "ahead: load with buckets=True instead of pack=True"
        )
    return _flat(batch, tiles) | {"token_type_ids": batch.image_sequence_mask.long()}


def _by_row(batch: Batch, tiles: list[Tensor]) -> dict[str, Any]:
    """SmolVLM's arguments: each row's tiles, padded with zeros that the model passes over."""
    rows: list[list[Tensor]] = [[] for _ in range(len(batch.input_ids))]
    remaining = iter(tiles)
    for sample, (row, _) in zip(batch.samples, batch.places, strict=True):
        rows[row] += [tile for _ in sample.images for tile in next(remaining)]
    shape = len(rows), max(map(len, rows))
    values = torch.zeros(*shape, *tiles[0].shape[1:], device=batch.device)
    mask = torch.zeros(*shape, *tiles[0].shape[2:], device=batch.device, dtype=torch.int64)
    for row, own in enumerate(rows):
        if own:
            values[row, : len(own)], mask[row, : len(own)] = torch.stack(own).to(batch.device), 1
    return {"pixel_values": values, "pixel_attention_mask": mask}


_ARGUMENTS: dict[type[TileRule], Callable[[Batch, list[Tensor]], dict[str, Any]]] = {
    SmolVLMRule: _by_row,
    Gemma3Rule: _with_token_types,
}
