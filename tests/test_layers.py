"""Imports point down the layers, and form no cycle."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src"
LAYERS = [
    "_runtime",
    "_kernels",
    "_design",
    "_io",
    "_moments",
    "_objective",
    "_solvers",
    "_inference",
    "_reporting",
    "_model_selection",
    "_estimators",
    "_serialization",
]
IMPORT = re.compile(
    r"^\s*(?:lazy )?(?:from ([\w.]+) c?import (\([^)]*|.*)|c?import ([\w.]+))", re.MULTILINE
)


def read_import_graph():
    """The names that each module imports, in Python or Cython, at any indentation."""
    graph = {}
    for path in SOURCE_DIRECTORY.glob("fastreg/*/**/*.p[xy]*"):
        if "__pycache__" in path.parts:
            continue
        module = ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts)
        imports = graph.setdefault(module.removesuffix(".__init__"), set())
        for package, members, plain_import in IMPORT.findall(path.read_text("utf-8")):
            imports.add(package or plain_import)
            imports.update(f"{package}.{member}" for member in re.findall(r"\w+", members))
    return graph


IMPORT_GRAPH = read_import_graph()


def get_layer(module):
    return module.split(".")[1]


def test_every_package_is_a_layer():
    assert {get_layer(module) for module in IMPORT_GRAPH} == set(LAYERS)


def test_import_graph_includes_subpackages_and_cimports():
    assert "fastreg._kernels.simd" in IMPORT_GRAPH["fastreg._kernels.coordinate_descent.loss"]


def test_no_module_imports_a_higher_layer():
    upward_imports = [
        (module, imported)
        for module, imports in IMPORT_GRAPH.items()
        for imported in imports & IMPORT_GRAPH.keys()
        if LAYERS.index(get_layer(imported)) > LAYERS.index(get_layer(module))
    ]
    assert upward_imports == []


def test_imports_form_no_cycle():
    graph = {module: imports & IMPORT_GRAPH.keys() for module, imports in IMPORT_GRAPH.items()}
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()


@pytest.mark.parametrize("layer", ["_kernels", "_design", "_moments", "_objective", "_solvers"])
def test_numerical_layers_do_not_import_scikit_learn(layer):
    imports = {*names for module, names in IMPORT_GRAPH.items() if get_layer(module) == layer}
    assert imports
    assert [name for name in imports if name.startswith("sklearn")] == []
