"""Finding the chat template, in a checkpoint or a user's file, and all that it is rendered with."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from wds_build.encoders.checkpoint import Checkpoint
from wds_load.errors import DatasetError
from wds_load.format.manifest import ChatTemplate
from wds_load.layout.templates.jinja.sandbox import Sandbox
from wds_load.layout.vocabulary import BUILTIN_PAD

_OF_THE_CHAT = {"messages", "tools", "add_generation_prompt"}

#: A template by its name. `default` serves every chat for which there is no other.
Sources = Mapping[str, str]


def own_sources(checkpoint: Checkpoint, loaded: Any) -> Sources:
    """The checkpoint's chat templates. A processor's beats its tokenizer's, as in transformers."""
    configs, found = checkpoint.configs, None
    if configs["image"]:
        found = configs["processor"].get("chat_template")
        found = found or (checkpoint.json("chat_template.json") or {}).get("chat_template")
    found = found or loaded.chat_template
    sources = {"default": found} if isinstance(found, str) else dict(found or {})
    return sources if "default" in sources else {}


def file_sources(path: str) -> Sources:
    try:
        return {"default": Path(path).expanduser().read_text(encoding="utf-8-sig")}
    except (OSError, UnicodeDecodeError) as error:
        raise DatasetError(
            f"--template {path} is not model, chatml, raw or plain, nor a Jinja file that can be "
            f"read: {getattr(error, 'strerror', error)}"
        ) from None


def own_template(checkpoint: Checkpoint | None, loaded: Any) -> ChatTemplate:
    """The model's chat template, with all its special tokens.

    The source is empty if it has none. With no checkpoint, for the built-in tokenizer.
    """
    if checkpoint is None:
        return ChatTemplate("", {"eos_token": BUILTIN_PAD, "bos_token": ""}, (BUILTIN_PAD,))
    sources = own_sources(checkpoint, loaded)
    return ChatTemplate(
        source=sources.get("default", ""),
        variables=dict(loaded.special_tokens_map),
        stop_tokens=_stop_tokens(checkpoint, loaded),
        of_processor=bool(checkpoint.configs["image"]),
        source_with_tools=sources.get("tool_use", ""),
    )


def sources_of(template: ChatTemplate) -> Sources:
    sources = {"default": template.source, "tool_use": template.source_with_tools}
    return sources if template.source else {}


def chat_template(sources: Sources, options: Mapping[str, Any], own: ChatTemplate) -> ChatTemplate:
    """The template in `sources`, with the user's options and the special tokens of `own`."""
    used = sources["default"], sources.get("tool_use", "")
    read = {name for source in used for name in Sandbox(source, {}).reads()}
    if unread := sorted(options.keys() - (read - _OF_THE_CHAT)):
        raise DatasetError(f"--template-option {unread[0]}: the chat template has no such option")
    # Only those that matter, since versions of transformers differ in the rest.
    tokens = {name: token for name, token in own.variables.items() if name in {*read, "bos_token"}}
    return replace(own, source=used[0], variables=tokens | dict(options), source_with_tools=used[1])


def _stop_tokens(checkpoint: Checkpoint, loaded: Any) -> tuple[str, ...]:
    stated = (checkpoint.json("generation_config.json") or {}).get("eos_token_id")
    ids = [*(stated if isinstance(stated, list) else [stated]), loaded.eos_token_id]
    tokens = (loaded.backend_tokenizer.id_to_token(i) for i in ids if type(i) is int and i >= 0)
    return tuple(sorted(set(filter(None, tokens))))
