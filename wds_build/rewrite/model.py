"""What a rewrite takes over from its datasets: settings, tokenizer, template and codes.

An option that is given takes their place, unless it needs the rows or images that were not kept.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tokenizers import Tokenizer

from wds_build.config import LAYOUT_OPTIONS, BuildConfig, flag_of
from wds_build.encoders import Vision, check_code_offset, choose_vision, vision_mode
from wds_build.model import Model, checkpoint_of, make_model, open_model, tokens_to_add
from wds_build.model.tokenizer import TemplateSources, bos_ids_of, sources_of, with_tokens
from wds_build.options import Affects, Inherit, Option
from wds_build.rewrite.datasets import BuiltDataset, first_with_images
from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import VisionInfo
from wds_load.index.dataset_files import read_file, read_vocabulary
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.vocabulary import Vocabulary, tokenizer_identity

#: The `--encoder` that keeps the stored codes under any `--model`.
STORED = "stored"


@dataclass(frozen=True)
class ImagePlan:
    """Where a rewrite gets its images' codes: from the shards, or by encoding kept images again."""

    vision: Vision
    #: For each dataset, whether its kept images are prepared and encoded again.
    encode_again: Sequence[bool]
    #: Whether `vision` has an encoder, so that a sample that is too long can get smaller images.
    can_encode: bool


@dataclass(frozen=True)
class _ImageChange:
    """Why a dataset's stored codes will not do, for the refusal if it has not kept its images."""

    cause: str
    remedy: str = "Leave it out, or build from the rows again"
    needs: str = "other codes"


def inherit(config: BuildConfig, inputs: Sequence[BuiltDataset]) -> BuildConfig:
    """The config with the datasets' own value for each option that is not given.

    The template and the model come later. An option that needs the rows is refused.
    """
    _check_row_options(config, inputs)
    _check_lasting_options(config, inputs)
    layouts = [LayoutSettings.of(dataset.manifest) for dataset in inputs]
    stored = {}
    for option in config.options(Affects.IMAGES, Affects.TOKENS, Affects.SPLITS, Affects.SHARDS):
        if option.name in config.given or option.by_content or option.inherit is Inherit.NEVER:
            continue
        if option.name in LAYOUT_OPTIONS:
            values = [getattr(layout, option.name) for layout in layouts]
            stored[option.name] = _agreed(inputs, values, option.flag)
        else:
            stored[option.name] = _inherited_value(option, inputs)
    return config.with_defaults(stored)


def _agreed(inputs: Sequence[BuiltDataset], values: Sequence[Any], flag: str) -> Any:
    """The value of `flag` that all the datasets share. Raises `UsageError` if they differ."""
    for dataset, value in zip(inputs, values, strict=True):
        if value != values[0]:
            raise UsageError(
                f"{inputs[0].store.url} and {dataset.store.url} differ in {flag} "
                f"({values[0]!r:.80} against {value!r:.80}): give {flag} to say what all their "
                "samples get"
            )
    return values[0]


def _inherited_value(option: Option, inputs: Sequence[BuiltDataset]) -> Any:
    """The stored value that holds for a merge of the datasets, or `None` for the default."""
    if option.affects is not Affects.SPLITS and option.inherit is not Inherit.LARGEST_OF_ALL:
        inputs = [dataset for dataset in inputs if dataset.has_images] or inputs
    values = [dataset.manifest.settings.get(option.name) for dataset in inputs]
    if all(value == values[0] for value in values):
        return values[0]
    known = [value for value in values if value is not None]
    if option.inherit is Inherit.LARGEST_OF_ALL:
        return max(known)
    return max(known) if option.inherit is Inherit.LARGEST and known == values else None


def _check_row_options(config: BuildConfig, inputs: Sequence[BuiltDataset]) -> None:
    for_samples = {option.name for option in config.options() if option.for_samples}
    for name, value in config.stored(Affects.ROWS).items():
        differs = any(dataset.manifest.settings.get(name) != value for dataset in inputs)
        if value and differs and name not in for_samples:
            remedy = "add columns with --join" if name == "keep_columns" else "leave it out"
            raise UsageError(
                f"{flag_of(name)} says how rows are read, and a built dataset has none: {remedy}, "
                "or build from the rows again"
            )


def _check_lasting_options(config: BuildConfig, inputs: Sequence[BuiltDataset]) -> None:
    given = config.given_values()
    lasting = [option for option in config.options() if option.lasting and option.name in given]
    for dataset in inputs:
        stored = dataset.manifest.layout | dataset.manifest.settings
        for option in lasting:
            if stored.get(option.name) and not given[option.name]:
                raise UsageError(
                    f"{dataset.store.url} was built with {option.flag}, which a rewrite cannot "
                    "turn off: leave it out, or build from the rows again"
                )


