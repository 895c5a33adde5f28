"""How each family of models turns an image into tokens. A new family is a file and a line here."""

from wds_load.format.manifest import Geometry
from wds_load.layout.images.grid import GridRule
from wds_load.layout.images.rule import ImageRule

#: By the `model_type` of a checkpoint's config.json. Datasets with codes have none.
FAMILIES: dict[str, type[ImageRule]] = {
    "": GridRule,
    "uniar": GridRule,
}
#: Follows the model type where a dataset holds no images, so that no rule is found for it.
TEXT_ONLY = ", text only"


def image_rule(geometry: Geometry) -> ImageRule | None:
    """`None` for a model that takes no images, or whose way of taking them is not known."""
    rule = FAMILIES.get(geometry.family)
    return rule(geometry) if rule else None
