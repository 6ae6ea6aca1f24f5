"""The labels of an axis that a step has scaled."""

from fractions import Fraction
from typing import Any

import numpy as np


def scaled(labels: Any, scale: Fraction, pick: int | None = None) -> Any:
    """Those of the new elements' centres. With `pick`, each has an old label: that of the element
    which it is part of, or of the one at that position among those that it stands for."""
    up, down = scale.numerator, scale.denominator
    if scale == 1 or pick is not None or labels.dtype.kind not in "iufMm" or len(labels) < 2:
        return labels[pick or 0 :: down].repeat(up)
    if labels.dtype.kind in "Mm":  # In a unit that is fine enough to fall between two labels.
        labels = labels.astype(np.promote_types(labels.dtype, f"{labels.dtype.kind}8[us]"))
    elif labels.dtype.kind in "iu":
        labels = labels.astype(float)
    if down > 1:
        groups = labels.reshape(-1, down)
        return groups[:, 0] + (groups - groups[:, :1]).mean(axis=1)
    positions = (np.arange(len(labels) * up) + 0.5) / up - 0.5
    below = positions.astype(int).clip(0, len(labels) - 2)
    return labels[below] + (labels[below + 1] - labels[below]) * (positions - below)


def picks_that_give(found: Any, given: Any, scale: Fraction) -> list[int | None]:
    """The values of `pick` with which `scaled` makes the labels that a step made from `given`."""
    picks = None, *range(scale.denominator)
    return [pick for pick in picks if are_alike(found, scaled(given, scale, pick))]


def are_alike(found: Any, expected: Any) -> bool:
    """Judged by the steps between them: map coordinates are large numbers that differ little."""
    kinds = {found.dtype.kind, expected.dtype.kind}
    if kinds not in ({"f"}, {"f", "i"}, {"f", "u"}, {"M"}, {"m"}):
        return bool(np.array_equal(found, expected))
    step = (expected.max() - expected.min()) / len(found)
    return not (abs(found - expected) > step / 100).any()
