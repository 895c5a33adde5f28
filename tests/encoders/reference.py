"""UniAR's encoder from transformers' own Qwen3-VL blocks: shares no code with the builder's."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

HALF = (0.5, 0.5, 0.5)
# Every size differs from the tiny checkpoint's, and 20 bits do not fill their bytes.
OTHER_SIZES = {
    "depth": 3,
    "hidden_size": 72,
    "intermediate_size": 40,
    "num_heads": 3,
    "patch_size": 8,
    "spatial_merge_size": 3,
    "temporal_patch_size": 3,
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [1],
    "bsq_dim": 20,
    "bsq_hidden_dim": 24,
}


class Projection(nn.Module):
    def __init__(self, hidden, wide, bits):
        super().__init__()
        self.norm = nn.LayerNorm(hidden, eps=1e-6)
        self.linear_fc1, self.linear_fc2 = nn.Linear(hidden, wide), nn.Linear(wide, bits)

    def forward(self, x):
        return self.linear_fc2(nn.functional.gelu(self.linear_fc1(self.norm(x))))


class ReferenceEncoder(nn.Module):
    """Random weights. Called with one `[height, width, 3]` picture, it gives unpacked bits."""

    def __init__(self, sizes):
        super().__init__()
        torch.manual_seed(0)
        self.sizes, taps = sizes, sizes["deepstack_visual_indexes"]
        config = Qwen3VLVisionConfig(**{k: v for k, v in sizes.items() if "bsq" not in k})
        config._attn_implementation = "sdpa"
        self.tower = Qwen3VLVisionModel(config)
        # The codes are taken before the mergers, so those need not run.
        self.tower.merger = nn.Identity()
        self.tower.deepstack_merger_list = nn.ModuleList(nn.Identity() for _ in taps)
        names = ["bsq_input_proj", *(f"bsq_input_proj_list_{k}" for k in range(len(taps)))]
        shape = sizes["hidden_size"], sizes["bsq_hidden_dim"], sizes["bsq_dim"]
        self.levels = nn.ModuleDict({name: Projection(*shape) for name in names})
        # At the usual small scale attention is nearly uniform, and would hide a wrong rotation.
        for name, weight in self.named_parameters():
            if weight.dim() > 1:
                nn.init.normal_(weight, std=1.5 * weight[0].numel() ** -0.5)
            elif name.endswith("bias"):
                nn.init.normal_(weight, std=0.1)
        self.eval()

    @torch.inference_mode()
    def forward(self, picture, mean=HALF, std=HALF):
        patch, merge = self.sizes["patch_size"], self.sizes["spatial_merge_size"]
        rows, cols = picture.shape[0] // patch, picture.shape[1] // patch
        pixels = (torch.tensor(picture) / 255 - torch.tensor(mean)) / torch.tensor(std)
        blocks = pixels.view(rows // merge, merge, patch, cols // merge, merge, patch, 3)
        patches = blocks.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, patch, patch)
        frames = patches.expand(-1, -1, self.sizes["temporal_patch_size"], -1, -1).flatten(1)
        like = self.tower.pos_embed.weight
        found = self.tower(frames.to(like), torch.tensor([[1, rows, cols]], device=like.device))
        # transformers 4 returns a pair.
        if not isinstance(found, tuple):
            found = found.last_hidden_state, found.deepstack_features
        states = [found[0], *found[1]]
        bits = [level(x) > 0 for level, x in zip(self.levels.values(), states, strict=True)]
        return torch.stack([b.view(-1, merge**2, b.shape[-1]) for b in bits], 1).to(torch.uint8)


def save_checkpoint(reference, folder, mean=HALF, std=HALF):
    """The encoder's part of a UniAR checkpoint."""
    encoder = Path(folder, "bsq_encoder")
    encoder.mkdir(parents=True)
    weights = reference.tower.state_dict() | reference.levels.state_dict()
    save_file(weights, encoder / "model.safetensors")
    (encoder / "config.json").write_text(json.dumps(reference.sizes))
    processor = {"image_mean": mean, "image_std": std, "size": {"shortest_edge": 65536}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
