"""A tiny Qwen3-VL with the names, shapes and faults of UniAR's own parts, and a slow reference."""

import inspect

import torch
from torch import nn
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextDecoderLayer

from tests.adapters.models import qwen3_vl
from tests.batch.drafting import IMAGE_PAD


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(256), nn.Linear(256, 32)

    def forward(self, signs):
        return self.out(self.norm(signs))


class Tower(nn.Module):
    """It has no `forward`, so pixels cannot be what a test passes on."""

    def __init__(self):
        super().__init__()
        self.blocks, self.bsq_input_proj = nn.Linear(1, 1), nn.Linear(1, 1)
        self.bsq_output_proj = Projection()
        for level in range(3):
            self.add_module(f"bsq_output_proj_list_{level}", Projection())

    def bsq_indices_to_features(self, bits, with_merger):
        signs = bits.view(-1, 4, 256).bfloat16() * 2 - 1
        _, _, *levels = self.children()
        main, *deep = (level(signs[:, n]) for n, level in enumerate(levels))
        return main, deep


class StandIn(nn.Module):
    def __init__(self, attention):
        super().__init__()
        qwen = qwen3_vl(attention, num_hidden_layers=3)
        self.config, self.generation_config = qwen.config, qwen.generation_config
        self.model, self.lm_head = qwen.model, qwen.lm_head
        self.config.vision_config.deepstack_visual_indexes = [0, 1, 2]
        self.config.vision_config.bsq_dim = 64
        self.model.visual, self.output_layer_vistok = Tower(), nn.Linear(32, 2048)
        self.visual_decoder = nn.ModuleList([Qwen3VLTextDecoderLayer(self.config.text_config, 0)])

    def visual_transformer_pred(self, hidden, attention_mask, position_ids):
        """The mask reaches the layers as it came."""
        turns = self.model.language_model.rotary_emb(hidden, position_ids)
        for layer in self.visual_decoder:
            hidden = layer(hidden, position_embeddings=turns, attention_mask=attention_mask)
        return self.output_layer_vistok(hidden[:, -1])


def uniar(attention="sdpa"):
    return StandIn(attention).eval()


def own_positions(model, ids, mask, grids):
    """transformers' three axes, which share no code with a batch's."""
    index = model.model.get_rope_index
    typed = "mm_token_type_ids" in inspect.signature(index).parameters
    types = {"mm_token_type_ids": (ids == IMAGE_PAD).int()} if typed else {}
    return index(ids, image_grid_thw=grids, attention_mask=mask, **types)[0]


@torch.no_grad()
def slow_log_probs(model, sample, hidden_from=()):
    """Of one sample alone, layer by layer. No token but itself sees a column in `hidden_from`."""
    backbone, tower = model.model.language_model, model.model.visual
    ids, bits = torch.tensor(sample.input_ids), torch.tensor(sample.visual_codes)
    places = range(len(ids))
    seen = [[k == q or (k < q and k not in hidden_from) for k in places] for q in places]
    mask = torch.tensor(seen).float().log()[None, None]
    hidden, is_image = backbone.embed_tokens(ids[None]), ids == IMAGE_PAD
    levels = [m for name, m in tower.named_children() if name.startswith("bsq_output_proj")]
    hooks = [level.register_forward_pre_hook(lambda _, x: x[0].float()) for level in levels]
    hidden[0, is_image], deep = tower.bsq_indices_to_features(bits, with_merger=True)
    for hook in hooks:
        hook.remove()
    grids = torch.tensor(sample.image_grid_thw)
    turns = backbone.rotary_emb(hidden, own_positions(model, ids[None], None, grids))
    for number, layer in enumerate([*backbone.layers, *model.visual_decoder]):
        if number == len(backbone.layers):
            text = model.lm_head(backbone.norm(hidden))[0].log_softmax(-1)
        hidden = layer(hidden, position_embeddings=turns, attention_mask=mask)
        if number < len(deep):
            hidden[0, is_image] += deep[number]
    codes = model.output_layer_vistok(hidden)[0].view(len(ids), -1, 2).log_softmax(-1)

    found = torch.zeros(len(ids))
    for place in (sample.labels != -100).nonzero()[0]:
        found[place] = text[place - 1, ids[place]]
    for place, own in zip(is_image.nonzero()[:, 0], bits.flatten(1).long(), strict=True):
        if sample.generated_sequence_mask[place]:
            found[place] = codes[place - 1, range(len(own)), own].sum()
    return found
