"""Which files of a folder are source, and may leave it."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from dask_rig.errors import OptionError
from dask_rig.project.roots import IGNORE_FILE, NEVER_SENT, folders_from, is_home_or_above

#: Python, and the kernels and extensions that Python code compiles as it runs.
SUFFIXES = (".py", ".pyi", ".pyx", ".pxd", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
IGNORE_FILES = (".gitignore", IGNORE_FILE)
#: In the folder that holds runs, each of which has a copy of some project.
RUNS_MARKER = ".dask-rig-runs"
MAX_BYTES, MAX_FILES, _MAX_ENTRIES = 32 * 2**20, 10_000, 200_000
_NOT_A_PROJECT = {"pyvenv.cfg", "conda-meta", RUNS_MARKER}
_SKIPPED = ("__pycache__", "node_modules", "site-packages")
# A folder whose first so many entries have no source is data, and is not listed further.
_DATA_ENTRIES = 500


class TooLargeError(OptionError):
    """A folder has more source than can be sent."""


class _Rules(NamedTuple):
    folder: Path
    spec: GitIgnoreSpec


def read_sources(root: Path, modules_only: bool = False) -> dict[str, bytes]:
    """By their paths within `root`. With `modules_only`, those that an import can reach."""
    walk = _Walk(root, modules_only)
    paths = list(walk.sources_in(root, _rules_above(root), ()))
    if modules_only:
        paths = [path for path in paths if path.relative_to(root).parts[0] not in walk.compiled]
    found = {}
    for path in sorted(paths):
        with contextlib.suppress(OSError):  # What cannot be read cannot be imported here either.
            found[path.relative_to(root).as_posix()] = path.read_bytes()
    return found


def too_large(root: Path, what: str) -> TooLargeError:
    return TooLargeError(
        f"{root} is too large to send, with {what}; give the script and its modules a folder of "
        f"their own, or list what they do not need in .gitignore or {IGNORE_FILE}"
    )


def _rules_in(folder: Path) -> Iterator[_Rules]:
    for name in (".git/info/exclude", *IGNORE_FILES):
        if os.path.isfile(folder / name):
            try:
                lines = (folder / name).read_text("utf-8-sig", "surrogateescape").splitlines()
            except OSError as error:
                raise OptionError(f"cannot read {folder / name}: {error.strerror}") from None
            yield _Rules(folder, GitIgnoreSpec.from_lines(filter(_is_a_pattern, lines)))


def _is_a_pattern(line: str) -> bool:
    """Git passes over a malformed one."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _rules_above(root: Path) -> list[_Rules]:
    """Those of the folders between `root` and the top of its repository, outermost first."""
    above = folders_from(root)
    above = list(itertools.takewhile(lambda f: not os.path.exists(f / RUNS_MARKER), above))
    tops = [at for at, f in enumerate(above) if os.path.exists(f / ".git")]
    tops = tops or [at for at, f in enumerate(above) if any(_rules_in(f))][-1:] or [0]
    return [rules for folder in above[tops[0] : 0 : -1] for rules in _rules_in(folder)]


def _is_ignored(path: Path, is_folder: bool, rules: Sequence[_Rules]) -> bool:
    """The innermost file with a matching pattern decides."""
    for folder, spec in reversed(rules):
        name = path.relative_to(folder).as_posix() + "/" * is_folder
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


class _Walk:
    def __init__(self, root: Path, modules_only: bool) -> None:
        self._root, self._modules_only = root, modules_only
        self._entries = self._files = self._bytes = 0
        #: The top-level packages with extension modules, which would not work from source alone.
        self.compiled: set[str] = set()

    def sources_in(
        self, folder: Path, rules: Sequence[_Rules], parents: tuple[str, ...]
    ) -> Iterator[Path]:
        if (real := os.path.realpath(folder)) in parents:  # A link leads back up.
            return
        entries = self._entries_of(folder)
        rules = [*rules, *_rules_in(folder)] if entries else rules
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SKIPPED:
                continue
            if entry.name.endswith((".so", ".pyd")) and ".cp" in entry.name:
                self.compiled.add((folder / entry.name).relative_to(self._root).parts[0])
            elif entry.name.endswith(SUFFIXES) and _is_source_file(entry):
                if not _is_ignored(path := folder / entry.name, False, rules):
                    self._count(entry)
                    yield path
            elif _is_folder(entry) and self._may_have_modules(folder, entry.name):  # noqa: SIM102
                if not _is_ignored(path := folder / entry.name, True, rules):
                    yield from self.sources_in(path, rules, (*parents, real))

    def _may_have_modules(self, parent: Path, name: str) -> bool:
        is_top = parent == self._root
        if is_top and is_home_or_above(parent):  # Its other folders are other projects.
            return name not in NEVER_SENT and os.path.exists(parent / name / "__init__.py")
        is_ours = is_top and name in NEVER_SENT
        return not self._modules_only or (name.isidentifier() and not is_ours)

    def _entries_of(self, folder: Path) -> list[os.DirEntry[str]]:
        """None for a folder of data, or for an environment."""
        entries: list[os.DirEntry[str]] = []
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries += itertools.islice(listing, _DATA_ENTRIES)
            if len(entries) < _DATA_ENTRIES or self._has_code(folder, entries):
                entries += itertools.islice(listing, _MAX_ENTRIES)
            else:
                entries.clear()
                self._entries += _DATA_ENTRIES
        self._entries += len(entries)
        if self._entries > _MAX_ENTRIES:
            raise too_large(self._root, f"over {_MAX_ENTRIES:,} files and folders")
        is_other = folder != self._root and any(e.name in _NOT_A_PROJECT for e in entries)
        return [] if is_other else entries

    def _has_code(self, folder: Path, first: Sequence[os.DirEntry[str]]) -> bool:
        is_package = folder == self._root or os.path.exists(folder / "__init__.py")
        return is_package or any(entry.name.endswith(".py") for entry in first)

    def _count(self, entry: os.DirEntry[str]) -> None:
        self._files, self._bytes = self._files + 1, self._bytes + entry.stat().st_size
        if self._files > MAX_FILES:
            raise too_large(self._root, f"over {MAX_FILES:,} source files")
        if self._bytes > MAX_BYTES:
            raise too_large(self._root, f"over {MAX_BYTES // 2**20} MiB of source")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _is_source_file(entry: os.DirEntry[str]) -> bool:
    """A link counts as what it leads to."""
    if entry.is_symlink():
        return os.path.isfile(entry) and os.path.realpath(entry).endswith(SUFFIXES)
    return entry.is_file()
