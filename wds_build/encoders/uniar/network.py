"""Qwen3-VL's vision transformer with binary spherical quantisation, for inference alone.

A pass is the patches of several images end to end. Only attention tells them apart, so every
matrix product is one large call and nothing is padded. Nothing here waits for the device.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wds_build.encoders.protocol import Pixels
from wds_build.encoders.uniar.attention import choose_attention, rotate
from wds_build.encoders.uniar.config import UniARConfig
from wds_build.encoders.uniar.layers import Layer, linear, norm
from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry


class UniARNetwork:
    def __init__(
        self,
        config: UniARConfig,
        geometry: Geometry,
        weights: Mapping[str, Tensor],
        device: str,
        dtype: str,
    ) -> None:
        self._config, self._device = config, torch.device(device)
        self._dtype: torch.dtype = getattr(torch, dtype)
        hidden, patch = config.hidden_size, config.patch_size

        def weight(name: str, *shape: int) -> Tensor:
            if name not in weights or weights[name].shape != shape:
                raise DatasetError(f"the encoder's weights have no {name} of shape {list(shape)}")
            return weights[name].to(self._device)

        def layer(name: str, *shape: int) -> Layer:
            pair = weight(f"{name}.weight", *shape), weight(f"{name}.bias", shape[0])
            return pair[0].to(self._dtype), pair[1].to(self._dtype)

        def mlp(before: str, name: str, width: int, out: int) -> list[Layer]:
            first, second = f"{name}.linear_fc1", f"{name}.linear_fc2"
            return [layer(before, hidden), layer(first, width, hidden), layer(second, out, width)]

        # The convolution sees one frame twice, which is one linear layer summed over time.
        kernel = weight(
            "patch_embed.proj.weight", hidden, 3, config.temporal_patch_size, patch, patch
        )
        self._embed = (
            kernel.float().sum(2).permute(0, 2, 3, 1).flatten(1).to(self._dtype),
            weight("patch_embed.proj.bias", hidden).to(self._dtype),
        )
        side = math.isqrt(config.num_position_embeddings)
        table = weight("pos_embed.weight", side * side, hidden).float()
        self._table = table.view(1, side, side, hidden).permute(0, 3, 1, 2)
        mean, std = (torch.tensor(v, device=self._device) for v in (geometry.mean, geometry.std))
        self._scale = (1 / (255 * std)).repeat(patch * patch)
        self._shift = (-mean / std).repeat(patch * patch)
        self._bit_values: Tensor = 2 ** torch.arange(
            7, -1, -1, dtype=torch.uint8, device=self._device
        )

        self._blocks = [
            [
                layer(f"{name}.norm1", hidden),
                self._pair_up(layer(f"{name}.attn.qkv", 3 * hidden, hidden)),
                layer(f"{name}.attn.proj", hidden, hidden),
                *mlp(f"{name}.norm2", f"{name}.mlp", config.intermediate_size, hidden),
            ]
            for name in (f"blocks.{n}" for n in range(config.depth))
        ]
        taps = range(len(config.deepstack_visual_indexes))
        self._levels = [
            mlp(f"{name}.norm", name, config.bsq_hidden_dim, config.bsq_dim)
            for name in ("bsq_input_proj", *(f"bsq_input_proj_list_{k}" for k in taps))
        ]
        self._tables = lru_cache(maxsize=16)(self._make_tables)
        heads = config.num_heads
        self._attention = choose_attention(self._device, self._dtype, heads, hidden // heads)

    @torch.inference_mode()
    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        config = self._config
        grids = [(i.shape[0] // config.patch_size, i.shape[1] // config.patch_size) for i in images]
        lengths = [rows * cols for rows, cols in grids]
        positions, rotations = map(torch.cat, zip(*(self._tables(*g) for g in grids), strict=True))
        pixels = torch.addcmul(self._shift, self._patches(images), self._scale).to(self._dtype)
        attend = self._attention(lengths, self._device)

        x = linear(pixels, self._embed).add_(positions)
        tapped: list[Tensor] = []
        for number, (norm1, project, out, norm2, widen, narrow) in enumerate(self._blocks):
            qkv = linear(norm(x, norm1), project).view(len(x), 3, config.num_heads, -1)
            x += linear(attend(rotate(qkv, rotations)), out)
            x += linear(linear(norm(x, norm2), widen, "tanh"), narrow)
            if number in config.deepstack_visual_indexes:
                tapped.append(_bits(x, self._levels[1 + len(tapped)]))
        levels = [_bits(x, self._levels[0]), *tapped]

        per_position = [level.view(-1, *config.codes.shape[1:]) for level in levels]
        bits = functional.pad(torch.stack(per_position, 1), (0, -config.bsq_dim % 8))
        return (torch.unflatten(bits, -1, (-1, 8)) * self._bit_values).sum(-1, dtype=torch.uint8)

    def _patches(self, images: Sequence[Pixels]) -> Tensor:
        """The images on the device, one patch a row, with the patches of a merged block adjacent.

        They are copied as bytes, which are a quarter the size of floats.
        """
        patch, merge = self._config.patch_size, self._config.spatial_merge_size
        total, width = sum(image.size for image in images), patch * patch * 3
        staged = torch.empty(total, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        flat, start = staged.numpy(), 0
        for image in images:
            rows = image.shape[0] // (patch * merge)
            blocks = image.reshape(rows, merge, patch, -1, merge, patch * 3)
            ordered = blocks.transpose(0, 3, 1, 4, 2, 5)
            np.copyto(flat[start : start + image.size].reshape(ordered.shape), ordered)
            start += image.size
        return staged.to(self._device, non_blocking=True).view(-1, width)

    def _make_tables(self, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        """A grid's position embeddings and rotary factors, in the order of `_patches`."""
        config, merge = self._config, self._config.spatial_merge_size
        grid = torch.arange(rows * cols, device=self._device)
        order = grid.view(rows // merge, merge, -1, merge).transpose(1, 2).flatten()
        table = functional.interpolate(
            self._table, (rows, cols), mode="bilinear", align_corners=True
        )
        added = table[0].permute(1, 2, 0).flatten(0, 1)[order]
        quarter = config.hidden_size // config.num_heads // 4
        frequencies = 10000 ** -(torch.arange(quarter, device=self._device) / quarter)
        places = torch.stack((order // cols, order % cols), 1)
        angles = (places[:, :, None] * frequencies).flatten(1)
        return added.to(self._dtype), torch.complex(angles.cos(), angles.sin())

    def _pair_up(self, qkv: Layer) -> Layer:
        """Reorder the query and key outputs, so that the two values of a rotary pair are adjacent.

        The rotation is then one complex product, and a query and a key reordered alike keep
        their dot product.
        """
        heads = self._config.num_heads
        order = torch.arange(len(qkv[1]), device=self._device).view(3, heads, 2, -1)
        order = torch.cat((order[:2].transpose(2, 3).flatten(), order[2].flatten()))
        return qkv[0][order], qkv[1][order]


def _bits(x: Tensor, level: list[Layer]) -> Tensor:
    before, widen, narrow = level
    return linear(linear(norm(x, before), widen, "none"), narrow) > 0
