import os
from importlib.util import find_spec
from pathlib import Path

import pytest


def stock_templates():
    """The folder of chat templates that trl ships, or the one that `CHAT_TEMPLATES` names."""
    if named := os.environ.get("CHAT_TEMPLATES"):
        return Path(named)
    if (trl := find_spec("trl")) is None:
        pytest.skip("the chat templates are trl's", allow_module_level=True)
    return Path(trl.origin).parent / "chat_templates"
