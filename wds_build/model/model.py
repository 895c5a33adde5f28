"""`--model`: the tokenizer, the template and the vision side of a build. No weights are loaded."""

from dataclasses import dataclass, field, replace
from typing import Any

from wds_build.encoders import Vision, choose_vision, vision_mode
from wds_build.encoders.checkpoint import Checkpoint
from wds_build.model.chat_template import (
    Sources,
    chat_template,
    file_sources,
    own_template,
    sources_of,
)
from wds_build.model.own_form import OwnForm, own_form
from wds_build.model.tokenizer import bos_ids_of, load_tokenizer, vocabulary_of
from wds_build.pipeline.settings import SampleSettings
from wds_load.errors import DatasetError
from wds_load.format.manifest import TOKENIZER_NAME, ChatTemplate, FileRef, Recipe, TokenizerInfo
from wds_load.layout.assemble import Layout
from wds_load.layout.settings import (
    CONTROL_TOKENS,
    IM_END,
    IM_START,
    IMAGE_FORM,
    JINJA_TEMPLATES,
    TEMPLATES,
    THINK_END,
    THINK_START,
)
from wds_load.layout.templates.chatml import ChatML
from wds_load.layout.vocabulary import Vocabulary, builtin_vocabulary


@dataclass(frozen=True)
class Earlier:
    """The dataset or unfinished build that a build continues, and its `tokenizer.json`."""

    recipe: Recipe
    tokenizer: str | None


@dataclass(frozen=True)
class Model:
    """A build's model. `settings` have their defaults resolved.

    `reference` is transformers' tokenizer, which `proof` compares with.
    """

    name: str
    settings: SampleSettings
    layout: Layout
    vision: Vision
    own_template: ChatTemplate
    checkpoint: Checkpoint | None = None
    reference: Any = field(default=None, repr=False)
    own_form: OwnForm | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self.layout.vocabulary

    def tokenizer_info(self) -> TokenizerInfo:
        words, layout = self.vocabulary, self.layout
        file = FileRef.of(TOKENIZER_NAME, words.definition.encode())
        control = words.control_ids | {token: words.added[token] for token in _image_tokens(layout)}
        ids = words.pad_id, words.eos_id, control, layout.bos_ids
        return TokenizerInfo(file, words.size, *ids, self.own_template)


@dataclass(frozen=True)
class Settled:
    """What a model takes from transformers, as plain values that a child process can be given."""

    name: str
    settings: SampleSettings
    tokenizer: str
    pad_id: int
    eos_id: int
    bos_ids: tuple[int, ...]
    chat_template: ChatTemplate | None
    own_template: ChatTemplate

    @classmethod
    def of(cls, model: Model) -> "Settled":
        words, layout = model.vocabulary, model.layout
        tokenizer = words.definition, words.pad_id, words.eos_id, layout.bos_ids
        return cls(model.name, model.settings, *tokenizer, layout.chat_template, model.own_template)

    def model(self, vision: Vision) -> Model:
        words = Vocabulary(self.tokenizer, pad_id=self.pad_id, eos_id=self.eos_id)
        form = self.settings.layout, vision.geometry, self.chat_template, self.bos_ids
        return Model(self.name, self.settings, Layout(words, *form), vision, self.own_template)


def open_model(
    name: str,
    settings: SampleSettings,
    encoder: str | None = None,
    earlier: Earlier | None = None,
    *,
    vision: Vision | None = None,
    sources: Sources | None = None,
    settled: Settled | None = None,
) -> Model:
    """Open `--model`. A rewrite passes its own `vision`, and the `sources` of a template file."""
    checkpoint = None if name == "builtin" else Checkpoint(name)
    if checkpoint and not (checkpoint.is_local or any(checkpoint.configs.values())):
        raise DatasetError(f"{name} is not a folder, and the Hub has no model of that name")
    if earlier and earlier.recipe.layout.get("version") == 1:
        settings = _as_released(settings, earlier.recipe)
    released = settings.layout.version == 1
    settings = replace(settings, vision=settings.vision or vision_mode(checkpoint, encoder))
    vision = vision or choose_vision(checkpoint, encoder, settings)
    if settled:
        return settled.model(vision)
    if checkpoint is None:
        vocabulary, own = builtin_vocabulary(tokens_to_add(settings)), own_template(None, None)
        return make_model(name, settings, vision, vocabulary, (), own, sources)
    loaded = load_tokenizer(checkpoint, hide_model_type=released)
    own = own_template(checkpoint, loaded)
    if form := own_form(checkpoint, loaded, vision):
        settings = form.under(settings, has_template=bool(own.source))
    stored = earlier.tokenizer if earlier else None
    vocabulary = vocabulary_of(loaded, tokens_to_add(settings), stored)
    bos_ids = form.bos_ids if form else () if released else bos_ids_of(loaded)
    model = make_model(checkpoint.name, settings, vision, vocabulary, bos_ids, own, sources)
    return replace(model, checkpoint=checkpoint, reference=loaded, own_form=form)


