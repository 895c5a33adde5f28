"""The model of a rewrite: the datasets' own tokenizer, template and codes, or what flags name."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NoReturn

from tokenizers import Tokenizer

from wds_build.encoders import Vision, check_code_offset, choose_vision, vision_mode
from wds_build.encoders.checkpoint import Checkpoint
from wds_build.flags.fields import spelling
from wds_build.model.chat_template import Sources, own_template, sources_of
from wds_build.model.model import Earlier, Model, make_model, open_model, tokens_to_add
from wds_build.model.tokenizer import bos_ids_of, vocabulary_of
from wds_build.pipeline.settings import SampleSettings
from wds_build.rewrite.datasets import Old, agreed, first_with_images
from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import ChatTemplate, VisionInfo
from wds_load.index.dataset_files import read_file, read_vocabulary
from wds_load.layout.settings import JINJA_TEMPLATES
from wds_load.layout.vocabulary import Vocabulary, tokenizer_identity

#: The `--encoder` that keeps the stored codes under any `--model`.
STORED = "stored"
_OF_IMAGES = ("max_long_edge", "crop", "canvas", "canvas_background", "store_as", "dtype")


@dataclass(frozen=True)
class Images:
    """Where a rewrite gets its images' codes: from the shards, or by encoding kept images again."""

    vision: Vision
    #: For each dataset, whether its kept images are prepared and encoded again.
    anew: tuple[bool, ...]
    can_encode: bool


def choose_mode(olds: Sequence[Old], given: argparse.Namespace) -> str:
    """The rewrite's `--vision`. Codes stay codes; pixels go as the model that is named has them."""
    mode, encoder = first_with_images(olds).mode, None if given.encoder == STORED else given.encoder
    checkpoint = _checkpoint(given.model)
    if given.vision or mode == "codes" or not (checkpoint or encoder):
        return str(given.vision or mode)
    return vision_mode(checkpoint, encoder)


def choose_images(olds: Sequence[Old], given: argparse.Namespace, new: SampleSettings) -> Images:
    """Decide which datasets' images are encoded again, and refuse a flag that needs lost images."""
    old = first_with_images(olds)
    named, flag = _named_vision(old, given, new)
    info = _described(named, old) if named else old.manifest.vision
    anew = []
    for each in olds:
        changes = [*_changes(each, given)]
        if _meaning(info) != _meaning(each.manifest.vision) or new.vision != each.mode:
            changes.append(
                flag or ("--vision" if given.vision else f"a merge with {old.store.url}")
            )
        if each.has_images and not each.kept_images and (changes or new.stores_pixels):
            _refuse(each, changes[0] if changes else "--keep-images")
        if each.has_images and changes and not named:
            raise UsageError(
                f"{changes[0]} needs the images of {each.store.url} encoded again: name the "
                "--model, and any --encoder"
            )
        anew.append(each.has_images and bool(changes))
    if named and (any(anew) or _meaning(info) != _meaning(old.manifest.vision)):
        return Images(replace(named, hash_weights=lambda: info.weights), (*anew,), True)
    stored = _stored_vision(old.manifest.vision)
    if named and old.kept_images:
        # A sample that no longer fits can then be tried with smaller images.
        return Images(replace(stored, load=named.load, uses_torch=named.uses_torch), (*anew,), True)
    return Images(stored, (*anew,), False)


def rewrite_model(
    olds: Sequence[Old],
    given: argparse.Namespace,
    settings: SampleSettings,
    vision: Vision,
    earlier: Earlier | None,
) -> Model:
    check_code_offset(settings.layout.code_offset, vision)
    settings, sources = _with_template(olds, settings)
    old = olds[0].manifest
    if given.model:
        model = open_model(given.model, settings, earlier=earlier, vision=vision, sources=sources)
        # Codes would otherwise take the ids of the new tokenizer's words.
        kept_offset = given.code_offset is None and settings.layout.code_offset is not None
        if kept_offset and model.vocabulary.size != old.tokenizer.vocab_size:
            raise UsageError(
                f"--code-offset was {settings.layout.code_offset}, for another tokenizer: give it "
                f"again. The first id after this one's vocabulary is {model.vocabulary.size}"
            )
        return model
    files = [each.manifest.tokenizer.file for each in olds]
    if len(set(files)) > 1:
        texts = (read_file(each.store, each.manifest.tokenizer.file).decode() for each in olds)
        agreed(olds, [f"tokenizer {tokenizer_identity(text)[:12]}" for text in texts], "--model")
    vocabulary, bos_ids = _stored_tokenizer(olds[0], settings)
    own = old.tokenizer.own_template or _likely_template(olds[0], vocabulary, bos_ids)
    if settings.template == "model" and not own.source and old.model != "builtin":
        raise UsageError(
            f"--template model: {olds[0].store.url} does not hold its model's chat template. Name "
            "the --model, whose weights are not needed"
        )
    return make_model(old.model, settings, vision, vocabulary, bos_ids, own, sources)


def _with_template(
    olds: Sequence[Old], settings: SampleSettings
) -> tuple[SampleSettings, Sources | None]:
    """The settings with the datasets' template, unless one is given, and a template file's text."""
    if settings.template:
        return settings, None
    templates = [old.manifest.chat_template for old in olds]
    kinds = [old.manifest.layout["template"] for old in olds]
    agreed(
        olds, [t.digest if t else k for t, k in zip(templates, kinds, strict=True)], "--template"
    )
    options = [
        {k: v for k, v in (t.variables if t else {}).items() if not k.endswith("_token")}
        | dict(settings.template_options)
        for t in templates
    ]
    agreed(olds, options, "--template-option")
    settings = replace(settings, template=kinds[0], template_options=tuple(options[0].items()))
    return settings, sources_of(templates[0]) if templates[0] and kinds[0] == "file" else None


