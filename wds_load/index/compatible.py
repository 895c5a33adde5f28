"""Which datasets may be loaded together.

Each check compares some *traits* of two manifests: a dictionary from the words that a message uses
to values that must be equal. `layout` is imported only on need, since it brings the tokenizer.
"""

import warnings
from collections.abc import Callable, Sequence

from wds_load.errors import DatasetError
from wds_load.format.manifest import Manifest
from wds_load.index.dataset_files import read_file
from wds_load.storage import Store

Opened = tuple[Store, Manifest]
Traits = Callable[[Manifest], dict[str, object]]

# By the hash of a tokenizer's file. A mixture of a hundred sources has one or two of those.
_identities: dict[str, str] = {}


def check_compatible(first: Opened, other: Opened) -> None:
    """Refuse two datasets whose ids or codes mean different things."""
    differences = _differences(first, other, _meaning)
    ours, theirs = (manifest.tokenizer.file.sha256 for _, manifest in (first, other))
    remedy = "Build both with the same model."
    if ours != theirs and _identity(first) != _identity(other):
        differences.insert(0, f"tokenizer {ours[:12]} against {theirs[:12]}")
        remedy += " Two versions of transformers may also load one tokenizer differently."
    _refuse(first, other, differences, remedy)


def check_list(datasets: Sequence[Opened]) -> None:
    """Refuse datasets that cannot share batches: their pixels and chats must be alike too."""
    first = datasets[0]
    for other in datasets[1:]:
        check_compatible(first, other)
        remedy = "Build both with the same model and template, or make them sources of a Mixture."
        _refuse(first, other, _differences(first, other, _preparation), remedy)
        for traits, (fault, outcome) in _TOLERATED.items():
            if differences := _differences(first, other, traits):
                warnings.warn(
                    f"{first[0].url} and {other[0].url} {fault}: {'; '.join(differences)}. "
                    f"Each sample keeps its own {outcome}.",
                    stacklevel=2,
                )


def check_one_layout(datasets: Sequence[Opened]) -> None:
    """Refuse datasets of different layouts, since views would give all of them the first's."""
    for other in datasets[1:]:
        differences = _differences(datasets[0], other, _layout)
        _refuse(datasets[0], other, differences, "For views, make each a source of its own.")


def _meaning(manifest: Manifest) -> dict[str, object]:
    """What gives ids and codes their meaning, but for the tokenizer."""
    vision = manifest.vision
    return {
        "tokenizer's padding": manifest.tokenizer.pad_id,
        "codes": (vision.codes.type, vision.codes.shape, vision.codebook_size),
        "image encoder": (vision.encoder, vision.weights[:12], vision.geometry.step),
        "code offset": manifest.layout.get("code_offset"),
    }


def _preparation(manifest: Manifest) -> dict[str, object]:
    """What decides how a batch is prepared for a model."""
    geometry = manifest.vision.geometry
    template = manifest.chat_template
    traits: dict[str, object] = {
        "chat template": template.digest if template else "none",
        "pixel normalisation": (geometry.mean, geometry.std, geometry.temporal_patch),
    }
    # With no family, images are Qwen-VL's plain grids, which need no further settings.
    if geometry.family:
        traits["image processor"] = (geometry.family, geometry.processor)
    return traits


def _layout(manifest: Manifest) -> dict[str, object]:
    from wds_load.layout.settings import LayoutSettings

    # Read as settings, so that an absent key equals its default.
    settings = {k: v for k, v in vars(LayoutSettings.of(manifest)).items() if k != "version"}
    options = manifest.chat_template and manifest.chat_template.variables
    return settings | {"template options": options, "BOS": manifest.tokenizer.bos_ids}


def _resampling(manifest: Manifest) -> dict[str, object]:
    from wds_load.layout.images.rule import BICUBIC

    if manifest.vision.codes.type == "none":
        return {}
    return {"Pillow's filter": manifest.vision.geometry.processor.get("resample", BICUBIC)}


# Traits that may differ, with the two phrases of their warning.
_TOLERATED = {
    _layout: ("are laid out differently", "layout"),
    _resampling: ("have their images resized differently", "codes"),
}


def _differences(first: Opened, other: Opened, traits: Traits) -> list[str]:
    """The traits that both datasets have, with other values, in words."""
    ours = traits(first[1])
    theirs = traits(other[1])
    differing = [name for name in ours if ours[name] != theirs.get(name, ours[name])]
    return [f"{name} {ours[name]!r} against {theirs[name]!r}" for name in differing]


def _refuse(first: Opened, other: Opened, differences: list[str], remedy: str) -> None:
    if differences:
        raise DatasetError(
            f"{first[0].url} and {other[0].url} cannot be loaded as one: "
            f"{'; '.join(differences)}. {remedy}"
        )


def _identity(dataset: Opened) -> str:
    """A hash that two tokenizers share if they give the same ids, however their files differ."""
    from wds_load.layout.vocabulary import tokenizer_identity

    store, manifest = dataset
    file = manifest.tokenizer.file
    if file.sha256 not in _identities:
        definition = read_file(store, file).decode(errors="replace")
        _identities[file.sha256] = tokenizer_identity(definition)
    return _identities[file.sha256]
