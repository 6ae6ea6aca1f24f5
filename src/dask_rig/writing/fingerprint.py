"""What a run computes, in parts, so that an error can say which part has changed."""

import collections
import hashlib
import pickle
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_rig._upstream.graphs import Alias, DataNode, Graph, GraphNode, Task, TaskRef, fused_parts
from dask_rig.pipeline.layer import placement_in
from dask_rig.writing import inputs
from dask_rig.writing.digests import TOKEN, Digest, Digester, combine, of_bytes, of_installed_source

_SHAPE = "the operations that make the collection"
_DATA = "the data that the script itself holds"
_READER, _ARGUMENTS = "the input of ", "the arguments of "
_MOST_NAMED = 5


class Block(NamedTuple):
    """Neighbouring partitions, with the tasks that they need and no earlier partition did."""

    stop: int
    tasks: Graph
    #: For those tasks and their inputs. Unlike a key, a number is the same in each run.
    numbers: Mapping[Any, int]
    outputs: list[Any]


@dataclass(frozen=True)
class Fingerprint:
    """Of a block, or of several."""

    #: A hash for each part, by its description.
    parts: dict[str, str]
    #: The files that the readers open, and those that the user's code and arguments name.
    files: inputs.Stamps
    argument_files: inputs.Stamps

    @classmethod
    def of_all(cls, blocks: Iterable["Fingerprint"]) -> "Fingerprint":
        whole = cls({}, {}, {})
        for block in blocks:
            for name, own in block.parts.items():
                whole.parts[name] = of_bytes(whole.parts.get(name, "") + own).hash.hex()
            whole.files.update(block.files)
            whole.argument_files.update(block.argument_files)
        return whole

    def changes_since(self, old: "Fingerprint") -> list[str]:
        changes = []
        if listed := _some(old.files.keys() - self.files.keys()):
            changes.append(f"the input no longer has {listed}")
        if self.parts != old.parts and (listed := _some(self.files.keys() - old.files.keys())):
            changes.append(f"the input now also has {listed}")
        modified = [p for p, stamp in old.files.items() if self.files.get(p, stamp) != stamp]
        for path, stamp in old.argument_files.items():
            if inputs.has_argument_changed(path, stamp, self.argument_files.get(path)):
                modified.append(path)
        if modified:
            changes.append(f"the size or time of {_some(modified)} has changed")
        changed = [name for name, own in self.parts.items() if old.parts.get(name, own) != own]
        added, gone = self.parts.keys() - old.parts.keys(), old.parts.keys() - self.parts.keys()
        if listed := _some(changed or added or gone):
            changes.append(f"{listed} changed")
        return changes

    def has_the_rows_of(self, old: "Fingerprint", is_regrouped: bool) -> bool:
        """Whether each partition can be taken to stand for the same input rows as then."""
        deciding = (_DATA, _READER, *([_SHAPE, _ARGUMENTS] if is_regrouped else []))
        names = (name for name in old.parts if name.startswith(deciding))
        is_alike = all(self.parts.get(name) == old.parts[name] for name in names)
        return is_alike and old.files.keys() <= self.files.keys()

    def may_be_random(self, old: "Fingerprint") -> bool:
        """Whether all that changed could be a seed that was drawn anew."""
        changed = [name for name, own in self.parts.items() if old.parts.get(name) != own]
        is_data = (name.startswith((_DATA, _READER, _ARGUMENTS)) for name in changed)
        return bool(changed) and all(is_data) and self.files == old.files


