"""Lists of hosts, from Python or from a file."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask_rig.errors import OptionError
from dask_rig.options import values
from dask_rig.options.files import MAX_FILE_BYTES, read_limited

HOSTFILE_VERSION = 1
_ADDRESS = re.compile(
    r"(?:(?P<user>\S+)@)?(?:\[(?P<v6>[\w:.%]+)\]|(?P<name>\w[\w.-]*))(?::(?P<port>\d+))?", re.ASCII
)
# The pieces of a line, as a shell quotes them. Not shlex, whose time grows with a word's square.
_PIECE = re.compile(
    r"""
      '(?P<single>[^']*)'
    | "(?P<double>(?:\\.|[^"\\])*+)"
    | \\(?P<escaped>.)
    | (?P<comment>(?:^|\s++)\#.*)
    | (?<=\w)\s++(?P<equals>=)\s*
    | (?P<space>\s+)
    | (?P<plain>[^\s'"\\]+)
    | (?P<unclosed>.)
    """,
    re.VERBOSE,
)
_LONGEST_ADDRESS = 1024
_REPEATABLE = {"env", "prologue"}
# MPI's host files count cores and DeepSpeed's count GPUs, and a host knows both itself.
_IGNORED = ("slots", "max_slots", "max-slots")


@dataclass(frozen=True)
class Host:
    #: As the user wrote it.
    label: str
    name: str
    connect_options: Mapping[str, Any] = field(repr=False)
    remote_python: str | None
    overrides: Mapping[str, Any] = field(repr=False)
    #: Lines for its shell, ahead of Python.
    prologue: tuple[str, ...] = field(default=(), repr=False)


def parse_hosts(
    hosts: Any, connect_options: Any = None, remote_python: Any = None, prologue: Any = None
) -> list[Host]:
    """A host that is repeated as it was, as in a queue's list of nodes, counts once."""
    if isinstance(hosts, str):
        hosts = hosts.replace(",", " ").split()
    elif isinstance(hosts, Mapping):
        hosts = [{"host": name, **(own or {})} for name, own in hosts.items()]
    if not isinstance(hosts, Sequence) or not hosts:
        raise OptionError('there are no hosts; give a list such as ["node1", "node2"]')
    parsed: dict[str, Host] = {}
    for entry, options, python in zip(
        hosts,
        _for_each(connect_options, "connect_options", len(hosts)),
        _for_each(remote_python, "remote_python", len(hosts)),
        strict=True,
    ):
        host = _parse_host(entry, options or {}, python, prologue)
        own = (sorted(map(repr, each.items())) for each in (host.overrides, host.connect_options))
        parsed.setdefault(repr((host.label, host.remote_python, host.prologue, *own)), host)
    return list(parsed.values())


def _for_each(value: Any, name: str, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise OptionError(f"{name} lists {len(value)} for {count} hosts; give one for each host")
    return value


def _parse_host(
    entry: Any, connect_options: Mapping[str, Any], python: Any, prologue: Any = None
) -> Host:
    overrides = dict(entry) if isinstance(entry, Mapping) else {"host": entry}
    label = str(overrides.pop("host", "")).strip()
    found = len(label) <= _LONGEST_ADDRESS and _ADDRESS.fullmatch(
        f"[{label}]" if re.fullmatch(r"[\w.%]*(:[\w.%]*){2,}", label) else label
    )
    if not found:
        raise OptionError(f"bad host {label[:80]!r}: write it as HOST, USER@HOST or HOST:PORT")
    port = values.checked(
        f"port of {label}", values.whole_number(1, values.MAX_PORT), found["port"]
    )
    inline = {"username": found["user"], "port": port}
    options = {**connect_options, **overrides.pop("connect_options", {})}
    options.update({name: value for name, value in inline.items() if value})
    python = overrides.pop("remote_python", python)
    python = values.checked("remote_python", values.text, python)
    prologue = overrides.pop("prologue", prologue) or ()
    lines = prologue if isinstance(prologue, list | tuple) else [prologue]
    lines = tuple(values.checked("prologue", values.text, line) for line in lines if line)
    return Host(label, found["v6"] or found["name"], options, python, overrides, lines)


def parse_jump_hosts(given: Any, connect_options: Any) -> list[Host]:
    """They log in as the hosts do, but on a port of their own."""
    if not given:
        return []
    shared = dict(connect_options) if isinstance(connect_options, Mapping) else {}
    shared.pop("port", None)
    return parse_hosts([given] if isinstance(given, Mapping) else given, shared)


def read_hostfile(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """One host to a line, each with any `option=value`, as entries for SSHCluster."""
    try:
        data = read_limited(path)
    except OSError as error:
        raise OptionError(f"cannot read the host file {path}: {error.strerror}") from None
    except ValueError as error:
        raise OptionError(f"cannot read the host file {path}: {error}") from None
    hosts: list[dict[str, Any]] = []
    # A queue's list of nodes repeats each line for every core.
    parse, size = functools.cache(_parse_line), 0
    for number, line in enumerate(
        data.decode(json.detect_encoding(data), "replace").splitlines(), 1
    ):
        try:
            names, own = parse(line)
            if (size := size + len(names) * len(str(own or ""))) > 4 * MAX_FILE_BYTES:
                raise ValueError("too many hosts have too many options; give those as keywords")
            hosts += ({"host": name, **own} for name in names)
        except ValueError as error:
            raise OptionError(f"{path}, line {number}: {error}") from None
    if not hosts:
        raise OptionError(f"the host file {path} names no host; write one to a line")
    return hosts


def _words(line: str) -> list[str]:
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(line.replace("\N{NO-BREAK SPACE}", " ")):
        kind = str(piece.lastgroup)
        if kind == "unclosed":
            raise ValueError(f"it has no closing quotation or character after {piece[0]}; add one")
        if kind in ("comment", "space"):
            words.append([])
        else:
            text = piece[kind]
            words[-1].append(re.sub(r'\\(["\\])', r"\1", text) if kind == "double" else text)
    return ["".join(pieces) for pieces in words if pieces]


def _parse_line(line: str) -> tuple[list[str], dict[str, Any]]:
    """The hosts that it names, and their options."""
    names: list[str] = []
    overrides: dict[str, Any] = {}
    for number, word in enumerate(_words(line), 1):
        name, equals, value = word.partition("=")
        if not equals and not overrides:
            names += filter(None, word.split(","))
        elif not equals or not value:
            # It may be the rest of a secret that lacks its quotes.
            shown = f"word {number}" if overrides.keys() & _REPEATABLE else repr(word[:80])
            raise ValueError(f"{shown} should look like option=value, as in gpus=0,1")
        elif name in _REPEATABLE:
            overrides.setdefault(name, []).append(value)
        elif overrides.setdefault(name.replace("-", "_"), value) != value:
            raise ValueError(f"{name} is given twice; keep one")
    if not names and overrides.keys() == {"version"}:
        if overrides["version"] != str(HOSTFILE_VERSION):
            raise ValueError(f"this dask-rig reads version {HOSTFILE_VERSION}; upgrade dask-rig")
    elif overrides and not names:
        raise ValueError("it has options but no host; put the host's name first")
    for name in names:
        _parse_host(name, {}, None)
        if name.isdecimal():
            raise ValueError(f"{name} is not a host; for a count, write nworkers={name}")
    own = {name: value for name, value in overrides.items() if name not in _IGNORED}
    return names, own
