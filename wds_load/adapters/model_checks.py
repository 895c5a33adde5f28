"""Whether a transformers model can take a batch, and what is mended so that it can.

Each check refuses a combination that would otherwise train with no error and a wrong result:
another tokenizer's ids, a sample longer than the context, or a loss that is not divided by the
update's targets. `packing.py` has the check of packed rows. What is mended is the model's end
tokens, and the weight of a router's loss.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial, update_wrapper
from importlib import metadata
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from wds_load.batch.batch import Batch
from wds_load.batch.transfer import BuiltFor
from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import Manifest
from wds_load.format.sample import IGNORE_INDEX, Sample
from wds_load.index.catalog import Catalog
from wds_load.index.dataset_files import read_vocabulary
from wds_load.layout.assemble import Layout
from wds_load.layout.images import TEXT_ONLY, image_rule
from wds_load.layout.settings import IM_END
from wds_load.layout.templates.fixed import ChatML, FixedTemplate
from wds_load.loader import loaded_catalogs
from wds_load.storage.store import Store
from wds_load.views.media import MediaView
from wds_load.views.registry import VIEWS

_REBUILD = "build with the trained model as --model"
# Embeddings are padded to a round number, and a fine-tune adds a few control tokens.
_SPARE_EMBEDDINGS = 1024
# By the hash of a dataset's tokenizer and a checkpoint's name: whether the two were compared.
_compared: dict[tuple[str, str], bool] = {}
# By the hashes of a dataset and of its tokenizer.
_end_tokens: dict[tuple[str, str], set[int]] = {}


def check_model(batch: Batch, model: Any, *, text_only: bool = False) -> None:
    """Refuse a model that has another tokenizer than the batch's dataset, or too short a context.

    `model` is a transformers model, bare or wrapped, or its config. Any other passes unchecked.
    Only the first call for a dataset reads any file.
    """
    config = config_of(model)
    if config is None:
        return
    if batch.built_for is not None and not _compare_saved_tokenizer(batch, config):
        _check_end_tokens(batch.built_for, config)
    if not text_only:
        _check_image_token(batch, config)
    _check_embeddings(batch, config)
    _check_context(batch, config)


def check_tokenizer(source: Batch | Catalog, tokenizer: Any) -> None:
    """Refuse a transformers tokenizer or processor whose ids are not those of the dataset."""
    dataset = source._dataset if isinstance(source, Batch) else source.datasets[0]
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if dataset is not None and hasattr(tokenizer, "get_vocab"):
        added = tokenizer.added_tokens_decoder
        _compare_tokens(dataset, tokenizer.get_vocab(), added, "the trainer's tokenizer")


def unwrap(model: Any) -> Any:
    """The model inside the wrappers of DDP, FSDP, `torch.compile` and PEFT."""
    while True:
        children = getattr(model, "_modules", {})
        names = children.keys() & {"module", "_fsdp_wrapped_module", "_orig_mod"}
        if names and "config" not in vars(model):
            model = children[names.pop()]
        elif hasattr(type(model), "get_base_model"):
            model = model.get_base_model()
        else:
            return model


def is_sharded(model: Any) -> bool:
    """Whether a forward pass gathers weights from other ranks, as under FSDP and ZeRO-3."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if not isinstance(model, torch.nn.Module):
        return False
    kinds = FSDPModule, FullyShardedDataParallel
    has_fsdp = any(isinstance(module, kinds) for module in model.modules())
    return has_fsdp or any(hasattr(weight, "ds_id") for weight in model.parameters())


def config_of(model: Any) -> Any:
    """The transformers config that `model` is or has, else `None`."""
    model = unwrap(model)
    config = getattr(model, "config", model)
    return config if hasattr(config, "get_text_config") else None


