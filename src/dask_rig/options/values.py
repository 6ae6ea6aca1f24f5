"""Parsers for values as people type them.

Each takes a Python value or its text, returns one canonical form that it also
accepts again, and raises ValueError saying what it expected.
"""

import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from dask_rig.errors import OptionError

MAX_WORKERS = 1024
MAX_THREADS = 4096
MAX_GPU_INDEX = 1023
MAX_PORT = 65535

#: No worker runs in less, so a bare number below it has lost its unit.
LEAST_HOST_MEMORY = 32 * 2**20
#: The same for a card.
LEAST_DEVICE_MEMORY = 2**20
_MOST_BYTES = 2**63 - 1

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_OFF = ("none", "null", "off", "false")


@dataclass(frozen=True)
class Share:
    """A size given as a part of some whole that only the planner knows."""

    fraction: float

    def of(self, whole: int) -> int:
        return int(whole * self.fraction)


class Bytes(int):
    """A size that was given with its unit, and so is meant however small it is."""


Size = int | Share | None
GpuChoice = Literal["all", "none"] | tuple[int | str, ...]


def checked(name: str, parse: Callable[[Any], Any], value: Any, is_secret: bool = False) -> Any:
    """The parsed value, or an error for the user. None stays None."""
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        shown = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        subject = name if is_secret else f"{name} {shown[:80]!r}"
        raise OptionError(f"bad {subject}: {error}") from None


def anything(value: Any) -> Any:
    return value


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("expected text")
    return str(value)


def existing_file(value: Any) -> str:
    path = os.path.abspath(os.path.expanduser(text(value)))
    if not os.path.isfile(path):
        raise ValueError("there is no such file")
    return path


def path(value: Any) -> str | None:
    return os.path.abspath(os.path.expanduser(text(value))) if value != "" else None


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError("expected true or false")


