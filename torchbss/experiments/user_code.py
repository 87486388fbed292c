"""A user's functions and modules: finding them by name, and noticing when their code changes."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

from torchbss.experiments.files import checksum, digest

PACKAGE = Path(__file__).resolve().parents[1]
BASELINES = "torchbss.experiments.baselines."


def search_here() -> None:
    """Lets modules in the current folder be imported. It comes last, so that it hides no installed package."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def find(name: str) -> Any:
    """What `module.function` names."""
    search_here()
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(module), attribute)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise ValueError(f"cannot load {name}: {type(error).__name__}: {error}") from None


def check_call(name: str, function: Any, *arguments: str, **keywords: Any) -> None:
    """Raise unless `function` would accept such a call."""
    try:
        signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{key}=..." for key in keywords)])
        raise ValueError(f"{name} cannot be called as ({call}): {error}") from None


def code_digest(names: Iterable[str]) -> str:
    """Changes with torchbss's code, with the packages of these dotted names, and with whatever those import."""
    search_here()
    peers = sorted(name.removeprefix(BASELINES).partition(".")[0] for name in names if name.startswith(BASELINES))
    packages = sorted({name.partition(".")[0] for name in names} - {"torchbss"})
    return digest([_own_digest(), [_versions(peer) for peer in peers], [_package_digest(name) for name in packages]])


# The digests are cached as modules are: an edit during a sweep must not rename the rows of the code that was loaded.
@cache
def _own_digest() -> str:
    files = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("[!.]*") if path.is_file()}
    # Trained weights count as code. The command line and the configs decide no row that the settings do not.
    kept = sorted(path for path in files if not {"__pycache__", "cli", "conf"} & set(path.parts))
    return digest([(path.as_posix(), checksum(PACKAGE / path)) for path in kept])


@cache
def _package_digest(root: str) -> str:
    """Local code counts by its text, as does the root. Other installed packages count by their versions."""
    found: dict[str, Any] = {}
    waiting = {root}
    while waiting:
        name = waiting.pop()
        places = _places(name)
        is_installed = any({"site-packages", "dist-packages"} & set(place.parts) for place in places)
        if is_installed and name != root:
            found[name] = _versions(name)
            continue
        files = sorted(file for place in places for file in (place.rglob("*.py") if place.is_dir() else [place]))
        found[name] = [(file.name, checksum(file)) for file in files]
        if not is_installed:
            imported = {module for file in files for module in _imports(file)}
            waiting |= imported - found.keys() - sys.stdlib_module_names - {"torchbss", "__main__"}
    return digest(found)


def _places(name: str) -> list[Path]:
    """A package's folders, or a module's file."""
    if (spec := find_spec(name)) is None:
        return []
    places = map(Path, spec.submodule_search_locations or [str(spec.origin)])
    return [place for place in places if place.exists()]


_distributions = cache(packages_distributions)


def _versions(package: str) -> list[str]:
    return sorted({version(name) for name in _distributions().get(package, [])})


def _imports(file: Path) -> Iterator[str]:
    """The top-level packages that a file imports, inside its functions too."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or a draft that nothing imports
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