@cache
def transformers_version() -> tuple[int, ...]:
    """Found without the import, which takes seconds in each worker. Empty if not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("transformers"))[:2]))
    except metadata.PackageNotFoundError:
        return ()


# Tokenizers


def _compare_tokens(
    dataset: Any, their_ids: Mapping[str, int], their_added: Mapping[int, Any], whose: str
) -> None:
    """Ordinary tokens must agree, and so must the control tokens that both tokenizers have.

    Other added tokens may differ: a fine-tune adds some, and renames reserved ones.
    """
    store, manifest = dataset
    ours = Tokenizer.from_str(read_vocabulary(store, manifest).definition)
    added = ours.get_added_tokens_decoder().keys() | their_added.keys()
    differing = [
        token
        for token, number in ours.get_vocab().items()
        if number not in added and their_ids.get(token) != number
    ]
    differing += [
        token
        for token, number in manifest.tokenizer.control_ids.items()
        if their_ids.get(token, number) != number
    ]
    if differing:
        raise DatasetError(
            f"the dataset was built for {manifest.model}, and {len(differing):,} of its tokens, "
            f"such as {min(differing)!r}, have other ids in {whose}: {_REBUILD}"
        )


def _compare_saved_tokenizer(batch: Batch, config: Any) -> bool:
    """Compare with the tokenizer in the model's checkpoint. False if either is not at hand."""
    name = config.name_or_path
    if not name or batch._dataset is None:
        return False
    key = batch._dataset[1].tokenizer.file.sha256, name
    if key not in _compared:
        saved = _saved_tokenizer(name)
        if saved is not None:
            added = saved.get_added_tokens_decoder()
            _compare_tokens(batch._dataset, saved.get_vocab(), added, f"{name}'s tokenizer")
        _compared[key] = saved is not None
    return _compared[key]


def _saved_tokenizer(name: str) -> Tokenizer | None:
    """The `tokenizer.json` of a folder or of the Hub's cache. Nothing is downloaded."""
    from transformers.utils.hub import cached_file

    try:
        path = cached_file(name, "tokenizer.json", local_files_only=True)
    except (OSError, ValueError):
        return None
    return Tokenizer.from_file(path) if path else None


def _check_end_tokens(built: BuiltFor, config: Any) -> None:
    """With no tokenizer to compare, refuse a model that differs in both size and end token.

    Neither is proof alone: codes enlarge a vocabulary, and a random model has default end tokens.
    """
    text = config.get_text_config()
    size = getattr(text, "vocab_size", None)
    if size is None or built.has_inline_codes or abs(size - built.vocab_size) <= _SPARE_EMBEDDINGS:
        return
    stated = getattr(text, "eos_token_id", None)
    listed = stated if isinstance(stated, list | tuple) else [stated]
    ends = [number for number in listed if number is not None and number < size]
    if ends and built.special_ids.isdisjoint(ends):
        raise DatasetError(
            f"the dataset was built for {built.model}, with {built.vocab_size:,} tokens, and this "
            f"{config.model_type} model has {size:,} and another end token: {_REBUILD}"
        )


def image_token_id(config: Any) -> int | None:
    return getattr(config, "image_token_id", getattr(config, "image_token_index", None))


def _check_image_token(batch: Batch, config: Any) -> None:
    built, theirs = batch.built_for, image_token_id(config)
    if built is None or theirs is None or batch.geometry is None or not batch.has_images:
        return
    rule = image_rule(batch.geometry)
    ours = built.control_ids.get(rule.token) if rule else None
    if ours is not None and ours != theirs:
        raise DatasetError(
            f"the dataset was built for {built.model}, whose image token is {ours}, and this "
            f"{config.model_type} model's is {theirs}: {_REBUILD}"
        )


def _check_embeddings(batch: Batch, config: Any) -> None:
    """On a GPU, an id with no embedding fails in some later kernel, which names nothing."""
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size is None:
        return
    for sample in batch.held_samples:
        beyond = sample.stored_ids[sample.stored_ids >= size]
        # Some models keep their image token outside the embeddings.
        beyond = beyond[beyond != image_token_id(config)]
        if len(beyond):
            raise DatasetError(
                f"sample {sample.sample_id} has the token {beyond.max()}, and the model has "
                f"{size:,} embeddings: {_REBUILD} or, if the build added tokens, call "
                "model.resize_token_embeddings"
            )


def context_length(config: Any) -> float:
    """The most tokens that the model takes."""
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None)
    if not context or context < 0:
        return math.inf
    # A config that stretches its rotary positions, as by YaRN, often keeps the old maximum.
    scaling = getattr(text, "rope_scaling", None) or {}
    original = scaling.get("original_max_position_embeddings") or context
    return max(int(context), int(original * (scaling.get("factor") or 1)))


