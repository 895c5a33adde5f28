"""Which part of the code may import which."""

import ast
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest

from tests.synthetic import random_sample, write_dataset

ROOT = Path(__file__).parent.parent
FRAMEWORKS = ("transformers", "tinker", "lightning", "accelerate", "torchdata", "trl", "datasets")
NETWORK = ("boto3", "botocore", "fsspec", "http", "urllib.request", "socket", "huggingface_hub")
PURE = ("wds_load.errors", "wds_load.format")
# From the top down. A part of `wds_load` may import from its own layer and from those below.
LAYERS = (
    ("__init__", "inspect"),
    ("dataset", "loader", "mixture", "adapters", "frameworks"),
    ("reading", "codecs"),
    ("batch",),
    ("sampling",),
    ("views",),
    ("index",),
    ("layout", "storage"),
    ("format",),
    ("errors", "terminal"),
)
# The only imports that go up: what a sample offers users from higher layers, imported on need.
UPWARD = {
    ("wds_load.format.sample", "wds_load.layout.chats"),
    ("wds_load.format.lazy", "wds_load.inspect.report.cards"),
}
MIGRATIONS = "wds_load.migrations"
# A migration lies in the layer of what it upgrades, and only the reader of that may import it.
MIGRATED_BY = {
    "wds_load.migrations.datasets": {"wds_load.index.dataset_files"},
    "wds_load.migrations.builds": {"wds_build.rewrite.datasets", "wds_build.run.reuse"},
    "wds_load.migrations.states": {"wds_load.sampling.state"},
}
MIGRATION_LAYERS = {
    "__init__": "format",
    "datasets": "index",
    "builds": "index",
    "states": "sampling",
}


@cache
def statements(file):
    """A file's imports, inside functions too, and its classes at the top level."""
    tree = ast.parse(file.read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return imports, [node.name for node in tree.body if isinstance(node, ast.ClassDef)]


def imported(file):
    """Every name that a file imports."""
    for node in statements(file)[0]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        else:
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


def test_imports_point_down_the_layers(graph):
    depths = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}

    def depth(module):
        _, part, file = f"{module}.__init__.__init__".split(".")[:3]
        return depths[MIGRATION_LAYERS[file] if part == "migrations" else part]

    edges = [(a, b) for a in graph if within(a, ["wds_load"]) for b in graph[a]]
    assert ("wds_load.loader", "wds_load.reading.prefetch") in edges
    assert {(a, b) for a, b in edges if depth(b) < depth(a)} == UPWARD


def test_no_modules_import_each_other_in_a_circle(graph):
    TopologicalSorter({a: {b for b in graph[a] if (a, b) not in UPWARD} for a in graph}).prepare()


def test_only_the_readers_of_manifests_plans_and_states_import_migrations(graph):
    importers = {}
    for module, others in graph.items():
        for other in others:
            if within(other, [MIGRATIONS]) and not within(module, [MIGRATIONS]):
                importers.setdefault(other, set()).add(module)
    assert importers == MIGRATED_BY


def test_no_class_name_has_two_meanings():
    files = sources("wds_load") + sources("wds_build")
    names = Counter(name for file in files for name in statements(file)[1])
    assert [name for name, count in names.items() if count > 1] == []


FIRST_BATCH = """
import sys, threading
from wds_load import Loader

files = set()

def note(frame, event, _):
    if event == "call" and frame.f_globals.get("__name__", "").startswith("wds_load"):
        files.add(frame.f_code.co_filename)

sys.setprofile(note)
threading.setprofile(note)
next(iter(Loader(sys.argv[1])))
# Methods that `dataclass` generates are in no file.
print(len(files - {"<string>"}))
"""


@pytest.mark.slow
def test_a_first_batch_runs_code_in_few_files(tmp_path):
    rng = np.random.default_rng(0)
    dataset = write_dataset(tmp_path, (random_sample(n, rng, 50) for n in range(20)))
    files = int(subprocess.check_output([sys.executable, "-c", FIRST_BATCH, dataset], cwd=ROOT))
    assert 10 < files <= 30


def test_only_frameworks_know_of_dataloader_workers():
    files = sources("wds_load", ("frameworks",))
    signs = re.compile(r"get_worker_info|get_spawning_popen|torch\.utils\.data\._")
    assert [file.name for file in files if signs.search(file.read_text())] == []


@pytest.mark.parametrize(
    ("folder", "without", "banned"),
    [
        ("wds_load", (), ("wds_build", "pyarrow", "mmap", "pickle")),
        # A model's own processor is imported only when an image is laid out by it.
        ("wds_load", ("adapters", "codecs", "frameworks", "processors.py"), FRAMEWORKS),
        ("wds_load", ("storage", "checkpoint.py"), NETWORK),
        ("wds_load/inspect", (), ("torch",)),
        ("wds_load/storage", (), ("torch",)),
        ("wds_load/layout", ("processors.py",), ("torch",)),
        ("wds_load/format", (), ("torch", "tokenizers", "os", "pathlib")),
        ("wds_load/sampling", (), ("torch", "tokenizers", "os", "pathlib", "time")),
        ("wds_build", (), ("torchvision", "pickle")),
    ],
)
def test_banned_imports(folder, without, banned):
    assert [found for found in imports(folder, without) if within(found[1], banned)] == []


@pytest.mark.parametrize("name", ["format", "layout", "storage"])
def test_the_lower_layers_stand_on_the_format_alone(name):
    ours = [found for found in imports(f"wds_load/{name}") if within(found[1], ["wds_load"])]
    on_need = [higher for lower, higher in UPWARD if within(lower, [f"wds_load.{name}"])]
    allowed = (*PURE, f"wds_load.{name}", *on_need)
    assert [found for found in ours if not within(found[1], allowed)] == []
