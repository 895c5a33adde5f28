"""What a checkpoint says of text: its tokenizer, its chat template and any image tokens of its own.

The tokenizer is loaded as transformers loads it. No code of the checkpoint's runs.
"""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from wds_build.encoders import Vision
from wds_load.codecs.checkpoint import Checkpoint, family_of
from wds_load.errors import DatasetError
from wds_load.format.manifest import ChatTemplate
from wds_load.layout.templates.jinja_template import DRAWS_IMAGE
from wds_load.layout.templates.renderer import Renderer
from wds_load.layout.vocabulary import BUILTIN_PAD, Vocabulary, tokenizer_identity

#: Jinja texts by name: `default`, and perhaps `tool_use` for chats with tools.
TemplateSources = Mapping[str, str]

#: The built-in model's special tokens. It has no template.
BUILTIN_TEMPLATE = ChatTemplate("", {"eos_token": BUILTIN_PAD, "bos_token": ""}, (BUILTIN_PAD,))


def import_transformers_without_torch() -> None:
    """Halve the start of a process that will ask transformers for nothing but a tokenizer.

    transformers looks for torch once, as it is imported. If it is there, even `AutoTokenizer`
    imports it, and accelerate too.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with quiet_logging():
            import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]


@contextmanager
def quiet_logging() -> Iterator[None]:
    """transformers comments on a lack of torch, on each probe and on each template option."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def vocabulary_of(loaded: Any, to_add: Sequence[str], stored: str | None) -> Vocabulary:
    """transformers' tokenizer as a `Vocabulary`, with the tokens `to_add`.

    `stored` is the `tokenizer.json` of the build that this one continues. It is kept if it is
    equivalent, since versions of transformers save one tokenizer as different texts.
    """
    definition = with_tokens(loaded.backend_tokenizer.to_str(), to_add)
    eos_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos_id is None:
        raise DatasetError(f"the tokenizer of {loaded.name_or_path} has no end token")
    pad_id = eos_id if loaded.pad_token_id is None else loaded.pad_token_id
    if stored and stored != definition:
        is_equivalent = tokenizer_identity(stored) == tokenizer_identity(definition)
        definition = stored if is_equivalent else definition
    return Vocabulary(definition, pad_id=pad_id, eos_id=eos_id)


def with_tokens(definition: str, tokens: Sequence[str]) -> str:
    """The text of a `tokenizer.json`, with those of the special tokens that it lacks appended."""
    if not tokens:
        return definition
    tokenizer = Tokenizer.from_str(definition)
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if missing := [token for token in tokens if token not in present]:
        tokenizer.add_special_tokens(missing)
        size = tokenizer.get_vocab_size()
        print(f"added {' '.join(missing)}: the vocabulary size is now {size}", file=sys.stderr)
    return str(tokenizer.to_str())


