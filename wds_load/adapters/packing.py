"""What keeps the samples of a packed row apart in a transformers model.

Attention layers separate them where plain positions restart, if there is neither a mask nor a
cache. Recurrent and convolution layers ignore positions, and need the samples' edges.
"""

import re
from functools import cache
from importlib import metadata
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from wds_load.batch.batch import Batch
from wds_load.errors import DatasetError
from wds_load.layout.images import TEXT_ONLY

# All by model type. These take no notice of positions that restart, unless given four rows of them.
FOUR_ROWS = frozenset({"qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text"})
# Given the edges, these separate the samples, or raise for want of a kernel that does.
RECURRENT = frozenset({"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2"})
RECURRENT |= {"qwen3_5", "qwen3_5_moe"}
# The tests show each of these to give the logits of each sample alone.
BY_POSITIONS = frozenset(
    {"gemma2", "gemma3_text", "gpt2", "llama", "mistral", "olmo2", "phi3", "smollm3"}
    | {"qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"}
)
# Earlier versions may drop the edges unseen, or hand them on to the vision tower.
_HEEDS_EDGES = (5, 27)


def model_type(batch: Batch, model: Any) -> str:
    """The type of the language model in `model` or, with none given, of the dataset's model."""
    if model is not None:
        while not hasattr(model, "config") and hasattr(model, "module"):
            model = model.module
        config = getattr(model, "config", model)
        if not hasattr(config, "get_text_config"):
            raise TypeError(
                f"model is a {type(model).__name__}: give a transformers model or config"
            )
        return str(config.get_text_config().model_type)
    if batch.geometry is None:
        return ""
    geometry = batch.geometry
    # Format version 1 named no model, and no other that it served has such patches.
    guess = "qwen2_5_vl" if (geometry.patch, geometry.merge) == (14, 2) else ""
    return geometry.family.removesuffix(TEXT_ONLY) or guess


def packing_inputs(batch: Batch, kind: str, is_certain: bool) -> dict[str, Any]:
    """The arguments that give a model of type `kind` the edges of a packed row's samples.

    `is_certain` says that `kind` is of the model being trained, and not just the dataset's.
    """
    heeded = _installed_version() >= _HEEDS_EDGES
    if kind in RECURRENT and not heeded:
        raise DatasetError(
            f"before transformers 5.27, the samples of a packed row see each other in a {kind} "
            "model: upgrade it, or load with buckets=True instead of pack=True"
        )
    if is_certain and kind not in BY_POSITIONS | FOUR_ROWS | RECURRENT:
        raise DatasetError(
            f"a {kind} model is not known to keep the samples of a packed row apart: load with "
            "buckets=True instead of pack=True"
        )
    if not heeded:
        return {}
    # Any padding is one more sequence.
    edges = np.unique([0, *accumulate(map(len, batch.samples)), batch.input_ids.shape[1]])
    lengths = np.diff(edges)
    numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    return {
        "seq_idx": torch.from_numpy(numbers)[None].to(batch.device),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.cu_seqlens),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
    }


@cache
def _installed_version() -> tuple[int, ...]:
    """transformers' version, found without the import, which takes seconds in each worker."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("transformers"))[:2]))
    except metadata.PackageNotFoundError:
        return ()