def _stored_tokenizer(old: Old, settings: SampleSettings) -> tuple[Vocabulary, tuple[int, ...]]:
    info, vocabulary = old.manifest.tokenizer, read_vocabulary(old.store, old.manifest)
    missing = [token for token in tokens_to_add(settings) if token not in vocabulary.added]
    # Layout 1 neither wrote a BOS nor recorded one.
    is_first = old.manifest.layout["version"] == 1
    if not (missing or is_first):
        return vocabulary, info.bos_ids
    loaded = SimpleNamespace(
        backend_tokenizer=Tokenizer.from_str(vocabulary.definition),
        eos_token_id=info.eos_id,
        sep_token_id=None,
        pad_token_id=info.pad_id,
    )
    vocabulary = vocabulary_of(loaded, missing, None) if missing else vocabulary
    return vocabulary, bos_ids_of(loaded) if is_first else info.bos_ids


def _likely_template(old: Old, words: Vocabulary, bos_ids: tuple[int, ...]) -> ChatTemplate:
    """A guess at the model's special tokens, for a dataset that has not recorded its template."""
    manifest = old.manifest
    if manifest.model == "builtin":
        return own_template(None, None)
    ids = {"eos_token": [words.eos_id], "pad_token": [words.pad_id], "bos_token": [*bos_ids]}
    tokens = {name: words.decode(own) for name, own in ids.items() if own}
    has_processor = manifest.vision.encoder in ("uniar", "chameleon", "pixels")
    used = manifest.chat_template or ChatTemplate("", {}, (tokens["eos_token"],), has_processor)
    if manifest.layout["template"] != JINJA_TEMPLATES[0]:
        used = replace(used, source="", source_with_tools="")
    named = {name: value for name, value in used.variables.items() if name.endswith("_token")}
    return replace(used, variables=tokens | named)


def _checkpoint(model: str | None) -> Checkpoint | None:
    return Checkpoint(model) if model and model != "builtin" else None


def _named_vision(
    old: Old, given: argparse.Namespace, new: SampleSettings
) -> tuple[Vision | None, str]:
    """The vision side that can make new codes or pixels, if any, and the flag that names it."""
    checkpoint, stored = _checkpoint(given.model), old.manifest.vision
    if given.encoder == STORED:
        return None, ""
    if given.encoder:
        return choose_vision(checkpoint, given.encoder, new), f"--encoder {given.encoder}"
    # A dataset may name a user's module as its encoder, but only the user may have that imported.
    has_own = ":" not in stored.encoder and vision_mode(checkpoint, None) == "codes"
    if given.model and (has_own or new.vision != "codes"):
        flag = "--vision" if given.vision not in (None, old.mode) else f"--model {given.model}"
        return choose_vision(checkpoint, None, new), flag
    if new.vision == old.mode and (old.mode != "codes" or stored.encoder == "builtin"):
        return choose_vision(None, None, new) if old.mode == "codes" else _stored_vision(stored), ""
    return None, ""


def _described(vision: Vision, old: Old) -> VisionInfo:
    try:
        return vision.info()
    except DatasetError as error:
        info = replace(vision, hash_weights=lambda: old.manifest.vision.weights).info()
        if _meaning(info) != _meaning(old.manifest.vision):
            return info
        print(f"warning: the stored codes are taken for this model's: {error}", file=sys.stderr)
        return info


def _meaning(info: VisionInfo) -> tuple[object, ...]:
    """A key that is equal for two encoders whose codes, or stored pixels, are interchangeable."""
    sizing = info.geometry if info.codes.type == "none" else info.geometry.step
    return info.encoder, info.weights, info.codes, info.codebook_size, sizing


def _changes(old: Old, given: argparse.Namespace) -> Iterator[str]:
    """The flags that ask for other images than the dataset was built with."""
    stored = {"store_as": "png", "dtype": given.dtype, "code_type": old.manifest.vision.codes.type}
    stored |= {k: v for k, v in old.manifest.settings.items() if v is not None}
    for name in (*_OF_IMAGES, "code_type"):
        value = getattr(given, name)
        if (list(value) if isinstance(value, tuple) else value) not in (None, stored.get(name)):
            yield spelling(name)


def _refuse(old: Old, flag: str) -> NoReturn:
    remedy = "Leave it out, or build from the rows again"
    if flag.startswith("--model"):
        remedy = f"To take only that model's tokenizer and template, add --encoder {STORED}"
    elif not flag.startswith("--"):
        remedy = "Only datasets of one encoder can be merged"
    needs = "the images" if flag == "--keep-images" else "other codes"
    raise UsageError(
        f"{flag} would need {needs}, and {old.store.url} was built without --keep-images. {remedy}"
    )


def _stored_vision(info: VisionInfo) -> Vision:
    def encode(images: object) -> NoReturn:
        raise AssertionError("a rewrite with no encoder was given an image to encode")

    loads = None if info.codes.type == "none" else lambda device, dtype: encode
    return Vision(
        info.encoder,
        info.codes,
        info.geometry,
        lambda: info.weights,
        loads,
        info.codebook_size,
        uses_torch=False,
    )