def one_of(*choices: str, **synonyms: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices and word not in synonyms:
            raise ValueError(f"expected one of: {', '.join([*choices, *synonyms])}")
        return synonyms.get(word, word)

    return parse


def whole_number(lowest: int, highest: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"[+-]?\d{1,30}(\.0*)?", str(value).strip()):
            raise ValueError(f"expected a whole number from {lowest} to {highest}")
        number = int(str(value).split(".")[0])
        if not lowest <= number <= highest:
            raise ValueError(f"it must be from {lowest} to {highest}")
        return number

    return parse


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def worker_count(value: Any) -> int | None:
    return None if _is_auto(value) else whole_number(-MAX_WORKERS, MAX_WORKERS)(value)


def thread_count(value: Any) -> int | None:
    return None if _is_auto(value) else whole_number(0, MAX_THREADS)(value) or None


def library_threads(value: Any) -> int | Literal["auto"]:
    return "auto" if _is_auto(value) else whole_number(1, MAX_THREADS)(value)


def size(value: Any) -> Size:
    """Bytes, a share, or None for no limit. `1` is one byte and `1.0` is the whole."""
    if value is None or isinstance(value, Share | Bytes):
        return value
    word = str(value).strip().lower().replace("_", "")
    if word in _OFF:
        return None
    match = re.fullmatch(rf"({_NUMBER})\s*(%|[kmgtp]i?b?|b)?", word)
    if not match or not math.isfinite(number := float(match[1])):
        raise ValueError("expected a size such as 4GB or '512 MiB', a fraction (0.8) or 80%")
    unit = match[2]
    if number == 0:
        return None
    if unit == "%":
        if number > 100:
            raise ValueError("a percentage cannot be over 100%")
        return Share(number / 100)
    if unit:
        from dask.utils import parse_bytes

        number *= parse_bytes(unit)
    if number > _MOST_BYTES:
        raise ValueError("no machine has that much; lower it, or give 0 for no limit")
    if unit:
        return Bytes(max(1, number))
    if word.isdigit():
        return int(word)
    if number <= 1:
        return Share(number)
    if number < 1024:
        raise ValueError("a fraction cannot be over 1; for a size, add a unit such as GB")
    return int(number)


def lacks_unit(amount: object, least: int) -> bool:
    return type(amount) is int and amount < least


def unit_advice(amount: object) -> str:
    return f"add a unit, as in {amount}{'GB' if len(str(amount)) < 4 else 'MB'}"


def size_from(least: int) -> Callable[[Any], Size]:
    def parse(value: Any) -> Size:
        if lacks_unit(amount := size(value), least):
            raise ValueError(
                "expected a size with its unit, as no worker can run in so few bytes; "
                + unit_advice(amount)
            )
        return amount

    return parse


host_size = size_from(LEAST_HOST_MEMORY)


def byte_count(value: Any) -> int:
    amount = size(value)
    if isinstance(amount, Share):
        raise ValueError("expected a size, such as 200GB")
    return int(amount or 0)


def host_memory(value: Any) -> Size | Literal["auto"]:
    if _is_auto(value):
        return "auto"
    # Dask reads a bare 1 as the whole host.
    return Share(1.0) if str(value).strip() == "1" else host_size(value)


def device_memory(value: Any) -> Size:
    named = {"default": Share(0.8), "auto": Share(1.0)}
    return named.get(str(value).strip().lower()) or size(value)


def libraries(value: Any) -> tuple[str, ...]:
    names = (name for entry in _entries(value) for name in _entries(entry))
    return tuple(dict.fromkeys(map(one_of("cupy", "torch"), names)))


def net_devices(value: Any) -> str | Callable[[int], str] | None:
    """None for "auto", which leaves the choice to UCX."""
    if callable(value):
        return value  # type: ignore[no-any-return]
    if not (name := text(value).strip()):
        raise ValueError("expected a device's name such as mlx5_0:1, a function, or auto")
    return None if _is_auto(name) else name


def duration(value: Any) -> float:
    """Seconds."""
    from dask.utils import parse_timedelta

    if isinstance(value, timedelta):
        value = value.total_seconds()
    word = str(value).strip().lower()
    try:
        if re.fullmatch(rf"{_NUMBER}\s*[a-z]*", word):
            return float(parse_timedelta(word))
    except (KeyError, ValueError, OverflowError):
        pass
    raise ValueError("expected seconds, or a duration such as 30s, 5m or '1 hour'")


def _entries(value: Any) -> list[Any]:
    """The items of a collection, or of text with commas or spaces between them."""
    if isinstance(value, str):
        joined = re.sub(r" ?- ?(?=\d)", "-", " ".join(value.split()))
        words = re.split(r"[, ]+", joined.strip(" []()"))
        return [word.strip("'\"") for word in words if word]
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        if isinstance(value, range) and len(value) > MAX_PORT:
            raise ValueError(f"a list has at most {MAX_PORT} entries")
        return list(value)
    return [value]


def _span(entry: Any, highest: int, what: str, between: str = "-") -> range:
    match = re.fullmatch(rf"(\d{{1,30}})(?:[{between}](\d{{1,30}}))?", str(entry).strip())
    if not match:
        raise ValueError(f"{entry!r:.80} is not a {what} or a range of them")
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise ValueError(f"the range {entry} runs backwards; write {last}{between[0]}{first}")
    if last > highest:
        raise ValueError(f"the highest {what} allowed is {highest}")
    return range(first, last + 1)


def _members(spans: Iterable[range]) -> tuple[int, ...]:
    """In rising order. Spans that overlap cost no more than the numbers in them."""
    members: list[int] = []
    for span in sorted(spans, key=lambda span: span.start):
        members += range(max(span.start, members[-1] + 1 if members else 0), span.stop)
    return tuple(members)


def cpu_list(value: Any) -> tuple[int, ...]:
    return _members(_span(entry, MAX_PORT, "CPU number") for entry in _entries(value))


def format_spans(members: Iterable[int]) -> str:
    """The inverse of cpu_list: 0-3,8."""
    spans: list[list[int]] = []
    for number in sorted(members):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)


def _instead_of_number(number: Any) -> str:
    if isinstance(number, bool):
        return f"write gpus={'all' if number else 'none'!r}"
    if number == 0:
        return "it could be a count or an index; write gpus='none' for no GPU, or gpus=[0]"
    if isinstance(number, numbers.Integral) and int(number) > 0:
        return (
            f"a bare number could be an index or a count; write gpus=[{number}] for that GPU, "
            f"or n_workers={number} for that many"
        )
    return "write gpus='all', or a list of indices; workers_per_gpu shares a GPU"


def gpu_choice(value: Any) -> GpuChoice:
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        value = boolean(value)
    if isinstance(value, numbers.Number):
        raise ValueError(_instead_of_number(value))
    word = value.strip().lower() if isinstance(value, str) else None
    if word == "all":
        return "all"
    chosen: list[int | str] = []
    for entry in [] if word == "none" else _entries(value):
        if str(entry).upper().startswith(("GPU-", "MIG-")):
            chosen.append(str(entry))
        else:
            chosen.extend(_span(entry, MAX_GPU_INDEX, "GPU index"))
        if len(chosen) > MAX_PORT:
            raise ValueError(f"a list has at most {MAX_PORT} entries")
    if word == "":
        raise ValueError("expected indices such as 0-3,6, UUIDs, all or none")
    return tuple(chosen) or "none"