def open_rewrite_model(
    config: BuildConfig, inputs: Sequence[BuiltDataset], tokenizer: str | None
) -> tuple[Model, ImagePlan]:
    """`tokenizer` is the text of the one that OUT holds, if this run continues a build."""
    config = replace(config, vision=_choose_vision_mode(config, inputs))
    images = _plan_images(config, inputs)
    check_code_offset(config.code_offset, images.vision)
    sources = None
    if not config.template:
        config, sources = _inherit_template(config, inputs)
    if not all(dataset.kept_images for dataset in inputs if dataset.has_images):
        # No model's default can bring back images that were not kept.
        config = replace(config, given=config.given | {"keep_images"})
    if config.model:
        model = open_model(
            str(config.model), config, tokenizer, vision=images.vision, sources=sources
        )
        _check_inherited_offset(model, inputs[0])
        return model, images
    return _stored_model(config, inputs, images.vision, sources), images


def _choose_vision_mode(config: BuildConfig, inputs: Sequence[BuiltDataset]) -> str:
    """The rewrite's `--vision`. Codes stay codes; pixels go as the model that is named has them."""
    if config.vision:
        return config.vision
    stored_mode = first_with_images(inputs).vision_mode
    encoder = None if config.encoder == STORED else config.encoder
    checkpoint = checkpoint_of(config.model)
    if stored_mode == "codes" or not (checkpoint or encoder):
        return stored_mode
    return vision_mode(checkpoint, encoder)


def _plan_images(config: BuildConfig, inputs: Sequence[BuiltDataset]) -> ImagePlan:
    """Decide which datasets' images are encoded again. Refuse an option that needs lost images."""
    first = first_with_images(inputs)
    named, new_encoder = _named_vision(config, first)
    info = _describe(named, first) if named else first.manifest.vision
    if new_encoder is None and "vision" in config.given:
        new_encoder = _ImageChange("--vision")
    elif new_encoder is None:
        remedy = "Only datasets of one encoder can be merged"
        new_encoder = _ImageChange(f"a merge with {first.store.url}", remedy)

    encode_again = []
    for dataset in inputs:
        change = _changed_image_option(config, dataset)
        same_codes = _are_interchangeable(info, dataset.manifest.vision)
        if change is None and not (same_codes and config.vision == dataset.vision_mode):
            change = new_encoder
        if dataset.has_images:
            _check_images_available(config, dataset, change, has_encoder=named is not None)
        encode_again.append(dataset.has_images and change is not None)

    if named and (any(encode_again) or not _are_interchangeable(info, first.manifest.vision)):
        vision = replace(named, hash_weights=lambda: info.weights)
        return ImagePlan(vision, encode_again, can_encode=True)
    vision = _stored_vision(first.manifest.vision)
    if named and first.kept_images:
        vision = replace(vision, load=named.load, uses_torch=named.uses_torch)
    return ImagePlan(vision, encode_again, can_encode=bool(named) and first.kept_images)


def _named_vision(
    config: BuildConfig, dataset: BuiltDataset
) -> tuple[Vision | None, _ImageChange | None]:
    """The vision side that can make new codes or pixels, if any, and the option that names it."""
    checkpoint = checkpoint_of(config.model)
    stored = dataset.manifest.vision
    if config.encoder == STORED:
        return None, None
    if config.encoder:
        change = _ImageChange(f"--encoder {config.encoder}")
        return choose_vision(checkpoint, config.encoder, config), change
    same_mode = config.vision == dataset.vision_mode
    # A dataset may name a user's module as its encoder, but only the user may have that imported.
    model_encodes = ":" not in stored.encoder and vision_mode(checkpoint, None) == "codes"
    if config.model and (model_encodes or config.vision != "codes"):
        remedy = f"To take only that model's tokenizer and template, add --encoder {STORED}"
        change = _ImageChange(f"--model {config.model}", remedy)
        if "vision" in config.given and not same_mode:
            change = _ImageChange("--vision")
        return choose_vision(checkpoint, None, config), change
    if same_mode and config.vision != "codes":
        return _stored_vision(stored), None
    if same_mode and stored.encoder == "builtin":
        return choose_vision(None, None, config), None
    return None, None


def _describe(vision: Vision, dataset: BuiltDataset) -> VisionInfo:
    """`vision.info()`. If its weights cannot be read, they are taken for the dataset's."""
    try:
        return vision.info()
    except DatasetError as error:
        info = replace(vision, hash_weights=lambda: dataset.manifest.vision.weights).info()
        if _are_interchangeable(info, dataset.manifest.vision):
            print(f"warning: the stored codes are taken for this model's: {error}", file=sys.stderr)
        return info


def _are_interchangeable(first: VisionInfo, second: VisionInfo) -> bool:
    """Whether two encoders' codes, or stored pixels, mean the same."""

    def meaning(info: VisionInfo) -> tuple[object, ...]:
        sizing = info.geometry if info.codes.type == "none" else info.geometry.step
        return info.encoder, info.weights, info.codes, info.codebook_size, sizing

    return meaning(first) == meaning(second)


