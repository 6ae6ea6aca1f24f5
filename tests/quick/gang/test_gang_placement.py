from dask_rig.gang.placement import choose, rank_environments, slots_of
from dask_rig.gang.queue import GangRequest, schedule


def worker(node, *indices, is_slice=False, by_index=True):
    kind = {"is_slice": is_slice, "is_locked": False, "vendor": "nvidia"}
    gpus = [{"index": i, "uuid": f"GPU-{i}", "mask_name": f"GPU-{i}", **kind} for i in indices]
    return {"hostname": node, "launcher": node, "gpus": gpus, "masks_by_index": by_index}


def test_a_hosts_ranks_get_indices_if_all_their_workers_do():
    workers = {"a": worker("x", 3), "b": worker("x", 1), "c": worker("y", 0)}
    workers["d"] = worker("y", 1, by_index=False)
    masks = [own["CUDA_VISIBLE_DEVICES"] for own in rank_environments(slots_of(workers), "", 0, 0)]
    assert masks == ["1,3", "1,3", "GPU-0,GPU-1", "GPU-0,GPU-1"]


def test_one_slot_per_physical_gpu():
    workers = {"a": worker("x", 0), "b": worker("x", 0), "c": worker("x", 1, 2), "d": worker("x")}
    workers.update(e=worker("y", 0, is_slice=True), f=worker("y", 1, is_slice=True))
    slots = slots_of(workers)
    assert [slot.workers for slot in slots] == [("a", "b"), ("c",), ("c",), ("e",)]
    assert [slot.node for slot in choose(slots, [], 4)] == ["x", "x", "x", "y"]
    assert choose(slots, [], 1) == slots[3:]
    assert choose(slots, ["b"], 4) is None


def decisions(requests, holders=()):
    """On two GPUs that two workers each share, and a CPU worker."""
    workers = {name: worker("x", int(name[1])) for name in ("g0a", "g0b", "g1a", "g1b")}
    workers["cpu"] = worker("y")
    known = {at: {**w, "name": f"{at}-name", "host": f"{at}-ip"} for at, w in workers.items()}
    taken = schedule(requests, known, dict(holders))
    return [[slot.workers for slot in decision.slots] or decision.reason for decision in taken]


def test_gangs_of_one_spread_over_the_gpus_before_they_share():
    *placed, fifth, sixth = decisions([GangRequest(f"t{n}", 1, is_sharing=True) for n in range(6)])
    assert placed == [[("g0a",)], [("g1a",)], [("g0b",)], [("g1b",)]]
    assert fifth == "it needs 1 GPU worker, with 0 free and the rest held by t0, t1, t2, t3"
    assert sixth == "it is behind t4"


def test_a_large_gang_is_not_starved_and_keeps_only_what_it_could_use():
    requests = [
        GangRequest("large", 2),
        GangRequest("small", 1, is_sharing=True),
        GangRequest("apart", None, ("y",)),
    ]
    assert decisions(requests, {"g0b": "trial"}) == [
        "it needs 2 GPUs, with 1 free and the rest held by trial",
        "it is behind large",
        [("cpu",)],
    ]


def test_a_gang_that_can_never_start_keeps_nothing():
    assert decisions(
        [
            GangRequest("huge", 3),
            GangRequest("typo", None, ("g0a", "g9")),
            GangRequest("fits", None),
        ]
    ) == [
        "the cluster has 2 GPUs for it, and ranks cannot share one",
        "no worker has the name, address or host g9",
        [("g0a", "g0b"), ("g1a", "g1b")],
    ]


def test_a_named_worker_runs_the_rank_and_its_sharer_is_held():
    for name in ("g1b", "g1b-name", "g1b-ip"):
        assert decisions([GangRequest("named", None, (name,))]) == [[("g1b", "g1a")]]
