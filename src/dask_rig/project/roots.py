"""Where a script's project is, and from which of its folders modules are imported."""

import inspect
import os
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path

#: It has the syntax of .gitignore, and also marks a project's top.
IGNORE_FILE = ".rigignore"
_MARKERS = (IGNORE_FILE, ".git", "pyproject.toml", "setup.py")
_INSTALLED = {"site-packages", "dist-packages"}
#: Every host has its own.
NEVER_SENT = ("dask", "dask_rig", "distributed")


def is_home_or_above(folder: Path) -> bool:
    return Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(folder)


def folders_from(folder: Path) -> list[Path]:
    """It and its parents. A home may be a repository of dotfiles, which is no project."""
    return [folder, *(each for each in folder.parents if not is_home_or_above(each))]


def project_of(folder: Path) -> Path:
    """The top of the project that has this folder. Unmarked, it is where the user works."""
    folders = folders_from(folder)
    marked = (each for each in folders if any(os.path.exists(each / name) for name in _MARKERS))
    working = Path(os.path.realpath(os.curdir))
    return next(marked, working if working in folders else folder)


def is_library(folder: Path) -> bool:
    own = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts"))
    is_pythons = any(folder.is_relative_to(os.path.realpath(each)) for each in own)
    return is_pythons or not _INSTALLED.isdisjoint(folder.parts)


def import_roots() -> list[Path]:
    """This program's own folders of modules, in the order in which Python searches them."""
    searched = (Path(os.path.realpath(entry)) for entry in sys.path)
    own = [each for each in searched if os.path.isdir(each) and not is_library(each)]
    project = project_of(own[0]) if own else None
    # A site's PYTHONPATH may name much that the program never uses.
    used = _sources_of_imported_modules()
    wanted = [each for each in own if each in used or (project and each.is_relative_to(project))]
    # An editable install may be found by a hook, and so not be on the path.
    return list(dict.fromkeys([*wanted, *sorted(used)]))


def _sources_of_imported_modules() -> set[Path]:
    found = set[str]()
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("_") or name in NEVER_SENT:
            continue
        # Not getattr, which would load a lazy module.
        spec = inspect.getattr_static(module, "__spec__", None)
        if isinstance(spec, ModuleSpec) and spec.name == name:
            places = spec.submodule_search_locations or [spec.origin or ""][: spec.has_location]
            found.update(os.path.dirname(place) for place in places)
    folders = {Path(os.path.realpath(each)) for each in found if os.path.isdir(each)}
    return {each for each in folders if not is_library(each)}
