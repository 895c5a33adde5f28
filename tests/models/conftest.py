from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pytest

from tests.models.families import new_model, write_checkpoint


@dataclass
class Tiny:
    name: str
    folder: Path
    processor: object

    @cached_property
    def model(self):
        return new_model(self.folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a family's checkpoint by its name. Read only."""

    @cache
    def written(name):
        folder = tmp_path_factory.mktemp("checkpoint")
        return Tiny(name, folder, write_checkpoint(name, folder))

    return written