def device_mask(value: Any) -> str:
    return value if isinstance(value, str) else ",".join(map(str, _entries(value)))


def ports(value: Any) -> tuple[int, ...]:
    """The ports to choose from. Empty means any."""
    spans = [_span(entry, MAX_PORT, "port", ":-") for entry in _entries(value)]
    if sum(map(len, spans := list(dict.fromkeys(spans)))) > 4 * MAX_PORT:
        raise ValueError("its ranges overlap; name each port once")
    return tuple(dict.fromkeys(port for span in spans for port in span if port))


def module_names(value: Any) -> tuple[str, ...]:
    names = [name for entry in _entries(value) for name in _entries(text(entry))]
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{name!r} is not a module name")
    return tuple(names)


def scripts(value: Any) -> tuple[str, ...]:
    """Not split at commas: a preload may be a path or Python source."""
    return tuple(map(text, [value] if isinstance(value, str | os.PathLike) else _entries(value)))


def _pairs(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    pairs = []
    for number, entry in enumerate([value] if isinstance(value, str) else _entries(value), 1):
        key, equals, item = str(entry).partition("=")
        if not equals:
            raise ValueError(f"entry {number} should look like KEY=VALUE")
        pairs.append((key.strip(), item))
    return pairs


def resources(value: Any) -> dict[str, float]:
    if isinstance(value, str):
        value = re.sub(" ?= ?", "=", " ".join(value.split())).replace(",", " ").split()
    amounts = {}
    for key, amount in _pairs(value):
        is_number = re.fullmatch(_NUMBER, str(amount).strip().lower())
        if not (key and is_number and math.isfinite(float(str(amount)))):
            raise ValueError(f"'{key}={amount}' should be a name and a number, as in MEM=10e9")
        amounts[key] = float(amount)
    return amounts


def environment(value: Any) -> dict[str, str]:
    variables = {
        key: os.fsdecode(item) if isinstance(item, bytes) else str(item)
        for key, item in _pairs(value)
    }
    for key, item in variables.items():
        if not key or "=" in key or "\0" in key + item:
            name = key.partition("=")[0]  # What follows may be the value.
            raise ValueError(
                f"{name!r} cannot be set as an environment variable; a name must not be empty or "
                "hold '=', and neither it nor its value a null character"
            )
        if key in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            raise ValueError(f"dask-rig sets {key} for each worker; choose GPUs with gpus instead")
    return variables


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping")
    return dict(value)


def worker_name(value: Any) -> str | int | None:
    """Digits make a number, as for `dask worker`, so that cluster managers find the name."""
    name = text(value)
    return int(name) if re.fullmatch(r"0|[1-9]\d{0,17}", name) else name or None


def class_or_name(value: Any) -> type | str:
    if not isinstance(value, type | str):
        raise ValueError("expected a subclass of distributed.Worker, or its dotted name")
    return value


def _from_spec(key: Any, entry: Any) -> dict[str, Any]:
    """One worker in the form that SpecCluster and `dask spec` take. Its key is only a label."""
    if not isinstance(entry, Mapping) or entry.keys() - {"cls", "opts", "options"}:
        raise ValueError(f"the entry {key!r} should be a mapping of cls and opts")
    overrides = {**mapping(entry.get("opts") or {}), **mapping(entry.get("options") or {})}
    cls = entry.get("cls") or "distributed.Nanny"
    dotted = f"{cls.__module__}.{cls.__name__}" if isinstance(cls, type) else str(cls)
    is_stock = re.fullmatch(r"(dask\.)?distributed(\.nanny|\.worker)?\.(Nanny|Worker)", dotted)
    return overrides if is_stock else {"worker_class": cls, **overrides}


def worker_overrides(value: Any) -> tuple[dict[str, Any], ...]:
    example = 'expected a list with one mapping per worker, as in [{"nthreads": 1}, {}]'
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{example} (as text, it must be JSON)") from None
    if isinstance(value, Mapping) and any(isinstance(entry, Mapping) for entry in value.values()):
        value = [_from_spec(key, entry) for key, entry in value.items()]
    if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
        raise ValueError(example)
    if not 0 < len(value) <= MAX_WORKERS:
        raise ValueError(f"it must list from 1 to {MAX_WORKERS} workers")
    return tuple(map(dict, value))
