# TEMP-ALIAS: use BuildConfig, with the layout's options as its own keywords; then delete this file
from typing import Any

from wds_build.config import LAYOUT_OPTIONS, BuildConfig
from wds_load.layout.settings import LayoutSettings


def SampleSettings(layout: LayoutSettings | None = None, **options: Any) -> BuildConfig:  # noqa: N802
    if layout:
        options |= {name: getattr(layout, name) for name in (*LAYOUT_OPTIONS, "template")}
    return BuildConfig(**options)