def make_model(
    name: str,
    settings: SampleSettings,
    vision: Vision,
    vocabulary: Vocabulary,
    bos_ids: tuple[int, ...],
    own: ChatTemplate,
    sources: Sources | None = None,
) -> Model:
    """A model from the parts of a checkpoint, or from those that a dataset has stored."""
    kind = "file"
    if sources is None:
        kind, sources = _choose_template(settings, sources_of(own), vocabulary)
    settings = replace(settings, layout=replace(settings.layout, template=kind))
    options = dict(settings.template_options)
    if options and kind not in JINJA_TEMPLATES:
        raise DatasetError(f"--template-option needs a Jinja template, and this one is {kind}")
    template = chat_template(sources, options, own) if sources else None
    layout = Layout(vocabulary, settings.layout, vision.geometry, template, bos_ids)
    _check_tokens(layout, vision)
    _check_sizes(settings, vision)
    return Model(name, settings, layout, vision, own)


def tokens_to_add(settings: SampleSettings) -> tuple[str, ...]:
    """The tokens that `--add-control-tokens` adds.

    A model with image tokens of its own gets no token that it will not use.
    """
    if not settings.add_control_tokens:
        return ()
    if not settings.layout.has_own_image_tokens:
        return CONTROL_TOKENS
    chatml = (settings.template or settings.layout.template) == "chatml"
    return (*(ChatML.tokens if chatml else ()), *settings.layout.image_tokens)


def _as_released(settings: SampleSettings, recipe: Recipe) -> SampleSettings:
    """The settings for continuing a build of layout version 1, with the defaults it began under."""
    return replace(
        settings,
        layout=replace(settings.layout, version=1),
        vision=settings.vision or recipe.settings.get("vision"),
        template=settings.template or recipe.layout.get("template"),
    )


def _choose_template(
    settings: SampleSettings, own: Sources, vocabulary: Vocabulary
) -> tuple[str, Sources]:
    asked = settings.template
    if asked is None and settings.vision == "codes":
        asked = settings.layout.template
    elif asked is None:
        knows_chatml = {IM_START, IM_END} <= vocabulary.added.keys()
        asked = "model" if own else settings.layout.template if knows_chatml else "raw"
    if asked == "model" and not own:
        raise DatasetError(
            "--template model: the model has no chat template. Give FILE.jinja, or for a base "
            "model raw or plain"
        )
    if asked == "file" or asked not in TEMPLATES:
        return "file", file_sources(asked)
    return asked, own if asked == "model" else {}


def _image_tokens(layout: Layout) -> list[str]:
    video = layout.template.video
    return [*(layout.images.tokens if layout.images else ()), *([video.token] if video else ())]


def _check_tokens(layout: Layout, vision: Vision) -> None:
    vocabulary, settings = layout.vocabulary, layout.settings
    named = [name for name in IMAGE_FORM if getattr(settings, name) is not None]
    if named and vision.codes.type == "none":
        raise DatasetError(
            f"--{named[0].replace('_', '-')} is for images that are stored as codes: name an "
            "--encoder, or leave it out"
        )
    image_tokens = _image_tokens(layout)
    # A model that draws writes thoughts, so its tokenizer is refused now and not at the first one.
    needed = (*layout.template.tokens, *image_tokens)
    vocabulary.require(t for t in needed if vision.load or t not in (THINK_START, THINK_END))
    for token in settings.allow_tokens:
        if token not in vocabulary.added:
            raise DatasetError(f"--allow-token {token}: the tokenizer has no such added token")
        if token in image_tokens:
            raise DatasetError(f"--allow-token {token}: that token can come only from an image")
    if (offset := settings.code_offset) is not None:
        taken = range(offset, offset + (vision.codebook_size or 0))
        if clash := [t for t, i in _ids_in_use(layout).items() if i in taken]:
            raise DatasetError(
                f"--code-offset {offset} puts a code on the id of {clash[0]}: the first id after "
                f"the vocabulary is {vocabulary.size}"
            )


def _ids_in_use(layout: Layout) -> dict[str, int]:
    """The ids that no code may have, by their names in messages."""
    words, template = layout.vocabulary, layout.chat_template
    if layout.settings.version == 1:
        # A build that began under this narrower check must be able to end.
        return words.control_ids
    markup = [layout.settings.scaffold, layout.settings.separator, layout.settings.answer_wrapper]
    markup += [template.source, *map(str, template.variables.values())] if template else []
    tokens = [*_image_tokens(layout), *sorted(words.spelt_in(" ".join(markup)))]
    special = {"the end token": words.eos_id, "padding": words.pad_id}
    special |= {"the BOS": layout.bos_ids[0]} if layout.bos_ids else {}
    return words.control_ids | {token: words.added[token] for token in tokens} | special


def _check_sizes(settings: SampleSettings, vision: Vision) -> None:
    step = vision.geometry.step
    squares = (settings.canvas or step, settings.crop or step)
    if any(side % step for side in squares) or (settings.cap or step) < step:
        raise DatasetError(
            f"a position of this model is {step} pixels: --canvas and --crop must be multiples "
            "of that, and --max-long-edge at least that"
        )