def _changed_image_option(config: BuildConfig, dataset: BuiltDataset) -> _ImageChange | None:
    """The first given option that asks for other images than the dataset was built with."""
    # With no stored value, the codes' own type holds, and an encoder that has no dtype takes any.
    stored = {"code_type": dataset.manifest.vision.codes.type, "dtype": config.dtype}
    stored |= {
        name: value for name, value in dataset.manifest.settings.items() if value is not None
    }
    for option in config.options(Affects.IMAGES):
        # The encoder and the mode are compared by what they give.
        if option.name not in config.given or option.name in ("encoder", "vision"):
            continue
        before = stored.get(option.name, option.default)
        if getattr(config, option.name) != (tuple(before) if isinstance(before, list) else before):
            return _ImageChange(option.flag)
    return None


def _check_images_available(
    config: BuildConfig, dataset: BuiltDataset, change: _ImageChange | None, has_encoder: bool
) -> None:
    if not dataset.kept_images and (change or config.stores_pixels):
        change = change or _ImageChange("--keep-images", needs="the images")
        raise UsageError(
            f"{change.cause} would need {change.needs}, and {dataset.store.url} was built without "
            f"--keep-images. {change.remedy}"
        )
    if change and not has_encoder:
        raise UsageError(
            f"{change.cause} needs the images of {dataset.store.url} encoded again: name the "
            "--model, and any --encoder"
        )


def _stored_vision(info: VisionInfo) -> Vision:
    """A vision side that describes the stored codes, and can make none."""

    def encode(images: object) -> NoReturn:
        raise AssertionError("a rewrite with no encoder was given an image to encode")

    return Vision(
        name=info.encoder,
        codes=info.codes,
        geometry=info.geometry,
        hash_weights=lambda: info.weights,
        load=None if info.codes.type == "none" else lambda device, dtype: encode,
        codebook_size=info.codebook_size,
        uses_torch=False,
    )


def _inherit_template(
    config: BuildConfig, inputs: Sequence[BuiltDataset]
) -> tuple[BuildConfig, TemplateSources | None]:
    """The config with the datasets' template and its options, and a template file's text."""
    identities = []
    options = []
    for dataset in inputs:
        template = dataset.manifest.chat_template
        identities.append(template.digest if template else dataset.manifest.layout["template"])
        variables = template.variables if template else {}
        stored = {name: value for name, value in variables.items() if not name.endswith("_token")}
        options.append(stored | dict(config.template_options))
    _agreed(inputs, identities, "--template")
    _agreed(inputs, options, "--template-option")
    kind = inputs[0].manifest.layout["template"]
    template = inputs[0].manifest.chat_template
    config = replace(config, template=kind, template_options=tuple(options[0].items()))
    return config, sources_of(template) if template and kind == "file" else None


def _check_inherited_offset(model: Model, dataset: BuiltDataset) -> None:
    """Under another tokenizer, the codes would otherwise take the ids of its words."""
    config = model.settings
    offset = dataset.manifest.layout.get("code_offset")
    is_inherited = "code_offset" not in config.given and offset is not None
    if is_inherited and model.vocabulary.size != dataset.manifest.tokenizer.vocab_size:
        raise UsageError(
            f"--code-offset was {offset}, for another tokenizer: give it again. The first id after "
            f"this one's vocabulary is {model.vocabulary.size}"
        )


def _stored_model(
    config: BuildConfig,
    inputs: Sequence[BuiltDataset],
    vision: Vision,
    sources: TemplateSources | None,
) -> Model:
    """The model as the datasets have stored it, with no checkpoint."""
    if len({dataset.manifest.tokenizer.file for dataset in inputs}) > 1:
        texts = (read_file(each.store, each.manifest.tokenizer.file).decode() for each in inputs)
        _agreed(inputs, [f"tokenizer {tokenizer_identity(text)[:12]}" for text in texts], "--model")
    first = inputs[0]
    manifest = first.manifest
    vocabulary = read_vocabulary(first.store, manifest)
    bos_ids = manifest.tokenizer.bos_ids
    if not first.stores_bos:
        bos_ids = bos_ids_of(Tokenizer.from_str(vocabulary.definition))
    if missing := [token for token in tokens_to_add(config) if token not in vocabulary.added]:
        definition = with_tokens(vocabulary.definition, missing)
        vocabulary = Vocabulary(definition, pad_id=vocabulary.pad_id, eos_id=vocabulary.eos_id)
    own = first.own_template(vocabulary, bos_ids)
    if config.template == "model" and not own.source and manifest.model != "builtin":
        raise UsageError(
            f"--template model: {first.store.url} does not hold its model's chat template. Name "
            "the --model, whose weights are not needed"
        )
    model = make_model(manifest.model, config, vision, vocabulary, bos_ids, own, sources)
    return replace(model, context_length=manifest.context_length)
