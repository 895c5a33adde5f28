"""A tiny checkpoint, processor and model of each family, all made by transformers' own classes.

Nothing here uses this project's code.
"""

import json
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.templates.stock import stock_templates

HAS_TORCHVISION = find_spec("torchvision") is not None
VOCABULARY = 448
PACKS_NO_IMAGES = ("gemma3",)
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
# The shape of InternVL's own, which trl does not ship.
INTERNVL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<IMG_CONTEXT>\n' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
CHATML = ("<|im_start|>", "<|im_end|>")
SQUARE = {"height": 32, "width": 32}


@dataclass(frozen=True)
class Family:
    """`ids` names the token behind each id in the model's config."""

    template: str
    tokens: tuple
    ids: dict
    config: dict
    processor_class: str
    image_class: str
    image: dict
    processor: dict = field(default_factory=dict)
    tokenizer: dict = field(default_factory=dict)
    video_class: str = ""
    video: dict = field(default_factory=dict)


def qwen(template, processor, text, tower, patch, video):
    marks = {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    }
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    cut = {"patch_size": patch, "merge_size": 2, "temporal_patch_size": 2}
    cut |= {"image_mean": [0.5, 0.45, 0.4], "image_std": [0.25, 0.3, 0.35]}
    tower = {"depth": 2, "num_heads": 2, "hidden_size": 32, "patch_size": patch} | tower
    return Family(
        template,
        (*CHATML, *marks.values(), "<think>", "</think>"),
        marks,
        {"text_config": TEXT | text | {"rope_scaling": rope}, "vision_config": tower},
        processor,
        "Qwen2VLImageProcessor",
        cut | {"min_pixels": 3136, "max_pixels": 50_000},
        video_class=video[0],
        video=cut | {"size": {"shortest_edge": video[1], "longest_edge": video[2]}},
    )


def qwen2(processor, **tower):
    return qwen("qwen2_5_vl", processor, {}, tower, 14, ("Qwen2VLVideoProcessor", 3136, 20_000))


def qwen3(template, text, **tower):
    tower |= {"intermediate_size": 32, "out_hidden_size": 32, "num_position_embeddings": 16}
    video = ("Qwen3VLVideoProcessor", 16_000, 200_000)
    return qwen(template, "Qwen3VLProcessor", text, tower, 16, video)


def smolvlm(name, template, labels, video_class=""):
    return Family(
        template,
        (*CHATML, "<end_of_utterance>", "<fake_token_around_image>", "<image>", *labels),
        {"image_token_id": "<image>"},
        {"text_config": TEXT, "vision_config": TOWER, "scale_factor": 2, "pad_token_id": 0},
        f"{name}Processor",
        f"{name}ImageProcessor",
        {"size": {"longest_edge": 110}, "max_image_size": {"longest_edge": 32}},
        {"image_seq_len": 4},
        video_class=video_class,
    )


def llava(image_class, image, tower="clip_vision_model", strategy="default"):
    chosen = {"vision_feature_select_strategy": strategy}
    return Family(
        "llava_next",
        ("<s>", "</s>", "<image>"),
        {"image_token_id": "<image>"},
        {"text_config": TEXT, "vision_config": TOWER | {"model_type": tower}} | chosen,
        "LlavaProcessor",
        image_class,
        image,
        {"patch_size": 8, "num_additional_image_tokens": int("clip" in tower)} | chosen,
        {"bos_token": "<s>"},
    )


