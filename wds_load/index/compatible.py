"""Which datasets may be loaded together."""

from collections.abc import Sequence

from wds_load.errors import DatasetError
from wds_load.format.manifest import Manifest
from wds_load.storage import Store


def check_list(datasets: Sequence[tuple[Store, Manifest]]) -> None:
    for other in datasets[1:]:
        check_compatible(datasets[0], other)


def check_compatible(first: tuple[Store, Manifest], other: tuple[Store, Manifest]) -> None:
    """Refuse two datasets whose ids or codes mean different things."""

    def traits(manifest: Manifest) -> dict[str, object]:
        vision = manifest.vision
        return {
            "tokenizer": (manifest.tokenizer.file.sha256[:12], manifest.tokenizer.pad_id),
            "codes": (vision.codes.type, vision.codes.shape, vision.codebook_size),
            "image encoder": (vision.encoder, vision.weights[:12], vision.geometry.step),
            "code offset": manifest.layout.get("code_offset"),
        }

    ours, theirs = traits(first[1]), traits(other[1])
    if differing := [name for name in ours if ours[name] != theirs[name]]:
        details = "; ".join(f"{name} {ours[name]} against {theirs[name]}" for name in differing)
        raise DatasetError(
            f"{first[0].url} and {other[0].url} cannot be loaded as one: {details}. "
            "Build both with the same model."
        )
