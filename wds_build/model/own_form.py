"""Models whose codes are tokens of their own vocabulary: the settings that they bring with them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from wds_build.encoders import Vision
from wds_build.encoders.checkpoint import Checkpoint
from wds_build.encoders.pixels import family_of
from wds_build.pipeline.settings import SampleSettings
from wds_load.errors import DatasetError
from wds_load.layout.settings import LayoutSettings

# The model's own limit of pixels gives every image a shorter edge than this, and so decides.
_NO_CAP = 16384


@dataclass(frozen=True)
class OwnForm:
    """`layout` has values of `LayoutSettings`. `bos_ids` are what the processor puts first."""

    layout: dict[str, Any]
    bos_ids: tuple[int, ...]

    def under(self, settings: SampleSettings, has_template: bool) -> SampleSettings:
        """The settings, with the model's own value for each that no flag has changed."""
        given, usual = settings.layout, LayoutSettings()
        own = {k: v for k, v in self.layout.items() if getattr(given, k) == getattr(usual, k)}
        return replace(
            settings,
            layout=replace(given, **own),
            template=settings.template or ("model" if has_template else "plain"),
            max_long_edge=settings.max_long_edge or _NO_CAP,
        )


def own_form(checkpoint: Checkpoint, tokenizer: Any, vision: Vision) -> OwnForm | None:
    """The model's own image tokens.

    `None` if it has none, or if its codes are another encoder's.
    """
    family = family_of(checkpoint)
    if family not in _FORMS or family != vision.name:
        return None
    return _FORMS[family](tokenizer, vision.codebook_size or 0)


def _emu3(tokenizer: Any, codebook_size: int) -> OwnForm:
    names = ("boi", "image_wrapper", "image", "eof", "eoi", "bos")
    tokens = {name: getattr(tokenizer, f"{name}_token", None) for name in names}
    if missing := [name for name, token in tokens.items() if not token]:
        raise DatasetError(f"the tokenizer names no {missing[0]}_token, which Emu3's must")
    find = tokenizer.backend_tokenizer.token_to_id
    ids = [find(f"<|visual token {code:06}|>") for code in range(codebook_size)]
    if ids[0] is None or ids != [*range(ids[0], ids[0] + codebook_size)]:
        raise DatasetError(
            f"the tokenizer does not have Emu3's {codebook_size:,} visual tokens, one after another"
        )
    layout = {
        "image_start": "{boi}{{rows}}*{{cols}}{image_wrapper}".format(**tokens),
        "image_placeholder": tokens["image"],
        "row_end": "<|extra_200|>",
        "image_end": "{eof}{eoi}".format(**tokens),
        "image_end_loss": True,
        "scaffold": "",
        "code_offset": ids[0],
    }
    return OwnForm(layout, (tokenizer.bos_token_id,))


# By the `model_type` of a checkpoint's config.json.
_FORMS: dict[str, Callable[[Any, int], OwnForm]] = {"emu3": _emu3}
