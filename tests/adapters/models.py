"""Tiny transformers models with random weights, large enough that every input moves the logits."""

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
)

from tests.batch.drafting import IMAGE_PAD, VISION_END, VISION_START

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
}
BUILTIN_IDS = {
    "image_token_id": IMAGE_PAD,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}


def llama(attention="sdpa", vocabulary=264):
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=vocabulary, attn_implementation=attention, **TEXT)
    return LlamaForCausalLM(config).eval()


def qwen3_vl(attention="sdpa", real_tokens=False, **text):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    config = Qwen3VLConfig(
        text_config=TEXT
        | {"vocab_size": 151936 if real_tokens else 264, "rope_scaling": rope}
        | text,
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 32,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
            "initializer_range": 0.2,
        },
        attn_implementation=attention,
        **({} if real_tokens else BUILTIN_IDS),
    )
    return Qwen3VLForConditionalGeneration(config).eval()
