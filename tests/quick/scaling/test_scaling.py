"""The policy that scales groups of workers, without any process."""

import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_rig.scaling.backend import GroupStatus
from dask_rig.scaling.launchers import group_of_worker
from dask_rig.scaling.policy import Backoff, Group, GroupSize, ScalingTarget, decide, set_deadlines
from dask_rig.scaling.poll_schedule import PollSchedule
from dask_rig.scaling.states import GroupState
from dask_rig.scaling.waiting import activities

FOUR = GroupSize(workers=4, cores=32, memory=200)


def groups(states):
    """q: queued, s: starting, r: ready, e: expiring, d: due to drain, l: leaving."""
    made = []
    for number, state in enumerate(states):
        group = Group(f"{state}{number}", number, 0)
        group.state = GroupState.LEAVING if state == "l" else GroupState.STAYING
        group.running_at = None if state == "q" else 0
        group.ready_at = None if state in "qs" else 0
        group.renew_at = 0 if state in "ed" else math.inf
        group.drain_at = 0 if state == "d" else math.inf
        made.append(group)
    return made


def outcome(decision):
    return decision.start, " ".join(group.name for group in decision.surplus + decision.expiring)


@pytest.mark.parametrize(
    ("target", "least", "most"),
    [
        (ScalingTarget(), 0, math.inf),
        (ScalingTarget(workers=0), 0, 0),
        (ScalingTarget(workers=1), 1, 1),
        (ScalingTarget(workers=9), 3, 2),
        (ScalingTarget(groups=3, workers=4), 3, 1),
        (ScalingTarget(cores=65), 3, 2),
        (ScalingTarget(memory=400), 2, 2),
    ],
)
def test_amounts_round_to_whole_groups(target, least, most):
    assert (target.at_least(FOUR), target.at_most(FOUR)) == (least, most)


def test_one_group_goes_ahead_to_show_the_shape():
    assert [
        target.at_least(None)
        for target in (ScalingTarget(workers=99), ScalingTarget(groups=5), ScalingTarget())
    ] == [1, 5, 0]


@pytest.mark.parametrize(
    ("states", "wanted", "expected"),
    [
        ("rl", 3, (2, "")),
        ("qrsqr", 2, (0, "q3 q0 s2")),
        ("rrq", 1, (0, "q2 r1")),
        ("e", 1, (1, "")),
        ("eq", 1, (0, "")),
        ("er", 1, (0, "e0")),
        ("eer", 2, (1, "e0")),
        ("dq", 1, (0, "")),
        ("drq", 2, (0, "d0")),
        ("ddqq", 2, (0, "d0")),
        ("erq", 1, (0, "q2 e0")),
        ("eq", 0, (0, "q1 e0")),
    ],
)
def test_decisions(states, wanted, expected):
    assert outcome(decide(groups(states), wanted, now=1)) == expected


def test_the_idlest_goes_and_a_gang_is_spared_as_long_as_it_can_be():
    three = groups("rrr")
    assert outcome(decide(three, 2, 1, [three[1], three[0], three[2]])) == (0, "r1")
    assert outcome(decide(three, 0, 1, [three[0]], keep_gangs=True)) == (0, "r0")
    assert outcome(decide(three, 1, 1, [three[0]])) == (0, "r0 r2")
    for states, leaving in [("er", ""), ("dr", "d0")]:
        pair = groups(states)
        assert outcome(decide(pair, 1, 1, [pair[1]])) == (0, leaving)


@given(st.text("qsredl", max_size=12), st.integers(0, 12))
def test_a_decision_settles_the_matter(states, wanted):
    fleet = groups(states)
    decision = decide(fleet, wanted, now=1)
    for group in decision.surplus + decision.expiring:
        assert not group.is_leaving
        group.state = GroupState.LEAVING
    serving = [group for group in fleet if group.ready_at is not None and not group.is_leaving]
    assert bool(serving) == bool(wanted and set(states) & set("red"))
    assert outcome(decide(fleet + groups("q" * decision.start), wanted, now=1)) == (0, "")


