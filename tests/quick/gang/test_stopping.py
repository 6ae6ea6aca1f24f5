"""How ranks agree on a step to stop at, and how their stacks are shown."""

import random
import threading
import time

import pytest

from dask_rig.gang.stacks import describe
from dask_rig.gang.stopping import Stopping


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("in_step", [True, False])
def test_ranks_stop_at_one_step_however_the_notices_are_spread(seed, in_step):
    chance, ranks, stopped_at = random.Random(seed), [Stopping() for _ in range(4)], []
    collective = threading.Barrier(len(ranks) if in_step else 1, timeout=20)

    def train(stopping):
        steps = 0
        while not stopping.should_stop():
            collective.wait()
            time.sleep(chance.random() / 5000)
            steps += 1
        stopped_at.append(steps)

    def in_turn(action):
        for stopping in chance.sample(ranks, len(ranks)):
            time.sleep(chance.random() / 1000)
            yield action(stopping)

    threads = [threading.Thread(target=train, args=[each], daemon=True) for each in ranks]
    for thread in threads:
        thread.start()
    highest = max(in_turn(Stopping.take_notice))
    list(in_turn(lambda stopping: stopping.stop_at(highest + 1)))
    for thread in threads:
        thread.join(20)
    assert stopped_at == [highest] * 4
    assert all(each.has_notice and each.should_stop() for each in ranks)


def test_like_stacks_are_grouped_across_hosts_and_the_odd_one_is_first():
    waiting = '  File "{}/train.py", line 9, in step\n    all_reduce(x)'
    stacks = [waiting.format("/a")] * 4 + [waiting.format("/b")] * 3
    stacks[2] = stacks[5] = '  File "/a/train.py", line 7, in step\n    read(path)'
    assert describe(stacks, ["n1"] * 4 + ["n2"] * 3) == (
        "Ranks 2, 5 of 7, on n1, n2:\n"
        '  File "/a/train.py", line 7, in step\n    read(path)\n\n'
        "Ranks 0-1, 3-4, 6 of 7, on n1, n2:\n"
        '  File "/a/train.py", line 9, in step\n    all_reduce(x)'
    )
