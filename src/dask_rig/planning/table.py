"""A plan as a table, for the terminal and for notebooks."""

import functools
from collections.abc import Sequence
from html import escape

from dask_rig.options.values import format_spans
from dask_rig.planning.records import Slot
from dask_rig.planning.shares import readable

NUMBER_COLUMNS = ("GPU limit", "RMM pool", "Threads", "Memory")
# Most slots have the same CPUs.
_spans = functools.lru_cache(maxsize=16)(format_spans)


def rows_of(slots: Sequence[Slot]) -> list[dict[str, str]]:
    """Each slot's text by column, without the columns that are empty throughout."""
    rows = [_cells(slot) for slot in slots]
    used = {column for row in rows for column, text in row.items() if text}
    return [{column: text or "-" for column, text in row.items() if column in used} for row in rows]


def html_of(slots: Sequence[Slot], notes: Sequence[str], warnings: Sequence[str]) -> str:
    def line(tag: str, texts: dict[str, str]) -> str:
        cells = (
            f'<{tag} style="padding: 0.3em 0.8em; '
            f'text-align: {"right" if column in NUMBER_COLUMNS else "left"}">'
            f"{escape(text)}</{tag}>"
            for column, text in texts.items()
        )
        return f"<tr>{''.join(cells)}</tr>"

    rows = rows_of(slots)
    head = line("th", {column: column for row in rows[:1] for column in row})
    body = "".join(line("td", row) for row in rows)
    lines = [*map(escape, notes), *(f"<b>Warning:</b> {escape(w)}" for w in warnings)]
    items = "".join(f"<li>{text}</li>" for text in lines)
    return f"<div><table><thead>{head}</thead><tbody>{body}</tbody></table><ul>{items}</ul></div>"


def _cells(slot: Slot) -> dict[str, str]:
    models = " + ".join(dict.fromkeys(gpu.name for gpu in slot.gpus))
    device_limit = readable(slot.device_memory_limit) if slot.device_memory_limit else "none"
    resources = {k: amount for k, amount in slot.resources.items() if k not in ("GPU", "CPU")}
    return {
        "Worker": str(slot.name),
        "GPU": f"{','.join(gpu.label for gpu in slot.gpus)} {models}".strip(),
        "GPU limit": device_limit if slot.gpus else "",
        "RMM pool": readable(slot.rmm_pool_size) if slot.rmm_pool_size else "",
        "CPUs": _spans(slot.cpus),
        "Threads": str(slot.nthreads),
        "Memory": readable(slot.memory_limit) if slot.memory_limit else "no limit",
        "Resources": " ".join(f"{name}={amount:g}" for name, amount in resources.items()),
        "First port": str(slot.worker_ports[0]) if slot.worker_ports else "",
    }
