"""`--model`: the tokenizer, the template and the vision side of a build. No weights are loaded.

this file  `Model`: the config's defaults resolved against a checkpoint, and checked
tokenizer  reading a checkpoint's tokenizer, chat template and image tokens
parity     comparing our ids and pixels with those of the model's own code
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from wds_build.config import BuildConfig, flag_of
from wds_build.encoders import Vision, choose_vision, pixels_vision, vision_mode
from wds_build.model.tokenizer import (
    BUILTIN_TEMPLATE,
    NativeLayout,
    TemplateSources,
    bos_ids_of,
    chat_template,
    import_transformers_without_torch,
    native_layout,
    own_template,
    read_template_file,
    sources_of,
    vocabulary_of,
)
from wds_load.codecs.checkpoint import Checkpoint
from wds_load.errors import DatasetError
from wds_load.format.manifest import (
    TOKENIZER_NAME,
    ChatTemplate,
    FileRef,
    Geometry,
    Recipe,
    TokenizerInfo,
)
from wds_load.layout.assemble import Layout
from wds_load.layout.images import TEXT_ONLY
from wds_load.layout.images.processors import STORED
from wds_load.layout.settings import (
    CONTROL_TOKENS,
    IM_END,
    IM_START,
    IMAGE_FORM,
    JINJA_TEMPLATES,
    TEMPLATES,
    THINK_END,
    THINK_START,
    LayoutSettings,
)
from wds_load.layout.templates.fixed import ChatML
from wds_load.layout.vocabulary import Vocabulary, builtin_vocabulary

# A native layout's own limit of pixels gives every image a shorter edge than this, and so decides.
_NO_CAP = 16384


@dataclass(frozen=True)
class Model:
    """A build's model. In `settings`, the defaults that follow from it are resolved."""

    name: str
    settings: BuildConfig
    layout: Layout
    vision: Vision
    #: The model's chat template, whether or not the build uses it.
    own_template: ChatTemplate
    #: The most tokens that the model takes, if that is known.
    context_length: int | None = None
    # These three are for the parity check, and only a checkpoint has them.
    checkpoint: Checkpoint | None = None
    reference: Any = field(default=None, repr=False)
    native_layout: NativeLayout | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self.layout.vocabulary

    def tokenizer_info(self) -> TokenizerInfo:
        vocabulary = self.vocabulary
        image_ids = {token: vocabulary.added[token] for token in _image_tokens(self.layout)}
        return TokenizerInfo(
            file=FileRef.of(TOKENIZER_NAME, vocabulary.definition.encode()),
            vocab_size=vocabulary.size,
            pad_id=vocabulary.pad_id,
            eos_id=vocabulary.eos_id,
            control_ids=vocabulary.control_ids | image_ids,
            bos_ids=self.layout.bos_ids,
            own_template=self.own_template,
        )


@dataclass(frozen=True)
class ResolvedModel:
    """A `Model` as plain values, so that a child process need not import transformers."""

    name: str
    settings_json: str
    tokenizer: str
    pad_id: int
    eos_id: int
    bos_ids: tuple[int, ...]
    chat_template: ChatTemplate | None
    own_template: ChatTemplate
    template_name: str
    geometry: Geometry
    refusal: str

    @classmethod
    def of(cls, model: Model) -> "ResolvedModel":
        return cls(
            name=model.name,
            settings_json=model.settings.to_json(),
            tokenizer=model.vocabulary.definition,
            pad_id=model.vocabulary.pad_id,
            eos_id=model.vocabulary.eos_id,
            bos_ids=model.layout.bos_ids,
            chat_template=model.layout.chat_template,
            own_template=model.own_template,
            geometry=model.vision.geometry,
            refusal=model.vision.refusal,
            template_name=model.layout.template_name,
        )

    def open(self) -> Model:
        settings = BuildConfig.from_json(self.settings_json)
        if settings.vision == "codes":
            vision = choose_vision(checkpoint_of(settings.model), settings.encoder, settings)
        else:
            vision = pixels_vision(self.geometry, self.refusal)
        vocabulary = Vocabulary(self.tokenizer, pad_id=self.pad_id, eos_id=self.eos_id)
        layout = Layout(
            vocabulary,
            settings.layout,
            vision.geometry,
            self.chat_template,
            self.bos_ids,
            self.template_name,
        )
        return Model(self.name, settings, layout, vision, self.own_template)


def checkpoint_of(model: str | None) -> Checkpoint | None:
    return Checkpoint(model) if model and model != "builtin" else None


