"""How each family of models turns an image into tokens. A new family is a file and a line here."""

from wds_load.format.manifest import Geometry
from wds_load.layout.images.gemma3 import Gemma3Rule
from wds_load.layout.images.grid import GridRule
from wds_load.layout.images.internvl import InternVLRule
from wds_load.layout.images.llava import LlavaRule
from wds_load.layout.images.own_tokens import OwnTokensRule
from wds_load.layout.images.qwen import Qwen2Rule, Qwen3Rule, Qwen25Rule
from wds_load.layout.images.rule import ImageRule
from wds_load.layout.images.smolvlm import SmolVLMRule
from wds_load.layout.settings import LayoutSettings

#: By the `model_type` of a checkpoint's config.json. Datasets with codes have none.
FAMILIES: dict[str, type[ImageRule]] = {
    "": GridRule,
    "uniar": GridRule,
    "qwen2_vl": Qwen2Rule,
    "qwen2_5_vl": Qwen25Rule,
    "qwen3_vl": Qwen3Rule,
    "qwen3_vl_moe": Qwen3Rule,
    "qwen3_5": Qwen3Rule,
    "qwen3_5_moe": Qwen3Rule,
    "idefics3": SmolVLMRule,
    "smolvlm": SmolVLMRule,
    "gemma3": Gemma3Rule,
    "internvl": InternVLRule,
    "llava": LlavaRule,
}
#: Follows the model type where a dataset holds no images, so that no rule is found for it.
TEXT_ONLY = ", text only"


def image_rule(geometry: Geometry, settings: LayoutSettings | None = None) -> ImageRule | None:
    """The model's image rule.

    `None` if it takes no images, or its way of taking them is not known. The `settings` matter only
    to the tokens of images that are stored as codes.
    """
    if settings and settings.has_own_image_tokens:
        return OwnTokensRule(geometry, settings)
    rule = FAMILIES.get(geometry.family)
    return rule(geometry) if rule else None