def test_the_last_job_works_until_it_must_park():
    last, other = groups("rr")
    last.number = 1  # Which hands over early, if there is another to hand over to.
    set_deadlines(last, ends_at=3600, drain_seconds=25, renew_ahead=None)
    assert last.renew_at < last.drain_at < last.last_drain_at == 3565

    def leaves(now, *others):
        return decide([last, *others], 1 + len(others), now).expiring == [last]

    assert [leaves(now) for now in (last.drain_at, 3564, 3565)] == [False, False, True]
    assert [leaves(now, other) for now in (last.drain_at - 1, last.drain_at)] == [False, True]


def test_a_queue_is_asked_less_and_less_and_never_much():
    def questions(schedule, changed_at):
        for now in range(3600):
            if schedule.is_due(now, changed_at(now)):
                schedule.record_poll(now)
                yield now

    calm = list(questions(PollSchedule(2, 60, 30, 20), lambda now: 0))
    assert calm[:9] == [0, 2, 4, 8, 16, 32, 64, 124, 184]
    assert len(list(questions(PollSchedule(2, 60, 30, 20), lambda now: now))) == 3600 // 30 + 19
    assert list(questions(PollSchedule(90, 90, 90), lambda now: now)) == list(range(0, 3600, 90))


def test_waiting_jobs_are_told_by_reason():
    seen = {
        "job 1": GroupStatus("running"),
        "job 2": GroupStatus("queued", "Priority", starts_at=2e9),
        "job 3": GroupStatus("queued", ""),
        "job 4": GroupStatus("queued", "Priority", starts_at=1.9e9),
    }
    first, second = activities(seen)
    assert (first["jobs"], first["estimated_start"]) == (["job 2", "job 4"], 1.9e9)
    assert first["text"].startswith("job 2 and 1 more wait in the queue (Priority); the first is")
    assert second["text"] == "job 3 waits in the queue"


def test_workers_are_traced_to_their_groups():
    names = ["a@b-1", "a@b-1-3", "a@b-1@gpu-node-2", "a@b-1@gpu-node-2-3", "a@b-11", "a@b-2-1"]
    assert [group_of_worker(name, {"a@b-1"}) for name in names] == ["a@b-1"] * 4 + [None] * 2
    assert group_of_worker("a@b-1-mine", {"a@b-1"}) is None


def test_failures_slow_the_starts_and_count_once_a_round():
    backoff, now, starts = Backoff(), 0, []
    while now < 2000:
        for number in range(backoff.admit(500, now)):
            starts.append(now)
            backoff.note_failure(Group("job", number, now), now + 0.5)
        now += 0.5
    rounds = [(at, len(list(same))) for at, same in itertools.groupby(starts)]
    assert rounds[:5] == [(0, 500), (1.5, 500), (4, 1), (8.5, 1), (17, 1)]
    assert rounds[-1][0] - rounds[-2][0] == 300.5
    backoff.reset()
    assert backoff.admit(500, now) == 500


@pytest.mark.parametrize("quota", [math.inf, 500])
def test_500_jobs_outlive_three_walltimes(quota):
    """With room for replacements or with none, no job meets its walltime, and few leave at once."""
    chance, numbers, walltime = random.Random(1), itertools.count(), 3600
    fleet, starts_at, fewest, most_leaving = [], {}, 500, 0
    for now in range(0, 3 * walltime, 10):
        running = sum(group.running_at is not None for group in fleet)
        for group in fleet:
            if group.running_at is None and now >= starts_at[group] and running < quota:
                group.running_at = group.ready_at = now
                set_deadlines(group, now + walltime, 25, None)
                running += 1
            assert now < group.ends_at
        decision = decide(fleet, 500, now)
        assert not decision.surplus
        fleet = [group for group in fleet if group not in decision.expiring]
        for number in itertools.islice(numbers, decision.start):
            fleet.append(Group(f"job-{number}", number, now))
            starts_at[fleet[-1]] = now + chance.uniform(5, 60)
        if now > 100:
            fewest = min(fewest, sum(group.ready_at is not None for group in fleet))
            most_leaving = max(most_leaving, len(decision.expiring))
    assert fewest >= (500 if quota > 500 else 475)
    assert most_leaving <= 25
    assert 1500 <= next(numbers) <= 2500