def open_model(
    name: str,
    config: BuildConfig,
    stored_tokenizer: str | None = None,
    *,
    vision: Vision | None = None,
    sources: TemplateSources | None = None,
    begun: Recipe | None = None,
    owns_process: bool = False,
) -> Model:
    """Open `--model`. `begun` is the build that is continued, and `stored_tokenizer` its tokenizer.

    A rewrite passes its own `vision`, and the `sources` of a template file that a dataset stores.
    With `owns_process`, no code of the user's runs in this process, before or after.
    """
    checkpoint = checkpoint_of(name)
    if checkpoint and not (checkpoint.is_local or any(checkpoint.configs.values())):
        raise DatasetError(f"{name} is not a folder, and the Hub has no model of that name")
    config = replace(config, vision=config.vision or vision_mode(checkpoint, config.encoder))
    vision = vision or choose_vision(checkpoint, config.encoder, config)
    if begun and config.vision == "pixels":
        vision = _as_begun(vision, begun.vision.geometry, config)
    if vision.name == "none":
        config = replace(config, vision="none")
    if checkpoint is None:
        vocabulary = builtin_vocabulary(tokens_to_add(config))
        return make_model(name, config, vision, vocabulary, (), BUILTIN_TEMPLATE, sources)

    if owns_process and config.vision == "none" and not checkpoint.configs["image"]:
        import_transformers_without_torch()
    loaded = checkpoint.tokenizer
    own = own_template(checkpoint, loaded)
    native = native_layout(checkpoint, loaded, vision)
    if native:
        config = _under_native_layout(config, native, has_template=bool(own.source))
        if STORED in vision.geometry.processor and "keep_images" not in config.given:
            # It reads images as pixels.
            config = replace(config, keep_images=True)
        bos_ids = native.bos_ids
    else:
        bos_ids = bos_ids_of(loaded.backend_tokenizer)
    vocabulary = vocabulary_of(loaded, tokens_to_add(config), stored_tokenizer)
    return replace(
        make_model(checkpoint.name, config, vision, vocabulary, bos_ids, own, sources),
        context_length=context_length_of(checkpoint.configs["model"]),
        checkpoint=checkpoint,
        reference=loaded,
        native_layout=native,
    )


def make_model(
    name: str,
    config: BuildConfig,
    vision: Vision,
    vocabulary: Vocabulary,
    bos_ids: tuple[int, ...],
    own: ChatTemplate,
    sources: TemplateSources | None = None,
) -> Model:
    """A model from the parts of a checkpoint, or from those that a dataset has stored."""
    kind = "file"
    if sources is None:
        kind, sources = _choose_template(config, sources_of(own), vocabulary)
    is_file = kind == "file" and config.template not in (None, "file")
    called = f"the chat template {config.template if is_file else 'of ' + name}"
    config = replace(config, template=kind)
    options = dict(config.template_options)
    if options and kind not in JINJA_TEMPLATES:
        raise DatasetError(f"--template-option needs a Jinja template, and this one is {kind}")
    template = chat_template(sources, options, own, called) if sources else None
    layout = Layout(vocabulary, config.layout, vision.geometry, template, bos_ids, called)
    followed = vision.geometry.processor.get(STORED, {}).get("options", {})
    if "processor_options" in config.given and dict(config.processor_options) != followed:
        raise DatasetError("--processor-option needs a --model whose processor takes pixels")
    _check_tokens(layout, vision)
    _check_code_ids(layout, vision, config)
    _check_sizes(config, vision)
    return Model(name, config, layout, vision, own)


def tokens_to_add(config: BuildConfig) -> tuple[str, ...]:
    """The tokens of `--add-control-tokens`. With image tokens of its own, only those in use."""
    if not config.add_control_tokens:
        return ()
    layout = config.layout
    if not layout.has_own_image_tokens:
        return CONTROL_TOKENS
    chat_tokens = ChatML.tokens if layout.template == "chatml" else ()
    return (*chat_tokens, *layout.image_tokens)


def context_length_of(model_config: Mapping[str, Any]) -> int | None:
    """`max_position_embeddings` of a `config.json`, unless RoPE scaling reaches beyond it."""
    text = model_config.get("text_config") or model_config.get("llm_config") or model_config
    length = text.get("max_position_embeddings") if isinstance(text, dict) else None
    if type(length) is not int or length < 1:
        return None
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    # Some models have one set of parameters for each kind of layer.
    scalings = [rope, *rope.values()] if isinstance(rope, dict) else []
    for scaling in scalings:
        if isinstance(scaling, dict):
            trained_length = scaling.get("original_max_position_embeddings") or length
            if trained_length * (scaling.get("factor") or 1) > length:
                return None
    return length


def _as_begun(vision: Vision, begun: Geometry, config: BuildConfig) -> Vision:
    """A build goes on with text alone, or with a processor that was described without its probes.

    The parity check then compares that processor with the checkpoint's.
    """
    family = vision.geometry.family
    if begun.family == family + TEXT_ONLY and "vision" not in config.given:
        return pixels_vision(begun, "OUT was begun for text alone: for images, name a new OUT")
    lacks_probes = STORED in begun.processor and not begun.processor[STORED].get("probes")
    return pixels_vision(begun) if begun.family == family and lacks_probes else vision


