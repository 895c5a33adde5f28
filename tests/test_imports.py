"""Which part of the code may import which."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FRAMEWORKS = ("transformers", "tinker", "lightning", "accelerate", "torchdata", "trl", "datasets")
NETWORK = ("boto3", "botocore", "fsspec", "http", "urllib.request", "socket", "huggingface_hub")
PURE = ("wds_load.errors", "wds_load.format")
# From the top down. A part of `wds_load` may import from its own layer and from those below.
LAYERS = (
    ("__init__", "inspect"),
    ("dataset", "loader", "mixture", "adapters", "frameworks"),
    ("reading",),
    ("index", "sampling", "batch", "views"),
    ("layout", "format", "storage", "migrations"),
    ("errors", "terminal"),
)


def imported(file):
    """Every name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources(folder, without=()):
    files = [f for f in (ROOT / folder).rglob("*.py") if not set(f.parts) & set(without)]
    assert files
    return files


def imports(folder, without=()):
    return [(file.name, name) for file in sources(folder, without) for name in imported(file)]


def within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


@pytest.fixture(scope="module")
def graph():
    """Each of our modules, and those of ours that it imports."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in sources("wds_load") + sources("wds_build")
    }
    return {
        module: {name if name in files else name.rpartition(".")[0] for name in imported(file)}
        & files.keys()
        for module, file in files.items()
    }


@pytest.mark.slow
def test_imports_point_down_the_layers(graph):
    depths = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}

    def depth(module):
        return depths[f"{module}.__init__".split(".")[1]]

    edges = [(a, b) for a in graph if within(a, ["wds_load"]) for b in graph[a]]
    assert ("wds_load.loader", "wds_load.reading.prefetch") in edges
    assert [(a, b) for a, b in edges if depth(b) < depth(a)] == []


def test_no_modules_import_each_other_in_a_circle(graph):
    TopologicalSorter(graph).prepare()


def test_few_files_lie_outside_the_folders():
    assert len([file for file in (ROOT / "wds_load").iterdir() if file.is_file()]) <= 8


def test_only_frameworks_know_of_dataloader_workers():
    files = sources("wds_load", ("frameworks",))
    signs = re.compile(r"get_worker_info|get_spawning_popen|torch\.utils\.data\._")
    assert [file.name for file in files if signs.search(file.read_text())] == []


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
        ("wds_load/sampling", (), ("torch", "tokenizers", "os", "pathlib", "time")),
        ("wds_build", (), ("torchvision", "pickle")),
    ],
)
@pytest.mark.slow
def test_banned_imports(folder, without, banned):
    assert [found for found in imports(folder, without) if within(found[1], banned)] == []


@pytest.mark.parametrize("name", ["format", "layout", "sampling", "storage"])
def test_the_lower_layers_stand_on_the_format_alone(name):
    ours = [found for found in imports(f"wds_load/{name}") if within(found[1], ["wds_load"])]
    assert [found for found in ours if not within(found[1], (*PURE, f"wds_load.{name}"))] == []
