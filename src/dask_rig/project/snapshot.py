"""A copy of a project's source, from which a script runs whatever becomes of the original."""

import importlib.machinery
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from dask_rig.errors import OptionError
from dask_rig.project import sources
from dask_rig.project.roots import IGNORE_FILE, NEVER_SENT, is_library, project_of

_MAX_LINKS = 20_000
# Not even linked, so that they stay behind when someone copies a run's folder to show its logs.
_PRIVATE = re.compile(
    r"\.(git|ssh|aws|netrc|pgpass|pypirc|env.*)|__pycache__|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|.*\.(env|pem|key|p12|pfx|jks|keytab)|.*(credentials|secrets?)(\.(json|ya?ml|toml|ini))?",
    re.IGNORECASE,
)


class Snapshot(NamedTuple):
    project: Path
    #: These are relative to the project.
    script: str
    import_roots: list[str]
    files: dict[str, bytes]
    #: What lies beside the source and is not copied, such as data and configuration.
    links: list[str]

    def save(self, target: Path) -> None:
        for name, content in self.files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)
            if os.access(self.project / name, os.X_OK):
                (target / name).chmod(0o700)
        for name in self.links:
            (target / name).symlink_to(self.project / name)


def take_snapshot(script: Path) -> Snapshot:
    script = Path(os.path.realpath(script))
    project = project_of(script.parent)
    files, own = sources.read_sources(project), script.relative_to(project).as_posix()
    try:
        if script.stat().st_size > sources.MAX_BYTES:
            raise sources.too_large(script, f"over {sources.MAX_BYTES // 2**20} MiB")
        files[own] = script.read_bytes()
        folders = sorted({parent for name in files for parent in Path(name).parents})
        beside = [(f / name).as_posix() for f in folders for name in os.listdir(project / f)]
    except OSError as error:
        raise OptionError(f"cannot read {error.filename}: {error.strerror}") from None
    copied = {*files, *(folder.as_posix() for folder in folders)}
    links = [n for n in beside if n not in copied and not _PRIVATE.fullmatch(Path(n).name)]
    if len(links) > _MAX_LINKS:
        raise sources.too_large(project, f"over {_MAX_LINKS:,} other files beside the source")
    if IGNORE_FILE not in links:
        files[IGNORE_FILE] = b""  # It marks the copy's top.
    roots = [root.as_posix() for root in _import_roots(project, files) if root in folders]
    return Snapshot(project, own, roots, files, links)


def _import_roots(project: Path, files: dict[str, bytes]) -> list[Path]:
    """The project's folders that Python searches, through PYTHONPATH or an editable install."""
    # The first is this command's folder, where the script will have its own.
    searched = sys.path[0 if sys.flags.safe_path else 1 :]
    for path in map(Path, files):
        is_top = (
            path.name == "__init__.py" and f"{path.parent.parent}/__init__.py" not in files
        ) and (name := path.parent.name).isidentifier()
        if is_top and name not in (*sys.modules, *NEVER_SENT):
            hooks = (f for f in sys.meta_path if f is not importlib.machinery.PathFinder)
            spec = next(filter(None, (hook.find_spec(name, None) for hook in hooks)), None)
            searched += map(os.path.dirname, (spec and spec.submodule_search_locations) or ())
    found = (Path(os.path.realpath(each)) for each in searched)
    own = (each for each in found if each.is_relative_to(project) and not is_library(each))
    return [each.relative_to(project) for each in dict.fromkeys(own)]
