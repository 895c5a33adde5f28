"""The settings of builds that layout version 1 began, said in today's terms.

Version 1 stored no word of the rules that have changed since: its `layout` says only `version: 1`.
These pure functions turn that into named settings, as a manifest or a plan is read. Nothing is
written back, so a dataset keeps its fingerprint when it is resumed or appended to.

Keys that version 1's settings, plans and completion markers lack have their defaults.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from wds_load.format.manifest import ChatTemplate, Recipe

#: The keys with which the `dataset.json` of earlier releases begins.
OPENING_KEYS = ("chat_template", "counts", "fingerprint", "format_version")

# By the fields of `wds_build.config.Conventions`, which describes them.
_VERSION_1 = {
    "layout_version": 1,
    "trim_texts": True,
    "split_rule": "first word",
    "mark_held_out": False,
    "store_ignored_columns": False,
    # It knew neither these compressions nor the files that `datasets` saves.
    "unlisted_files": (
        r".*\.(zstd?|bz2|xz)|(.*/)?(state\.json|dataset_(infos?|dict)\.json|rejects\.jsonl)"
    ),
    "write_bos": False,
    "tokenizer_by_model_type": False,
    "image_tokens_by_family": False,
    "resample_as_encoder": False,
    "codes_avoid_all_markup": False,
}


def upgrade_conventions(recipe: Recipe) -> dict[str, Any]:
    """The conventions in which that build differs from a new one."""
    return dict(_VERSION_1) if _is_version_1(recipe) else {}


def upgrade_defaults(recipe: Recipe) -> dict[str, Any]:
    """That build's values of the options whose defaults have changed, so its command resumes it."""
    if not _is_version_1(recipe):
        return {}
    return {"vision": recipe.settings.get("vision"), "template": recipe.layout.get("template")}


def upgrade_own_template(
    recipe: Recipe, decode: Callable[[list[int]], str], bos_ids: Sequence[int]
) -> ChatTemplate:
    """The model's own chat template. Where that was not stored, a guess at its special tokens.

    `decode` is the dataset's tokenizer's. The source is empty unless the build used the template.
    """
    info = recipe.tokenizer
    if info.own_template:
        return info.own_template
    end = decode([info.eos_id])
    if recipe.model == "builtin":
        return ChatTemplate("", {"eos_token": end, "bos_token": ""}, (end,))
    tokens = {"eos_token": end, "pad_token": decode([info.pad_id])}
    if bos_ids:
        tokens["bos_token"] = decode(list(bos_ids))
    has_processor = recipe.vision.encoder in ("uniar", "chameleon", "pixels")
    used = recipe.chat_template or ChatTemplate("", {}, (end,), has_processor)
    if recipe.layout["template"] != "model":
        used = replace(used, source="", source_with_tools="")
    named = {name: value for name, value in used.variables.items() if name.endswith("_token")}
    return replace(used, variables=tokens | named)


def _is_version_1(recipe: Recipe) -> bool:
    return recipe.layout.get("version") == 1
