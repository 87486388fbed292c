"""Imports point only towards the layers that come earlier."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "torchbss"
LAYERS = ["core", "geometry", "kernels", "stft", "parts", "algorithms", "chunks", "pipeline", "api", "estimators"]
LAYERS += ["io", "arrays", "data", "plots", "experiments", "cli"]


def imported_layers(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    layers = {[*name.split("."), "api"][1] for name in names if name.split(".")[0] == "torchbss"}
    return {layer if layer in LAYERS else "api" for layer in layers}  # the package's own names reach up to the api


def test_imports_of_every_form_are_seen():
    source = (
        "import torchbss.cli.jobs, torch\nfrom torchbss import stft, AuxIVA\ndef f():\n from torchbss.io import audio"
    )
    assert imported_layers(source) == {"cli", "stft", "api", "io"}


@pytest.mark.parametrize("layer", sorted({path.stem for path in PACKAGE.glob("[!_]*")} - {"conf"}))
def test_a_layer_imports_none_after_it(layer):
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        assert imported_layers(path.read_text(encoding="utf-8")) <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_each_folder_says_what_belongs_there():
    assert all(ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) for path in PACKAGE.rglob("__init__.py"))
