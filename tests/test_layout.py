"""The direction of imports, as docs/architecture.md gives it."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LEVELS = [
    {"_compat", "_extras", "_text", "_version"},
    {"_jaxpr"},
    {"_kernels"},
    {"_core"},
    {"_fusion"},
    {"_layer"},
    {"_selection"},
    {"_calibration", "_stages"},
    {"_weights"},
    {"_porting"},
    {"nnx", "linen"},
    {"models"},
    {"_bench", "_check"},
    {"_cli"},
    {"__main__"},
]
LEVEL = {name: number for number, names in enumerate(LEVELS) for name in names}
TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_text()
    )
    for file in (ROOT / "jbn").rglob("*.py")
}


def _imports(tree):
    """Every module that is imported, also inside a function or only for types."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in TREES and node.module != "jbn" else node.module


IMPORTS = {name: set(_imports(tree)) for name, tree in TREES.items() if name != "jbn"}
OURS = {name: {m for m in found if m in TREES} for name, found in IMPORTS.items()}


def test_no_inner_module_imports_the_top_level():
    assert [name for name, found in OURS.items() if "jbn" in found] == []


def test_each_level_imports_only_those_above_it():
    pairs = {
        (a.split(".")[1], b.split(".")[1]) for a, found in OURS.items() for b in found - {"jbn"}
    }
    assert ("_core", "_kernels") in pairs
    assert [(a, b) for a, b in pairs if a != b and LEVEL[b] >= LEVEL[a]] == []


def test_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(OURS).static_order())) == len(OURS)


def test_linens_scopes_are_reached_only_behind_the_fence():
    fenced = {"Scope", "InterceptorContext", "intercept_methods", "scope"}
    users = {
        name
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if getattr(node, "id", getattr(node, "attr", None)) in fenced
    }
    # Running any linen model in inference takes an interceptor too, which touches no scope.
    users.remove("jbn._porting.flax_runners")
    assert users and all(name.startswith("jbn.linen._scopes.") for name in users)


def test_no_private_module_of_another_library():
    foreign = {m for found in IMPORTS.values() for m in found if not m.startswith("jbn")}
    assert [m for m in foreign if "._" in m] == []


def test_import_loads_only_jax_and_numpy():
    code = (
        "import sys, jax.numpy; before = set(sys.modules); import jbn; "
        "new = set(sys.modules) - before; "
        "print(*(m for m in new if m.split('.')[0] not in sys.stdlib_module_names))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[0] for name in loaded} - {"jax", "numpy"} == {"jbn"}
    folders = {name.split(".")[1] for name in loaded if name.startswith("jbn.")}
    assert folders <= {"_compat", "_core", "_fusion", "_jaxpr", "_kernels", "_text", "_version"}