def _some(names: Any) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(sorted(names)[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def in_order(
    graph: Graph, outputs: list[Any], known: Container[Any] = (), limit: int = sys.maxsize
) -> dict[Any, GraphNode]:
    """The tasks that the outputs need, apart from the known, in the same order in each run."""
    found: dict[Any, GraphNode] = {}
    stack = outputs[::-1]
    while stack and len(found) < limit:
        key = stack.pop()
        if key not in found and key not in known and (task := graph.get(key)) is not None:
            found[key] = task
            inputs = task.dependencies
            stack += inputs if len(inputs) < 2 else reversed(list(_references_in(task)))
    return found


def _references_in(node: Any) -> Iterator[Any]:
    """In the order of the arguments. `dependencies` is a set."""
    if isinstance(node, TaskRef | Alias):
        yield node.key if isinstance(node, TaskRef) else node.target
    elif isinstance(node, Task) and node.dependencies:
        if (parts := fused_parts(node)) is None:
            arguments = [*node.args, *node.kwargs.values()]
        else:
            inner, last, given = parts
            used = (key for at in in_order(inner, [last]) for key in _references_in(inner[at]))
            arguments = [given[key] for key in used if key in given]
        for each in arguments:
            yield from _references_in(each)


def fingerprints_of(
    blocks: Iterable[Block], settings: dict[str, Any]
) -> Iterator[tuple[int, Fingerprint]]:
    """Each with its block's end. `settings` are more parts for the first, by description."""
    digester = Digester()
    for block in blocks:
        names = set(map(_name_in, block.tasks))
        digester.begin(found[0] for name in names for found in TOKEN.finditer(name))
        yield block.stop, _fingerprint_of(block, digester, settings)
        settings = {}


def _fingerprint_of(block: Block, digester: Digester, settings: dict[str, Any]) -> Fingerprint:
    walk = _Walk(digester, block.numbers)
    for node in *map(TaskRef, block.outputs), *block.tasks.values():
        walk.add(_SHAPE, walk.shape_of(node, {}))
    for name, value in settings.items():
        walk.add(name, walk.digester.of(value))
    for name, digests in walk.digester.definitions.items():
        walk.add(name, digest := combine("", digests))
        walk.argument_paths.update(digest.paths)

    # A path among the data is an input. One that several tasks are given may be a log.
    repeated = {p for p, n in walk.data_paths.items() if n > 1 or p in digester.repeated_paths}
    files = inputs.stamps_of(walk.data_paths.keys() - repeated - walk.argument_paths)
    files.update(inputs.stamps_of(filter(inputs.is_zarr, repeated & walk.data_paths.keys())))
    for fs, paths in walk.readers.values():
        files.update(inputs.stamps_of(paths, fs))
    named = inputs.stamps_of_arguments(walk.argument_paths | (repeated & walk.data_paths.keys()))
    parts = {name: hashed.hexdigest()[:32] for name, hashed in walk.parts.items()}
    return Fingerprint(parts, files, {p: s for p, s in named.items() if p not in files})


def _name_in(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


class _Walk:
    def __init__(self, digester: Digester, numbers: Mapping[Any, int]) -> None:
        self.digester, self._numbers = digester, numbers
        self.parts: dict[str, Any] = collections.defaultdict(hashlib.sha256)
        self.data_paths: collections.Counter[str] = collections.Counter()
        self.argument_paths: set[str] = set()
        #: The paths that libraries' readers are given, by the kind of file system.
        self.readers: dict[type, tuple[Any, set[str]]] = {}

    def add(self, name: str, digest: Digest) -> None:
        self.parts[name].update(digest.hash)

    def shape_of(self, node: Any, fused: dict[Any, Any], within: str = "") -> Digest:
        """Its functions and inputs. Its plain arguments are added to parts of their own."""
        if isinstance(node, TaskRef | Alias):
            key = node.key if isinstance(node, TaskRef) else node.target
            if key in fused:
                return fused[key]()  # type: ignore[no-any-return]
            # One that is not in the graph is a future, and its key is all that is known of it.
            return of_bytes(str(self._numbers.get(key, key)))
        if isinstance(node, DataNode):
            self.add(_DATA, digest := self.digester.of(node.value))
            self._note_paths(digest, is_root=True)
            return of_bytes("data")
        if parts := fused_parts(node):
            return self._shape_of_fused(*parts, fused)
        if placement := placement_in(node):
            # Where and in what batches it runs, and its limits, may change from run to run.
            step, arguments = pickle.loads(node.args[1])
            digest = combine("", [self.digester.of([step, arguments]), of_installed_source(step)])
            self.add(f"the step {placement.name} or its arguments", digest)
            self.argument_paths.update(digest.paths)
            computed = [each for each in node.args if isinstance(each, TaskRef)]
            return combine("step", (self.shape_of(each, fused) for each in computed))
        return self._shape_of_call(node, fused, within)

    def _shape_of_fused(
        self, inner: Graph, last: Any, given: dict[Any, Any], outer: dict[Any, Any]
    ) -> Digest:
        shapes: dict[Any, Digest] = {}

        def shape(key: Any) -> Digest:
            if key not in shapes:
                node, scope = (inner[key], own) if key in inner else (given[key], outer)
                is_plain = not isinstance(node, GraphNode | TaskRef)
                shapes[key] = self.shape_of(DataNode(key, node) if is_plain else node, scope)
            return shapes[key]

        own = {key: (lambda key=key: shape(key)) for key in (*inner, *given)}
        return shape(last)

    def _shape_of_call(self, task: Task, fused: dict[Any, Any], within: str) -> Digest:
        """`within` is the part of the task that this one is an argument of, if it is one."""
        arguments = [*enumerate(task.args), *sorted(task.kwargs.items())]
        nodes = [each for _, each in arguments if isinstance(each, GraphNode | TaskRef)]
        plain = (
            combine(str(name), [self.digester.of(each)])
            for name, each in arguments
            if not isinstance(each, GraphNode | TaskRef)
        )
        digest = combine("", [self.digester.of(task.func), *plain])
        function = getattr(task.func, "func", task.func)
        name = digest.own_name or getattr(function, "__name__", type(function).__name__)
        is_root = not task.dependencies
        part = within if within and is_root else f"{_READER if is_root else _ARGUMENTS}{name}"
        self.add(part, digest)
        self._note_paths(digest, part.startswith(_READER))
        return combine(name, [self.shape_of(each, fused, part) for each in nodes])

    def _note_paths(self, digest: Digest, is_root: bool) -> None:
        if not is_root:
            self.argument_paths.update(digest.paths)
        elif digest.fs is None or digest.own_name:
            self.data_paths.update(digest.paths)
        else:
            self.readers.setdefault(type(digest.fs), (digest.fs, set()))[1].update(digest.paths)
