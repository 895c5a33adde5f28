"""Which part of the code may import which."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FRAMEWORKS = ("transformers", "tinker", "lightning", "accelerate", "torchdata")
NETWORK = ("boto3", "botocore", "fsspec", "http", "urllib.request", "socket", "huggingface_hub")
PURE = ("wds_load.errors", "wds_load.format")


def imports(folder, without=()):
    """Every module that a file under `folder` imports, inside functions too."""
    files = [f for f in (ROOT / folder).rglob("*.py") if not set(f.parts) & set(without)]
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((file.name, f"{node.module}.{alias.name}") for alias in node.names)


def within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("folder", "without", "banned"),
    [
        ("wds_load", (), ("wds_build", "pyarrow", "mmap", "pickle")),
        ("wds_load", ("adapters", "frameworks"), FRAMEWORKS),
        ("wds_load", ("storage",), NETWORK),
        ("wds_load/inspect", (), ("torch",)),
        ("wds_load/storage", (), ("torch",)),
        ("wds_load/layout", (), ("torch",)),
        ("wds_load/format", (), ("torch", "tokenizers", "os", "pathlib")),
        ("wds_load/order", (), ("torch", "tokenizers", "os", "pathlib", "time")),
        ("wds_build", (), ("torchvision", "pickle")),
    ],
)
def test_banned_imports(folder, without, banned):
    assert [found for found in imports(folder, without) if within(found[1], banned)] == []


@pytest.mark.parametrize("name", ["format", "layout", "order", "storage"])
def test_the_lower_layers_stand_on_the_format_alone(name):
    ours = [found for found in imports(f"wds_load/{name}") if within(found[1], ["wds_load"])]
    assert [found for found in ours if not within(found[1], (*PURE, f"wds_load.{name}"))] == []
