"""The sizes of UniAR's image tokenizer."""

from dataclasses import dataclass

from wds_load.format.manifest import CodeSpec


@dataclass(frozen=True)
class UniARConfig:
    """The sizes in the encoder's `config.json`. The defaults are the published model's."""

    depth: int = 27
    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_heads: int = 16
    patch_size: int = 16
    spatial_merge_size: int = 2
    temporal_patch_size: int = 2
    num_position_embeddings: int = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    bsq_dim: int = 64
    bsq_hidden_dim: int = 8192
    hidden_act: str = "gelu_pytorch_tanh"

    @property
    def codes(self) -> CodeSpec:
        """A position's code is bits, `[levels, patches in the position, bsq_dim]`."""
        levels = 1 + len(self.deepstack_visual_indexes)
        return CodeSpec("bits", (levels, self.spatial_merge_size**2, self.bsq_dim))