GEMMA_MARKS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
INTERNVL_MARKS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
LABELS = ("<global-img>", *(f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)))
CROP = {"size": {"shortest_edge": 36}, "crop_size": SQUARE}
#: By model type. A second word tells apart checkpoints of one type.
FAMILIES = {
    "qwen2_vl": qwen2("Qwen2VLProcessor", embed_dim=32),
    "qwen2_5_vl": qwen2(
        "Qwen2_5_VLProcessor",
        intermediate_size=32,
        out_hidden_size=32,
        fullatt_block_indexes=[1],
        tokens_per_second=25,
    ),
    "qwen3_vl": qwen3("qwen3_vl", {}, deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": qwen3("qwen3_vl", EXPERTS, deepstack_visual_indexes=[0]),
    "qwen3_5": qwen3("qwen3_5_think", RECURRENT),
    "qwen3_5_moe": qwen3("qwen3_6", RECURRENT | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "idefics3": smolvlm("Idefics3", "idefics3", ()),
    "smolvlm": smolvlm("SmolVLM", "smolvlm", LABELS, "SmolVLMVideoProcessor"),
    "gemma3": Family(
        "gemma3",
        ("<bos>", "<start_of_turn>", "<end_of_turn>", *GEMMA_MARKS.values()),
        {f"{name}_index": token for name, token in GEMMA_MARKS.items()},
        {
            "text_config": TEXT
            | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": TOWER | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        "Gemma3Processor",
        "Gemma3ImageProcessor",
        {"size": SQUARE},
        {"image_seq_length": 4},
        {"bos_token": "<bos>", "extra_special_tokens": GEMMA_MARKS},
    ),
    "internvl": Family(
        "",
        (*CHATML, *INTERNVL_MARKS.values()),
        {"image_token_id": "<IMG_CONTEXT>"},
        {"text_config": TEXT | {"model_type": "qwen2"}, "vision_config": TOWER},
        "InternVLProcessor",
        "GotOcr2ImageProcessor",
        {"size": SQUARE},
        {"image_seq_length": 4},
        {"extra_special_tokens": INTERNVL_MARKS},
        "InternVLVideoProcessor",
    ),
    "llava": llava("CLIPImageProcessor", CROP),
    "llava padded": llava("LlavaImageProcessor", CROP | {"do_pad": True}, strategy="full"),
    "llava siglip": llava("SiglipImageProcessor", {"size": SQUARE}, "siglip_vision_model", "full"),
}


def chat_template(name):
    if not name:
        return INTERNVL_TEMPLATE
    return (stock_templates() / f"{name}.jinja").read_text()


def new_tokenizer(family):
    """Runs of newlines are tokens, so that it shows where an image's own meet the text's."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", *family.tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = ["user assistant What is this? 1.5 seconds", *("\n" * n for n in (2, 3, 4))]
    backend.train_from_iterator(texts, trainer)
    if bos := family.tokenizer.get("bos_token"):
        backend.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    ends = dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>")
    # As the published ones, which give no `token_type_ids`.
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=inputs, **ends, **family.tokenizer
    )


def no_video_processor(**_):
    return SimpleNamespace(num_frames=None, fps=None, model_input_names=[])


def new_processor(name, tokenizer):
    """On Pillow. Where torchvision is missing, the video processor is a stand-in."""
    family = FAMILIES[name]
    images = getattr(transformers, f"{family.image_class}Pil", None)
    parts = {
        "image_processor": (images or getattr(transformers, family.image_class))(**family.image)
    }
    if family.video_class:
        make = getattr(transformers, family.video_class) if HAS_TORCHVISION else no_video_processor
        parts["video_processor"] = make(**family.video)
    own = getattr(transformers, family.processor_class)
    with (
        mock.patch.object(own, "check_argument_for_proper_class"),
        # SmolVLM's asks for that package, and only its videos use it.
        mock.patch.object(sys.modules[own.__module__], "num2words", str, create=True),
    ):
        template = chat_template(family.template)
        return own(tokenizer=tokenizer, chat_template=template, **parts, **family.processor)


def write_checkpoint(name, folder):
    """Returns the processor, with the tokenizer as it loads from that folder."""
    family, kind = FAMILIES[name], name.split()[0]
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    if kind == "smolvlm" and transformers.__version__ < "5" and not HAS_TORCHVISION:
        pytest.skip("this transformers cannot import SmolVLM's processor without torchvision")
    tokenizer = new_tokenizer(family)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family.ids.items()}
    settings = json.loads(json.dumps(family.config)) | ids
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    processor = new_processor(name, tokenizer)
    if HAS_TORCHVISION or not family.video_class:
        processor.save_pretrained(folder)
    else:
        # A file for each part, as the published checkpoints have.
        tokenizer.save_pretrained(folder)
        processor.image_processor.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(processor.chat_template)
        named = {"processor_class": family.processor_class}
        video = named | family.video | {"video_processor_type": family.video_class}
        (folder / "processor_config.json").write_text(json.dumps(named | family.processor))
        (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
    return new_processor(name, transformers.AutoTokenizer.from_pretrained(folder))


def new_model(folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    # Some start at zero or near it, and would hide an image from the logits.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=min(0.2, parameter[0].numel() ** -0.5))
    return model


def processed(processor, messages, prompt=False, **media):
    """One chat, as the model's own code prepares it."""
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt)
    has_bos = text.startswith(processor.tokenizer.bos_token or "\0")
    media = {name: value for name, value in media.items() if value != [[]]}
    inputs = processor(text=[text], add_special_tokens=not has_bos, return_tensors="pt", **media)
    return dict(inputs)