def _check_context(batch: Batch, config: Any) -> None:
    context = context_length(config)
    for sample in batch.held_samples:
        if len(sample) > max(context, batch.max_sequence_tokens or 0):
            raise DatasetError(
                f"sample {sample.sample_id} has {len(sample):,} tokens, and the model's context is "
                f"{context:,}: build with --max-sequence-length {context}, or give the loader a "
                "max_sequence_tokens that allows it"
            )


# End tokens


def end_token_ids(datasets: Iterable[tuple[Store, Manifest]]) -> list[int]:
    """The tokens on which those datasets' answers end, and those at which their model stops."""
    ids = set()
    for store, manifest in datasets:
        key = manifest.fingerprint, manifest.tokenizer.file.sha256
        if key not in _end_tokens:
            vocabulary = read_vocabulary(store, manifest)
            template = Layout.of(manifest, vocabulary).template
            if isinstance(template, FixedTemplate):
                tokens = [IM_END] if isinstance(template, ChatML) else []
            else:
                tokens = [*template.chat_template.stop_tokens, *template.ends_that_do_not_stop()]
            added = {vocabulary.added[token] for token in tokens if token in vocabulary.added}
            _end_tokens[key] = added | {vocabulary.eos_id}
        ids |= _end_tokens[key]
    return sorted(ids)


