"""Carrying out the scaling, with a provider that misbehaves on demand."""

import asyncio

import pytest

from dask_rig.lifecycle import Lifecycle
from dask_rig.scaling.backend import Backend
from dask_rig.scaling.fleet import Fleet
from dask_rig.scaling.policy import GroupSize, ScalingTarget, Timing
from dask_rig.scaling.states import FLEET_MOVES, FleetState


class Provider(Backend):
    def __init__(self):
        super().__init__()
        self.running, self.is_down, self.slow = set(), False, {}

    async def start(self, name, is_wanted):
        if name in self.slow:
            await self.slow[name].wait()
        if self.is_down:
            raise OSError("it is down")
        self.accepted[name] = name
        self.running.add(name)

    async def stop(self, names):
        if self.is_down:
            raise OSError("it is down")
        self.running -= {name for name in names if name in self.accepted}

    async def survey(self, names):
        return {}

    async def explain(self, name):
        return ""

    def label(self, name):
        return name


class SchedulerView:
    """Whatever is running joins at once, unless the provider is slow with any."""

    def __init__(self, provider):
        self.provider, self.events = provider, []

    async def take_reports(self, groups):
        joined = () if self.provider.slow else self.provider.running
        return {name: {"workers": 1, "cores": 1, "memory": 1} for name in joined}

    def members(self, names):
        return {}

    async def idlest_first(self, groups):
        return list(groups.values())

    async def log_event(self, event):
        self.events.append(event["action"])


async def opened(provider, groups):
    scheduler_view = SchedulerView(provider)
    fleet = Fleet(
        provider, scheduler_view, Timing(join=99, retire=9), GroupSize(1, 1, 1), lambda _: None
    )
    fleet.target = ScalingTarget(groups=groups)
    fleet.open("c")
    return fleet, scheduler_view


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def test_closing_does_not_keep_the_others_running_for_a_slow_start():
    async def main():
        provider = Provider()
        provider.slow["c-2"] = asyncio.Event()
        fleet, _ = await opened(provider, 3)
        await until(lambda: len(provider.running) == 2)
        closing = asyncio.create_task(fleet.close())
        await until(lambda: not provider.running)
        assert not closing.done()
        provider.slow["c-2"].set()
        await closing
        assert not provider.running and not fleet.groups

    asyncio.run(main())


def test_under_a_cap_a_replacement_waits_for_the_job_that_it_replaces():
    async def main():
        fleet, _ = await opened(provider := Provider(), 2)
        await until(lambda: fleet.is_complete)
        fleet.cap = ScalingTarget(workers=2)
        expiring = fleet.groups["c-0"]
        expiring.renew_at = 0
        await fleet.step()
        assert list(fleet.groups) == ["c-0", "c-1"]
        expiring.drain_at = 0
        await fleet.step()
        assert list(fleet.groups) == ["c-0", "c-1"]
        await until(lambda: provider.running == {"c-1", "c-2"})
        await fleet.close()

    asyncio.run(main())


def test_closing_tries_again_what_could_not_be_stopped():
    async def main():
        provider = Provider()
        fleet, scheduler_view = await opened(provider, 1)
        await until(lambda: fleet.is_complete)
        provider.is_down, fleet.target = True, ScalingTarget(groups=0)
        await until(lambda: "group-left-behind" in scheduler_view.events)
        provider.is_down = False
        assert provider.running
        await fleet.close()
        assert not provider.running

    asyncio.run(main())


def test_a_success_ends_the_back_off_even_if_the_failure_was_raised():
    async def main():
        provider = Provider()
        provider.is_down = True
        fleet, scheduler_view = await opened(provider, 1)
        await until(lambda: scheduler_view.events.count("group-failed") == 2)
        provider.is_down, fleet.failure = False, None
        await until(lambda: fleet.is_complete)
        fleet.target = ScalingTarget(groups=9)
        await fleet.step()
        assert len(fleet.groups) == 9
        await fleet.close()

    asyncio.run(main())


def test_groups_count_as_coming_until_their_starts_keep_failing():
    async def main():
        provider = Provider()
        provider.is_down = True
        fleet, scheduler_view = await opened(provider, 2)
        await until(lambda: fleet.failure)
        assert fleet.coming == 2
        await until(lambda: not fleet.coming)
        assert scheduler_view.events.count("group-failed") >= 4
        provider.is_down = False
        await fleet.close()

    asyncio.run(main())


def test_nothing_is_replaced_in_a_cluster_whose_start_has_failed():
    async def main():
        provider = Provider()
        provider.is_down = True
        fleet, _ = await opened(provider, 1)
        fleet.lifecycle.on("wait")
        await until(lambda: fleet.failure)
        provider.is_down = False
        await asyncio.sleep(1.5)  # Past the first back-off.
        assert not provider.running
        await fleet.close()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ("wait failed ready", "START_FAILED"),  # Another group's success does not undo it.
        ("wait failed reset", "STARTING"),
        ("failed wait", "START_FAILED"),  # The failure came before the cluster began to wait.
        ("wait failed waited", "FAILING"),
        ("failed ready", "RUNNING"),
        ("wait close failed ready reset waited", "CLOSED"),
    ],
)
def test_races_as_sequences_of_events(events, state):
    life = Lifecycle(FleetState.RUNNING, FLEET_MOVES)
    for event in events.split():
        life.on(event)
    assert life.state is FleetState[state]
