"""Reading the YAML file that describes a submitted run's cluster."""

import json
import re
from collections.abc import Hashable
from typing import Any

import yaml

from dask_rig.errors import OptionError

VERSION = 1
_MAX_BYTES = 2**18
# YAML would read 12:00:00 as 43200, which to Slurm is minutes, and the account 0123 as 83.
_NOT_A_NUMBER = re.compile(r".*:|[-+]?0[\dxb_]|.*_")


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        is_number = tag.endswith((":int", ":float"))
        is_text = tag.endswith(":timestamp") or (is_number and _NOT_A_NUMBER.match(value))
        return self.DEFAULT_SCALAR_TAG if is_text else tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).replace("-", "_")) in seen:
                problem = f"{name[:80]} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def parse(text: str | bytes, source: str) -> Any:
    """As plain JSON values. An error quotes no line, since one may hold a token."""
    try:
        size, pieces = 0, []
        # Piece by piece, since a few aliases can stand for gigabytes.
        for piece in json.JSONEncoder().iterencode(yaml.load(text, _Loader)):
            if (size := size + len(piece)) > 4 * _MAX_BYTES:
                raise ValueError("its aliases stand for too much")
            pieces.append(piece)
        return json.loads("".join(pieces))
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, str(error.problem)
        if "'\\t'" in problem:
            problem = "YAML allows no tab here; use spaces"
        elif mark and "\xa0" in (mark.buffer or ""):
            problem += "; the file has no-break spaces, so type plain ones in their place"
        line = f", line {mark.line + 1}" if mark else ""
        raise OptionError(f"{source}{line}: {problem}") from None
    except yaml.reader.ReaderError:
        raise OptionError(f"{source} is not plain text; save it as UTF-8") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise OptionError(f"{source} cannot be read as plain YAML: {error}") from None


def read_cluster_file(path: str) -> dict[str, Any]:
    """Its settings, without the version."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(f"cannot read the cluster file {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise OptionError(
            f"{path} is over {_MAX_BYTES // 1024} KiB; check that it is the right file"
        )
    settings = parse(data, path)
    if not isinstance(settings, dict):
        raise OptionError(f"{path} is not a cluster file, which has lines such as `cores: 8`")
    if "version" not in settings:
        raise OptionError(f"{path} has no version; begin it with the line `version: {VERSION}`")
    if str(version := settings.pop("version")) not in (f"{VERSION}", f"{VERSION}.0"):
        raise OptionError(
            f"{path} has version {version!r:.40}, and this dask-rig reads {VERSION}; correct it, "
            "or upgrade dask-rig"
        )
    return settings
