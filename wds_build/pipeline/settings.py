"""The settings that decide a sample's bytes. A dataset records all of them."""

from dataclasses import dataclass, field
from typing import Any

from wds_load.layout.settings import LayoutSettings

DEFAULT_CAP = 960


@dataclass(frozen=True)
class SampleSettings:
    """Where `vision` and `template` are `None`, `open_model` tells them from the checkpoint."""

    layout: LayoutSettings = field(default_factory=LayoutSettings)
    vision: str | None = None
    template: str | None = None
    template_options: tuple[tuple[str, Any], ...] = ()
    keep_images: bool = False
    store_as: str | None = None
    code_type: str | None = None
    add_control_tokens: bool = False
    max_long_edge: int | None = None
    max_sequence_length: int = 32768
    overflow: str = "shrink"
    crop: int | None = None
    canvas: int | None = None
    canvas_background: tuple[int, int, int] = (128, 128, 128)

    @property
    def cap(self) -> int | None:
        """The limit on an image's long edge. By default only images stored as codes have one."""
        return self.max_long_edge or (DEFAULT_CAP if self.vision == "codes" else None)

    @property
    def stores_pixels(self) -> bool:
        return self.keep_images or self.vision == "pixels"
