"""How far ahead a step asks, and the words of the warning for a missing resource."""

import math

import pytest

from dask_rig.pipeline.missing_resources import explain
from dask_rig.pipeline.scheduling.throughput import Throughput


def paced(lead, each, finished=100):
    throughput = Throughput()
    for number in range(1, finished + 1):
        throughput.note_ready(lead)
        throughput.note_finished(number * 2 * each, 10, each, slots=1)
    return throughput


@pytest.mark.parametrize(
    ("throughput", "slots", "threads", "window"),
    [
        (Throughput(), 1, 64, 8),
        (Throughput(), 0, 1, 5),
        (paced(0.01, 1), 1, 64, 4),
        (paced(0.01, 1), 8, 64, 25),
        (paced(4, 0.125), 1, 64, 43),
        (paced(4, 0.125, finished=2), 1, 64, 10),
        (paced(4, 0.125), 1, 2, 7),
    ],
)
def test_the_window_is_what_keeps_the_step_busy(throughput, slots, threads, window):
    assert throughput.window(slots, threads) == window


def test_rates_are_recent_and_fall_while_the_step_starves():
    assert Throughput().rates(1, 5, False) is None
    assert paced(0, 0.1).rates(1, 20.5, True) == pytest.approx((50, 0.5), rel=0.03)
    assert paced(0, 0.1).rates(1, 22.5, False) == pytest.approx((40, 0.4), rel=0.03)
    assert paced(0, 0.1).rates(1, 30, True) == (0, 0)


@pytest.mark.parametrize(
    ("resources", "offers", "said"),
    [
        ({"gpu": 1}, [{"GPU": 1}, {"CPU": 4}], "CPU=4 or GPU=1); write 'GPU' for 'gpu'"),
        ({"GPU": 1}, [{"CPU": math.inf}], "offer CPU); add GPU workers"),
        ({"GPU": 2}, [{"GPU": 1}], "ask for less"),
        ({"SSD": 1}, [{}], "no resources); give workers SSD"),
        (None, [{"GPU": 1}], "start some with cpu_workers"),
    ],
)
def test_a_shortage_is_explained(resources, offers, said):
    assert said in explain("the task", resources, offers)
