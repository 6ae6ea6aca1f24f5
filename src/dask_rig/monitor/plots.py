"""The geometry of the dashboard's plots, which its template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask.utils import format_bytes

from dask_rig.monitor.history import Sample

WIDTH, HEIGHT = 500, 150
_LEAST_BYTES = 2**20
_LEAST_SECONDS, _STEP_SECONDS = 60, 20


class Series(NamedTuple):
    label: str
    colour: str
    points: str
    latest: str


class Plot(NamedTuple):
    title: str
    is_stacked: bool
    series: list[Series]
    #: Positions, in percent from the top left, and labels.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


_TIERS = {
    "device": ("device", "#009e73"),
    "host": ("host", "#0072b2"),
    "disk": ("disk", "#e69f00"),
}
_MOVES = {
    "device-to-host": ("device to host", "#0072b2"),
    "host-to-device": ("host to device", "#009e73"),
    "disk-write": ("to disk", "#e69f00"),
    "disk-read": ("from disk", "#cc79a7"),
}


def plots_of(samples: Sequence[Sample]) -> list[Plot]:
    has_stores = any(sample.values["parked"] for sample in samples)
    tiers = {**_TIERS, "parked": ("handover store", "#cc79a7")} if has_stores else _TIERS
    return [
        _plot("Memory by tier", samples, tiers, unit="", is_stacked=True),
        _plot("Spill traffic", samples, _MOVES, unit="/s", is_stacked=False),
    ]


def _plot(
    title: str,
    samples: Sequence[Sample],
    styles: Mapping[str, tuple[str, str]],
    unit: str,
    is_stacked: bool,
) -> Plot:
    ages = [samples[-1].time - sample.time for sample in samples]
    span = max(_LEAST_SECONDS, _STEP_SECONDS * round(ages[0] / _STEP_SECONDS))
    samples = [sample for sample, age in zip(samples, ages, strict=True) if age <= span]
    xs = [WIDTH * (1 - age / span) for age in ages if age <= span]
    floor, layers = [0.0] * len(samples), {}
    for key in styles:
        ceiling = [below + sample.values[key] for below, sample in zip(floor, samples, strict=True)]
        layers[key] = floor, ceiling
        floor = ceiling if is_stacked else floor
    top = _round_up(max(_LEAST_BYTES, *(max(ceiling) for _, ceiling in layers.values())))

    def outline(heights: list[float]) -> list[str]:
        return [f"{x:.1f},{HEIGHT * (1 - y / top):.1f}" for x, y in zip(xs, heights, strict=True)]

    series = []
    for key, (floor, ceiling) in layers.items():
        points = outline(ceiling) + (outline(floor)[::-1] if is_stacked else [])
        latest = format_bytes(int(samples[-1].values[key])) + unit
        series.append(Series(*styles[key], " ".join(points), latest))
    quarters = [n / 4 for n in range(5)]
    return Plot(
        title,
        is_stacked,
        series,
        [(100 * (1 - part), _ago(span * part)) for part in quarters],
        [(100 * (1 - part), _short(top * part) + unit) for part in quarters],
    )


def _round_up(size: float) -> float:
    """To a size whose quarters read well."""
    step = 2 ** math.floor(math.log2(size))
    return float(next(step * times for times in (1, 1.5, 2) if step * times >= size))


def _short(size: float) -> str:
    number, unit = format_bytes(int(size)).split()
    return f"{float(number):g} {unit}"


def _ago(seconds: float) -> str:
    return f"{seconds // 60:.0f}:{seconds % 60:02.0f} ago" if seconds else "now"
