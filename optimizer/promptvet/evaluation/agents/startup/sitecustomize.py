"""Makes a Python import a candidate's copy of the repository, and never the user's own tree.

`Checkout.environment` puts this folder on PYTHONPATH, so any Python runs this file as it starts. PROMPTVET_ROOT names
the repository's work trees, and PROMPTVET_COPY the copy. An install leads to the user's code in one of three ways:

- A folder on `sys.path`, from a .pth file or PYTHONPATH. It is replaced by the copy's.
- An import hook or a symlink, as in some editable installs. `CopyFinder` redirects whatever those find.
- Files in site-packages, from an ordinary install. `CopyFinder` prefers the source that they were built from.

This runs in the agent's own Python, so it uses only the standard library, and little of it so as to start quickly.
"""

# ruff: noqa: PTH113, PTH114, PTH117, PTH118, PTH119, PTH120, PTH123, PTH206, PTH208

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

# One work tree may lie within another, so the longest path comes first.
ROOTS = sorted(map(os.path.realpath, os.environ.get("PROMPTVET_ROOT", "").split(os.pathsep)), key=len, reverse=True)
COPY = os.path.realpath(os.environ.get("PROMPTVET_COPY", ""))

_real_folder = lru_cache(maxsize=1024)(os.path.realpath)


class UncachedLoader(SourceFileLoader):
    """Loads a module without reading or writing a .pyc file.

    Python trusts one whose source has the same size and the same time to the second, as two candidates' files can.
    """

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError


class CopyFinder:
    """An import hook that asks the other hooks for a module, and returns the copy's version of what they find."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Raises ModuleNotFoundError for a module that only the user's tree has, or the next hook would load it."""
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                return _redirected(_source_of(spec) or spec)
        return None


def in_copy(path: str) -> str:
    """Returns the copy's counterpart of a path in the user's tree. Any other path stays as it is."""
    if not os.path.isabs(path):
        return path
    folder, name = os.path.split(path)
    real = os.path.realpath(path) if os.path.islink(path) else os.path.join(_real_folder(folder), name)
    root = next((root for root in ROOTS if _is_under(real, root)), None)
    if not root or _is_under(real, COPY) or _is_installed(real):
        return path
    counterpart = os.path.normpath(os.path.join(COPY, os.path.relpath(real, root)))
    # What git ignores is only a link in the copy.
    return path if os.path.realpath(counterpart) == real else counterpart


def _is_under(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def _redirected(spec: ModuleSpec) -> ModuleSpec:
    """Returns a module's spec with its file and folders in the copy."""
    missing = ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
    if spec.has_location and spec.origin:
        file = in_copy(spec.origin)
        if file != spec.origin:
            moved = os.path.isfile(file) and spec_from_file_location(spec.name, file)
            if not moved:
                raise missing
            spec = moved
        if type(spec.loader) is SourceFileLoader and _is_under(_real_folder(os.path.dirname(file)), COPY):
            spec.loader = UncachedLoader(spec.name, file)
    elif spec.submodule_search_locations:
        folders = [in_copy(folder) for folder in spec.submodule_search_locations]
        if folders != list(spec.submodule_search_locations):
            if not any(map(os.path.isdir, folders)):
                raise missing
            spec.submodule_search_locations = folders
    return spec


def _source_of(spec: ModuleSpec) -> ModuleSpec | None:
    """Returns the source in the copy that an installed module or package was built from, if there is one."""
    if not spec.origin or not _is_installed(spec.origin):
        return None
    parent = spec.name.rpartition(".")[0]
    # A module of a regular package goes with its package. Only a namespace has members from different projects.
    if getattr(sys.modules.get(parent), "__file__", None):
        return None
    source = PathFinder.find_spec(spec.name, [os.path.join(folder, *parent.split(".")) for folder in _source_folders()])
    if not source or not source.origin or os.path.basename(source.origin) != os.path.basename(spec.origin):
        return None
    if spec.submodule_search_locations:
        # A folder such as `agents` may only share its name with a library. Then it lacks most of the library's files.
        installed = set(os.listdir(os.path.dirname(spec.origin))) - {"__pycache__"}
        shared = installed.intersection(os.listdir(os.path.dirname(source.origin)))
        if 2 * len(shared) < len(installed):
            return None
    return source


@lru_cache(maxsize=1)
def _source_folders() -> list[str]:
    """Returns where the copy may hold packages: its root, any project that was installed from it, and their `src`."""
    projects = [COPY]
    for site in filter(os.path.isdir, filter(_is_installed, sys.path)):
        for name in os.listdir(site):
            record = os.path.join(site, name, "direct_url.json")
            if name.endswith(".dist-info") and os.path.isfile(record):
                projects.append(in_copy(_installed_from(record)))
    return [folder for path in projects if _is_under(path, COPY) for folder in (path, os.path.join(path, "src"))]


def _installed_from(record: str) -> str:
    """Returns the folder in an installer's note of where a package came from."""
    import json
    from urllib.parse import unquote, urlsplit

    with open(record, encoding="utf-8") as file:
        return unquote(urlsplit(json.load(file).get("url", "")).path)


def _run_shadowed() -> None:
    """Runs the sitecustomize module that Python would have run without this one, if there is any."""
    others = [folder for folder in sys.path if _real_folder(folder) != _real_folder(os.path.dirname(__file__))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if "PROMPTVET_ROOT" in os.environ and "PROMPTVET_COPY" in os.environ:
    sys.path[:] = map(in_copy, sys.path)
    sys.meta_path.insert(0, CopyFinder())
_run_shadowed()
