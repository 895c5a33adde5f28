"""UniAR's encoder in plain PyTorch, for inference alone.

A pass is the patches of several images end to end, `[patches, hidden size]`. Only attention tells
the images apart, so every matrix product is one large call and nothing is padded. Nothing in a pass
waits for the device.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wds_build.encoders.protocol import Encoder, Pixels
from wds_build.encoders.uniar.attention import choose_attention, rotate
from wds_build.encoders.uniar.config import UniARConfig
from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry

_NORM_EPSILON = 1e-6
_ROTARY_BASE = 10000
# The build keeps no more passes than this under way.
_MAX_PASSES = 4
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


@dataclass(frozen=True)
class _Norm:
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, _NORM_EPSILON)


@dataclass(frozen=True)
class _Linear:
    weight: Tensor
    bias: Tensor
    #: The `approximate` of a GELU that follows, `tanh` or `none`. Empty for no GELU.
    gelu: str = ""

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32 and _HAS_ONEDNN:
            # The operator that `torch.compile` uses. On AMD's cores it takes a quarter less time.
            activation = "gelu" if self.gelu else "none"
            fused: Tensor = torch.ops.mkldnn._linear_pointwise(
                x, self.weight, self.bias, activation, [], self.gelu
            )
            return fused
        y = functional.linear(x, self.weight, self.bias)
        return functional.gelu(y, approximate=self.gelu) if self.gelu else y


@dataclass(frozen=True)
class _Mlp:
    norm: _Norm
    fc1: _Linear
    fc2: _Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(self.norm(x)))


@dataclass(frozen=True)
class _Block:
    norm: _Norm
    qkv: _Linear
    proj: _Linear
    mlp: _Mlp


@dataclass(frozen=True)
class _Weights:
    """Makes layers on a device from a checkpoint's tensors, and checks their shapes."""

    tensors: Mapping[str, Tensor]
    config: UniARConfig
    device: torch.device
    dtype: torch.dtype

    def patch_embedding(self) -> _Linear:
        """The 3-D convolution sees one frame twice, which is a linear layer summed over time."""
        config = self.config
        frames = (config.temporal_patch_size, config.patch_size, config.patch_size)
        kernel = self._tensor("patch_embed.proj.weight", config.hidden_size, 3, *frames)
        bias = self._tensor("patch_embed.proj.bias", config.hidden_size)
        channels_last = kernel.float().sum(2).permute(0, 2, 3, 1)
        return _Linear(channels_last.flatten(1).to(self.dtype), bias.to(self.dtype))

    def position_table(self) -> Tensor:
        """The position embeddings as a float32 image, `[1, hidden size, side, side]`."""
        side = math.isqrt(self.config.num_position_embeddings)
        table = self._tensor("pos_embed.weight", side * side, self.config.hidden_size)
        return table.float().view(1, side, side, -1).permute(0, 3, 1, 2)

    def block(self, name: str) -> _Block:
        hidden = self.config.hidden_size
        width = self.config.intermediate_size
        return _Block(
            norm=self._norm(f"{name}.norm1"),
            qkv=self._with_rotary_pairs(self._linear(f"{name}.attn.qkv", hidden, 3 * hidden)),
            proj=self._linear(f"{name}.attn.proj", hidden, hidden),
            mlp=_Mlp(
                self._norm(f"{name}.norm2"),
                self._linear(f"{name}.mlp.linear_fc1", hidden, width, gelu="tanh"),
                self._linear(f"{name}.mlp.linear_fc2", width, hidden),
            ),
        )

    def bit_projection(self, name: str) -> _Mlp:
        """Projects a block's output to `bsq_dim` values, whose signs are one level of the code."""
        width = self.config.bsq_hidden_dim
        return _Mlp(
            self._norm(f"{name}.norm"),
            self._linear(f"{name}.linear_fc1", self.config.hidden_size, width, gelu="none"),
            self._linear(f"{name}.linear_fc2", width, self.config.bsq_dim),
        )

    def _with_rotary_pairs(self, qkv: _Linear) -> _Linear:
        """Reorder the query and key outputs, so that the two values of a rotary pair are adjacent.

        The checkpoint pairs the first half of a head with the second. Side by side, the rotation
        is one complex product; and a query and a key reordered alike keep their dot product.
        """
        outputs = torch.arange(len(qkv.bias), device=self.device)
        halves = outputs.view(3, self.config.num_heads, 2, -1)
        queries_and_keys = halves[:2].transpose(2, 3).flatten()
        order = torch.cat((queries_and_keys, halves[2].flatten()))
        return _Linear(qkv.weight[order], qkv.bias[order])

    def _norm(self, name: str) -> _Norm:
        weight = self._tensor(f"{name}.weight", self.config.hidden_size)
        bias = self._tensor(f"{name}.bias", self.config.hidden_size)
        return _Norm(weight.to(self.dtype), bias.to(self.dtype))

    def _linear(self, name: str, inputs: int, outputs: int, gelu: str = "") -> _Linear:
        weight = self._tensor(f"{name}.weight", outputs, inputs)
        bias = self._tensor(f"{name}.bias", outputs)
        return _Linear(weight.to(self.dtype), bias.to(self.dtype), gelu)

    def _tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self.tensors or self.tensors[name].shape != shape:
            raise DatasetError(f"the encoder's weights have no {name} of shape {list(shape)}")
        return self.tensors[name].to(self.device)