def stop_where_answers_end(model: Any, datasets: Iterable[tuple[Store, Manifest]]) -> None:
    """Add the datasets' end tokens to the model's generation config, which is saved with it.

    A base model's often lacks the one that its chat template teaches, and would never stop.
    """
    if config := getattr(unwrap(model), "generation_config", None):
        own = [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist()
        if missing := [end for end in end_token_ids(datasets) if end not in own]:
            config.eos_token_id = own + missing


def datasets_of(batch: Batch) -> list[tuple[Store, Manifest]]:
    """Those of its samples or, for a worker's batch, the loaded ones of the same tokenizer."""
    if batch._dataset is not None:
        return [sample._dataset or batch._dataset for sample in batch.held_samples]
    loaded = (dataset for catalog in loaded_catalogs for dataset in catalog.datasets)
    return [dataset for dataset in loaded if BuiltFor.of(dataset[1]) == batch.built_for]


# Attention


def takes_edges() -> bool:
    """Earlier versions may drop a packed row's edges unseen, or hand them to the vision tower."""
    return transformers_version() >= (5, 27)


def takes_token_types() -> bool:
    """Whether Qwen-VL takes `mm_token_type_ids`, which earlier versions' `generate` refuses."""
    return transformers_version() >= (5, 3)


def check_image_attention(config: Any) -> None:
    """Some models let an image's tokens attend to its later ones, which needs a mask."""
    if not uses_flash_attention(config):
        return
    both_ways = getattr(config.get_text_config(), "use_bidirectional_attention", None)
    if config.model_type == "gemma3" or both_ways == "vision":
        raise UsageError(
            f"flash attention drops the mask in which a {config.model_type} model's image tokens "
            'see each other: load the model with attn_implementation="sdpa"'
        )


def _dataset_model_type(batch: Batch) -> str:
    geometry = batch.geometry
    if geometry is None:
        return ""
    if not geometry.family and (geometry.patch, geometry.merge) == (14, 2):
        # With no family, images are Qwen-VL's grids, and only 2 and 2.5 have such patches.
        return "qwen2_5_vl"
    return geometry.family.removesuffix(TEXT_ONLY)


def uses_flash_attention(config: Any) -> bool:
    return config is not None and "flash" in str(config.get_text_config()._attn_implementation)


# The loss


def check_targets_are_tokens(batch: Batch, trainer: str) -> None:
    """Refuse samples whose task is to draw, for a trainer that has loss only on tokens.

    A chat that reasons with pictures still teaches its words, and passes.
    """
    _, _, view = (batch.key or "").partition("/")
    is_viewed = isinstance(VIEWS.get(view.rpartition("/")[2]), MediaView)
    for sample in batch.held_samples:
        drawn = [image for image in sample.images if image.generated]
        # Codes that are written into `input_ids` have labels.
        if not drawn or sample.labels[drawn[0].span.start] != IGNORE_INDEX:
            continue
        if is_viewed or sample.kind == "edit" or _is_answered_by_images(sample):
            raise DatasetError(
                f"sample {sample.sample_id} is answered by an image, and {trainer} has loss on "
                f"tokens alone, so it would learn no picture: leave out {batch.key or sample.task},"
                " or train a model that draws, as docs/drawing.md does"
            )


def _is_answered_by_images(sample: Sample) -> bool:
    """Whether it is a whole chat in which no text, thought or call has loss, but only markup."""
    # A pair's rejected side may be a picture: the preference for words is still learnt.
    is_taught = sample.kind == "trajectory" or sample.rejected is not None
    if not is_taught or sample.truncated_tokens:
        return False
    has_loss = sample.labels != IGNORE_INDEX
    spans = (part.span for part in sample.parts if part.kind not in ("image", "frame"))
    return not any(has_loss[span.start : span.end].any() for span in spans)


def weigh_router_loss(batch: Batch, model: Any) -> None:
    """Make a mixture of experts give each batch its share of the auxiliary loss, and not all of it.

    Such a model divides only its cross-entropy by `num_items_in_batch`.
    """
    config, bare = config_of(model), unwrap(model)
    if config is None or not hasattr(config.get_text_config(), "output_router_logits"):
        return
    if bare is config:
        if config.get_text_config().output_router_logits and not _is_whole_update(batch):
            raise UsageError(
                "each batch would add the whole of the router's auxiliary loss: give "
                "transformers_inputs the model itself as model=, and not its config"
            )
    elif not vars(bare).get("_weighs_whole_loss"):
        # PEFT calls `forward` directly, so a hook would not run.
        bare.forward = update_wrapper(partial(_weighted_forward, bare.forward), bare.forward)
        bare._weighs_whole_loss = True


def _weighted_forward(forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
    divisor, labels = inputs.get("num_items_in_batch"), inputs.get("labels")
    if divisor is None or labels is None:
        return forward(*args, **inputs)
    targets = (labels[:, 1:] != IGNORE_INDEX).sum()
    outputs = forward(*args, **inputs | {"num_items_in_batch": targets.clamp(min=1)})
    outputs.loss = outputs.loss * (targets / divisor).to(outputs.loss.device)
    return outputs


def _is_whole_update(batch: Batch) -> bool:
    return not batch.repeated and bool(batch.loss_divisor() == max(1, batch.count_labels()))


def check_loss_divisor(batch: Batch, model: Any) -> None:
    """Refuse a model whose loss is always its batch's own mean, unless that is what is wanted."""
    model_class = _model_class(batch, model)
    if model_class is None or _divides_by_given_count(model_class):
        return
    if not _is_whole_update(batch):
        raise UsageError(
            f"the installed {model_class.__name__} ignores num_items_in_batch, so its loss cannot "
            "be a share of an update of several batches: upgrade transformers, or weight its mean "
            "with batch.loss(mean.nan_to_num() * batch.count_labels()), from "
            "transformers_inputs(batch, own_mean=True)"
        )


def _model_class(batch: Batch, model: Any) -> type | None:
    """The class of `model`, or the one that its config or the batch's dataset names."""
    model = unwrap(model)
    if hasattr(model, "forward"):
        return type(model)
    if batch.totals is None and batch.update_text_targets is None:
        return None
    kind = _dataset_model_type(batch) if model is None else model.model_type
    return _class_of_type(kind) if kind and transformers_version() else None


@cache
def _class_of_type(kind: str) -> type | None:
    import transformers
    from transformers.models.auto import modeling_auto

    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    name = (names | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES).get(kind)
    return getattr(transformers, name) if name else None


@cache
def _divides_by_given_count(model_class: type) -> bool:
    """Whether the `forward` that computes the loss hands `num_items_in_batch` on to it.

    That differs by model and by version, and no attribute says it: `accepts_loss_kwargs` is false
    for many models that do. So the source is read.
    """
    for base in model_class.__mro__:
        try:
            source = inspect.getsource(vars(base)["forward"])
        except (KeyError, OSError, TypeError):
            continue
        if call := re.search(r"loss_function\((?:[^()]|\([^()]*\))*\)", source):
            return "**" in call[0] or "num_items_in_batch" in call[0]
        if re.search(r"CrossEntropyLoss|cross_entropy", source):
            return "num_items_in_batch" in source
    return True