def bos_ids_of(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The ids that the tokenizer puts before a text. Many name a BOS that they never write."""
    encoding = tokenizer.encode("a")
    text_start = encoding.sequence_ids.index(0) if 0 in encoding.sequence_ids else 0
    return tuple(encoding.ids[:text_start])


def own_template(checkpoint: Checkpoint, loaded: Any) -> ChatTemplate:
    """The model's chat template, with all its special tokens. The source may be empty."""
    sources = checkpoint.chat_templates
    source = sources.get("default", "")
    if source and family_of(checkpoint) == "janus":
        source = _janus_template(source, checkpoint.configs["processor"])
    return ChatTemplate(
        source=source,
        variables=dict(loaded.special_tokens_map),
        stop_tokens=_stop_tokens(checkpoint, loaded),
        of_processor=bool(checkpoint.configs["image"]),
        source_with_tools=sources.get("tool_use", ""),
    )


def _janus_template(source: str, processor: Mapping[str, Any]) -> str:
    """Janus's template, with what its processor then does to the text.

    To read, it may put a system prompt first. To draw it does not, and the image follows the
    generation prompt, without the space that the template puts before an answer.
    """
    from transformers.models.janus.processing_janus import DEFAULT_SYSTEM_PROMPT

    system_prompt = DEFAULT_SYSTEM_PROMPT if processor.get("use_default_system_prompt") else ""
    return (
        "{% set whole_chat %}" + source.removesuffix("\n") + "{% endset %}"
        "{% if " + DRAWS_IMAGE + " %}"
        "{{ whole_chat.rsplit('<|Assistant|>: ', 1) | join('<|Assistant|>:') }}"
        "{% else %}" + system_prompt + "{{ whole_chat }}{% endif %}"
    )


def sources_of(template: ChatTemplate) -> TemplateSources:
    if not template.source:
        return {}
    return {"default": template.source, "tool_use": template.source_with_tools}


def read_template_file(path: str) -> TemplateSources:
    try:
        return {"default": Path(path).expanduser().read_text(encoding="utf-8-sig")}
    except (OSError, UnicodeDecodeError) as error:
        raise DatasetError(
            f"--template {path} is not model, chatml, raw or plain, nor a Jinja file that can be "
            f"read: {getattr(error, 'strerror', error)}"
        ) from None


def chat_template(
    sources: TemplateSources,
    options: Mapping[str, Any],
    own: ChatTemplate,
    name: str = "the chat template",
) -> ChatTemplate:
    """The template in `sources`, with the user's options and the special tokens of `own`."""
    default = sources["default"]
    with_tools = sources.get("tool_use", "")
    read = Renderer(default, {}, name).options | Renderer(with_tools, {}, name).options
    if unread := sorted(options.keys() - read):
        raise DatasetError(f"--template-option {unread[0]}: the chat template has no such option")
    # Only those that matter, since versions of transformers differ in the rest.
    tokens = {key: token for key, token in own.variables.items() if key in {*read, "bos_token"}}
    variables = tokens | dict(options)
    return replace(own, source=default, variables=variables, source_with_tools=with_tools)


def _stop_tokens(checkpoint: Checkpoint, loaded: Any) -> tuple[str, ...]:
    stated = (checkpoint.json("generation_config.json") or {}).get("eos_token_id")
    ids = [*(stated if isinstance(stated, list) else [stated]), loaded.eos_token_id]
    tokens = (loaded.backend_tokenizer.id_to_token(i) for i in ids if type(i) is int and i >= 0)
    return tuple(sorted(set(filter(None, tokens))))


@dataclass(frozen=True)
class NativeLayout:
    """How a model writes an image that it draws with its own encoder's codes."""

    #: Values of `LayoutSettings`.
    options: dict[str, Any]
    #: What its processor puts first.
    bos_ids: tuple[int, ...]


def native_layout(checkpoint: Checkpoint, loaded: Any, vision: Vision) -> NativeLayout | None:
    """The model's own image tokens. `None` if it has none, or the codes are another encoder's."""
    if family_of(checkpoint) == vision.name == "emu3":
        return _emu3_layout(loaded, vision.codebook_size or 0)
    if family_of(checkpoint) == vision.name == "janus":
        return NativeLayout({"scaffold": ""}, bos_ids_of(loaded.backend_tokenizer))
    return None


def _emu3_layout(loaded: Any, codebook_size: int) -> NativeLayout:
    names = ("boi", "image_wrapper", "image", "eof", "eoi", "bos")
    tokens = {name: getattr(loaded, f"{name}_token", None) for name in names}
    if missing := [name for name, token in tokens.items() if not token]:
        raise DatasetError(f"the tokenizer names no {missing[0]}_token, which Emu3's must")
    token_to_id = loaded.backend_tokenizer.token_to_id
    ids = [token_to_id(f"<|visual token {code:06}|>") for code in range(codebook_size)]
    if ids[0] is None or ids != list(range(ids[0], ids[0] + codebook_size)):
        raise DatasetError(
            f"the tokenizer does not have Emu3's {codebook_size:,} visual tokens, one after another"
        )
    options = {
        "image_start": "{boi}{{rows}}*{{cols}}{image_wrapper}".format(**tokens),
        "image_placeholder": tokens["image"],
        "row_end": "<|extra_200|>",
        "image_end": "{eof}{eoi}".format(**tokens),
        "image_end_loss": True,
        "scaffold": "",
        "code_offset": ids[0],
    }
    return NativeLayout(options, (loaded.bos_token_id,))