class UniARNetwork:
    def __init__(
        self,
        config: UniARConfig,
        geometry: Geometry,
        tensors: Mapping[str, Tensor],
        device: str,
        dtype: str,
    ) -> None:
        self._config = config
        self._device = torch.device(device)
        self._dtype: torch.dtype = getattr(torch, dtype)

        weights = _Weights(tensors, config, self._device, self._dtype)
        self._patch_embedding = weights.patch_embedding()
        self._position_table = weights.position_table()
        self._blocks = [weights.block(f"blocks.{number}") for number in range(config.depth)]
        self._last_projection = weights.bit_projection("bsq_input_proj")
        self._deepstack_projections = [
            weights.bit_projection(f"bsq_input_proj_list_{number}")
            for number in range(len(config.deepstack_visual_indexes))
        ]

        # `(byte / 255 - mean) / std` as `byte * scale + shift`, for each byte of a patch.
        mean = torch.tensor(geometry.mean, device=device)
        std = torch.tensor(geometry.std, device=device)
        self._scale = (1 / (255 * std)).repeat(config.patch_size**2)
        self._shift = (-mean / std).repeat(config.patch_size**2)
        self._bit_values = torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], device=device).byte()

        self._positions = lru_cache(maxsize=16)(self._make_positions)
        heads = config.num_heads
        head_size = config.hidden_size // heads
        self._attention = choose_attention(self._device, self._dtype, heads, head_size)

    @torch.inference_mode()
    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        """The images' packed bits on the device: `[positions, levels, patches in one, bytes]`."""
        config = self._config
        patch = config.patch_size
        grids = [(image.shape[0] // patch, image.shape[1] // patch) for image in images]
        positions = [self._positions(rows, cols) for rows, cols in grids]
        embeddings = torch.cat([embedding for embedding, _ in positions])
        rotations = torch.cat([rotation for _, rotation in positions])
        attend = self._attention([rows * cols for rows, cols in grids], self._device)

        pixels = torch.addcmul(self._shift, self._patches(images), self._scale)
        x = self._patch_embedding(pixels.to(self._dtype)).add_(embeddings)
        deepstack_bits: list[Tensor] = []
        for number, block in enumerate(self._blocks):
            qkv = block.qkv(block.norm(x)).view(len(x), 3, config.num_heads, -1)
            x += block.proj(attend(rotate(qkv, rotations)))
            x += block.mlp(x)
            if number in config.deepstack_visual_indexes:
                projection = self._deepstack_projections[len(deepstack_bits)]
                deepstack_bits.append(projection(x) > 0)
        return self._pack([self._last_projection(x) > 0, *deepstack_bits])

    def _patches(self, images: Sequence[Pixels]) -> Tensor:
        """The images on the device, one patch a row, with the patches of a position adjacent.

        They are copied as bytes, which are a quarter the size of floats.
        """
        patch = self._config.patch_size
        merge = self._config.spatial_merge_size
        total = sum(image.size for image in images)
        staged = torch.empty(total, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        unfilled = staged.numpy()
        for image in images:
            # From `[row, patch row, y, column, patch column, x and channel]` to
            # `[row, column, patch row, patch column, y, x and channel]`.
            rows = image.shape[0] // (patch * merge)
            split = image.reshape(rows, merge, patch, -1, merge, patch * 3)
            ordered = split.transpose(0, 3, 1, 4, 2, 5)
            np.copyto(unfilled[: image.size].reshape(ordered.shape), ordered)
            unfilled = unfilled[image.size :]
        return staged.to(self._device, non_blocking=True).view(-1, patch * patch * 3)

    def _make_positions(self, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        """Position embeddings and complex rotary factors, for a grid of that many patches.

        They are `[patches, hidden size]` and `[patches, head size / 2]`, in `_patches`' order.
        """
        config = self._config
        merge = config.spatial_merge_size
        row_by_row = torch.arange(rows * cols, device=self._device)
        order = row_by_row.view(rows // merge, merge, -1, merge).transpose(1, 2).flatten()

        table = functional.interpolate(
            self._position_table, (rows, cols), mode="bilinear", align_corners=True
        )
        embeddings = table[0].permute(1, 2, 0).flatten(0, 1)[order]

        # Half of a head's pairs turn with the patch's row, and half with its column.
        pairs_per_axis = config.hidden_size // config.num_heads // 4
        exponents = torch.arange(pairs_per_axis, device=self._device) / pairs_per_axis
        frequencies = _ROTARY_BASE**-exponents
        coordinates = torch.stack((order // cols, order % cols), 1)
        angles = (coordinates[:, :, None] * frequencies).flatten(1)
        return embeddings.to(self._dtype), torch.complex(angles.cos(), angles.sin())

    def _pack(self, levels: list[Tensor]) -> Tensor:
        """Pack each level's bits, `[patches, bsq_dim]`, into bytes with the first bit highest."""
        _, patches, width = self._config.codes.shape
        bits = torch.stack([level.view(-1, patches, width) for level in levels], 1)
        whole_bytes = torch.unflatten(functional.pad(bits, (0, -width % 8)), -1, (-1, 8))
        return (whole_bytes * self._bit_values).sum(-1, dtype=torch.uint8)


def overlapping(network: UniARNetwork, device: str) -> Encoder:
    """An encoder that returns a future at once, so that the next pass can begin."""
    if device == "cpu":
        return _side_by_side(network)
    if device.startswith("cuda"):
        return _queued(network)
    return network


def _side_by_side(network: UniARNetwork) -> Encoder:
    """Run passes in parallel on a CPU, each on its share of the cores.

    The threads of one pass meet after every operation, so all of them wait whenever an image worker
    has taken one's core. Separate passes never wait for each other.
    """
    cores = torch.get_num_threads()
    passes = min(cores, _MAX_PASSES)
    pool = ThreadPoolExecutor(
        passes, "wds-encoder", initializer=torch.set_num_threads, initargs=(cores // passes,)
    )
    return lambda images: pool.submit(network, images)


def _queued(network: UniARNetwork) -> Encoder:
    """Queue passes on a GPU, each followed at once by the copy of its codes to the host.

    A copy made when the codes are wanted would wait for every later pass, and leave the GPU idle.
    """
    waiter = ThreadPoolExecutor(1, "wds-encoder")

    def when_copied(codes: Tensor, copied: torch.cuda.Event) -> Tensor:
        copied.synchronize()
        return codes

    def encode(images: Sequence[Pixels]) -> Future[Tensor]:
        on_gpu = network(images)
        on_host = on_gpu.to("cpu", non_blocking=True)
        # A blocking event sleeps. Any other keeps a core busy.
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(on_gpu.device))
        return waiter.submit(when_copied, on_host, copied)

    return encode
