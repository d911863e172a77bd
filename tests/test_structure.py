"""The rules of docs/contributing/architecture.md."""

import ast
import graphlib
import os
import sys
from collections import defaultdict

from helpers import ROOT, run

PACKAGE = ROOT / "minimind_ds"
# Lowest first. A part may import from itself and from lower lines.
LAYERS = [
    ["interrupts", "terminal", "paths"],
    ["errors", "privacy"],
    ["files"],
    ["buckets"],
    ["hub", "run_files", "worker"],
    ["config"],
    ["zero", "data", "model", "runtime"],
    ["recipe", "rewards", "tools"],
    ["generation"],
    ["objectives"],
    ["runs"],
    ["export"],
    ["evaluation"],
    ["train", "report"],
    ["checks", "bench"],
    ["api"],
    ["cli", "__init__"],
    ["__main__"],
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}
WITHOUT_TORCH = {*(part for parts in LAYERS[:6] for part in parts), "zero", "recipe", "rewards", "tools"}
MODULES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path, tree in MODULES.items():
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported(tree):
            package, _, rest = name.partition(".")
            part = rest.partition(".")[0]
            if package == "minimind_ds" and part not in (own, "__version__"):
                assert HEIGHT[part] < HEIGHT[own], f"{path} imports {name}"
            assert package != "deepspeed" or own == "train", f"{path} imports {name}"
            assert package != "torch" or own not in WITHOUT_TORCH, f"{path} imports {name}"


def test_no_package_has_a_cycle_among_its_parts():
    """A part is a module or a subpackage."""
    names = {path: path.relative_to(ROOT).with_suffix("").parts for path in MODULES}
    graphs = defaultdict(lambda: defaultdict(set))
    for path, own in names.items():
        for other in (tuple(name.split(".")) for name in imported(MODULES[path]) if name.startswith("minimind_ds.")):
            depth = len(os.path.commonprefix([own, other]))
            if depth < min(len(own), len(other)):
                graphs[own[:depth]][own[depth]].add(other[depth])
    assert {("minimind_ds", "train"), ("minimind_ds", "data", "read")} < graphs.keys()
    for graph in graphs.values():
        graphlib.TopologicalSorter(graph).prepare()


def test_generating_and_exporting_load_nothing_of_training(trained_run, tmp_path):
    program = f"""
import sys
from minimind_ds.cli.main import dispatch
dispatch(["generate", "{trained_run}", "--max-new-tokens", "2"])
dispatch(["export", "{trained_run}", "--out", "{tmp_path}/a.gguf"])
print([name for name in sys.modules if name.startswith(("minimind_ds.train", "deepspeed"))])
"""
    assert run([sys.executable, "-c", program]).stdout.endswith("\n[]\n")
