"""Who is suspected when a context breaks, as sequences of events."""

import pytest

from dask_rig.worker.fault_attribution import FaultTracker


def attributed(history, known=()):
    faults = FaultTracker(allowed_failures=3)
    faults.learn(dict(known))
    for step in history.split():
        faults.note_gpu_idle() if step == "idle" else faults.note_start(step)
    return faults, *faults.attribute()


@pytest.mark.parametrize(
    ("history", "cause", "strikes"),
    [
        ("a idle b", "b", {"a": 0, "b": 1}),
        ("a idle b c", None, {"a": 0, "b": 1, "c": 1}),
        ("a idle b idle", None, {"a": 1, "b": 1}),  # On a stream that we cannot see.
        ("", None, {}),
    ],
)
def test_strikes_go_to_those_whose_kernels_may_have_been_running(history, cause, strikes):
    assert attributed(history)[1:] == (cause, strikes)


def test_a_task_that_is_always_there_is_given_up_and_a_bystander_is_not():
    news = {}
    for _ in range(3):
        faults, _, news = attributed("bystander idle guilty other", news)
    assert faults.has_failed_too_often("guilty") and not faults.has_failed_too_often("bystander")