def _under_native_layout(
    config: BuildConfig, native: NativeLayout, has_template: bool
) -> BuildConfig:
    """The config with the model's own value for each option that still has its default."""
    unchanged = {
        name: value
        for name, value in native.options.items()
        if getattr(config, name) == getattr(LayoutSettings, name)
    }
    return replace(
        config,
        template=config.template or ("model" if has_template else "plain"),
        max_long_edge=config.max_long_edge or _NO_CAP,
        **unchanged,
    )


def _choose_template(
    config: BuildConfig, own: TemplateSources, vocabulary: Vocabulary
) -> tuple[str, TemplateSources]:
    """The template's kind, which is one of `TEMPLATES`, and its Jinja sources if it has any."""
    asked = config.template
    if asked is None:
        knows_chatml = {IM_START, IM_END} <= vocabulary.added.keys()
        if config.vision == "codes":
            asked = "chatml"
        elif own:
            asked = "model"
        else:
            asked = "chatml" if knows_chatml else "raw"
    if asked == "model" and not own:
        raise DatasetError(
            "--template model: the model has no chat template. Give FILE.jinja, or for a base "
            "model raw or plain"
        )
    if asked == "file" or asked not in TEMPLATES:
        return "file", read_template_file(asked)
    return asked, own if asked == "model" else {}


def _image_tokens(layout: Layout) -> list[str]:
    tokens = list(layout.images.tokens) if layout.images else []
    if layout.template.video:
        tokens.append(layout.template.video.token)
    return tokens


def _check_tokens(layout: Layout, vision: Vision) -> None:
    vocabulary = layout.vocabulary
    named = [name for name in IMAGE_FORM if getattr(layout.settings, name) is not None]
    # A model finds an image's positions by their own token, so it needs no markers.
    named = [name for name in named if getattr(layout.settings, name) != ""]
    if named and vision.codes.type == "none":
        raise DatasetError(
            f"{flag_of(named[0])} is for images that are stored as codes: name an --encoder, or "
            "leave it out"
        )
    if set(named) - {"image_end_loss"} and STORED in layout.geometry.processor:
        raise DatasetError(f"{flag_of(named[0])}: this model's processor chooses its image tokens")
    image_tokens = _image_tokens(layout)
    # A model that draws writes thoughts, so its tokenizer is refused now and not at the first one.
    optional = () if vision.load else (THINK_START, THINK_END)
    vocabulary.require(t for t in (*layout.template.tokens, *image_tokens) if t not in optional)
    for token in layout.settings.allow_tokens:
        if token not in vocabulary.added:
            raise DatasetError(f"--allow-token {token}: the tokenizer has no such added token")
        if token in image_tokens:
            raise DatasetError(f"--allow-token {token}: that token can come only from an image")


def _check_code_ids(layout: Layout, vision: Vision, config: BuildConfig) -> None:
    """Refuse a `--code-offset` that gives a code the id of a token which the layout writes."""
    offset = config.code_offset
    if offset is None:
        return
    reserved = layout.vocabulary.control_ids | _markup_ids(layout)
    code_ids = range(offset, offset + (vision.codebook_size or 0))
    if clashing := [name for name, token_id in reserved.items() if token_id in code_ids]:
        raise DatasetError(
            f"--code-offset {offset} puts a code on the id of {clashing[0]}: the first id after "
            f"the vocabulary is {layout.vocabulary.size}"
        )


def _markup_ids(layout: Layout) -> dict[str, int]:
    """The ids that the layout writes around texts and images, by their names in messages."""
    vocabulary = layout.vocabulary
    markup = [layout.settings.scaffold, layout.settings.separator, layout.settings.answer_wrapper]
    if template := layout.chat_template:
        markup += [template.source, *map(str, template.variables.values())]
    tokens = [*_image_tokens(layout), *sorted(vocabulary.control_tokens_in(" ".join(markup)))]
    ids = {token: vocabulary.added[token] for token in tokens}
    ids |= {"the end token": vocabulary.eos_id, "padding": vocabulary.pad_id}
    if layout.bos_ids:
        ids["the BOS"] = layout.bos_ids[0]
    return ids


def _check_sizes(config: BuildConfig, vision: Vision) -> None:
    step = vision.geometry.step
    sides = {side for size in config.crop_sizes for side in size}
    if config.canvas:
        sides.add(config.canvas)
    if (own := vision.geometry.processor.get("side")) and sides - {own}:
        raise DatasetError(f"this model draws only {own}x{own}: --canvas and --crop must be that")
    if any(side % step for side in sides) or (config.cap or step) < step:
        raise DatasetError(
            f"a position of this model is {step} pixels: --canvas and --crop must be multiples "
            "of that, and --max-long-edge at least that"
        )
