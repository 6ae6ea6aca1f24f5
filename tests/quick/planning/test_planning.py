import dataclasses
from collections import Counter

import pytest
from distributed.deploy.utils import nprocesses_nthreads
from hypothesis import event, given, settings
from hypothesis import strategies as st
from support.simulator import GiB

from dask_rig import Gpu, Machine, OptionError, plan
from dask_rig.machine.description import load_machine

EIGHT, MIG = load_machine("eight-gpus"), load_machine("mig")


def host(gpus=0, cores=16, memory=64 * GiB, **details):
    cards = tuple(Gpu(index=i, uuid=f"GPU-{i:08x}-1", memory=16 * GiB) for i in range(gpus))
    return Machine(cpus=tuple(range(cores)), memory=memory, gpus=cards, **details)


def with_mode(machine, mode):
    first = dataclasses.replace(machine.gpus[0], compute_mode=mode)
    return dataclasses.replace(machine, gpus=(first, *machine.gpus[1:]))


def indices(slots):
    return [[gpu.index for gpu in slot.gpus] for slot in slots]


def masks(slots):
    return [slot.env["CUDA_VISIBLE_DEVICES"] for slot in slots]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0], [1], [2], [3], [4], [5], [6], [7]]),
        ({"gpus": "0-7", "nprocs": 4}, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ({"gpus": "6,0-1"}, [[6], [0], [1]]),
        ({"gpus": [EIGHT.gpus[5].uuid[:12].upper()]}, [[5]]),
        ({"n_workers": 3}, [[0], [1], [2]]),
        ({"gpus_per_worker": 4}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ({"gpus_per_worker": 3, "n_workers": 2}, [[0, 1, 2], [3, 4, 5]]),
        ({"gpus": "2,3", "workers_per_gpu": 2}, [[2], [2], [3], [3]]),
        ({"gpus": [1], "cpu_workers": 2}, [[1], [], []]),
        ({"gpus": "none", "n_workers": 2}, [[], []]),
        ({"CUDA_VISIBLE_DEVICES": [5, 2]}, [[5], [2]]),
        ({"workers": [{}, {"gpus": "0,1"}, {"gpus": "none"}, {}]}, [[2], [0, 1], [], [3]]),
    ],
)
def test_choosing_devices(options, expected):
    planned = plan(EIGHT, **options)
    assert indices(planned) == expected
    assert not planned.warnings


@pytest.mark.parametrize(
    ("machine", "options", "complaint"),
    [
        (EIGHT, {"gpus": "0-7", "nprocs": 3}, "8 GPUs cannot be split evenly over 3"),
        (EIGHT, {"n_workers": 12}, "12 workers cannot share 8 GPUs evenly"),
        (EIGHT, {"gpus_per_worker": 3}, "groups of 3"),
        (EIGHT, {"n_workers": 5, "gpus_per_worker": 2}, "does not fit"),
        (EIGHT, {"gpus": "8"}, "no GPU 8.*choose from GPUs 0, 1"),
        (EIGHT, {"gpus": "1,1"}, "GPU 1 twice"),
        (EIGHT, {"CUDA_VISIBLE_DEVICES": "0,9"}, "'9'.*names no GPU"),
        (EIGHT, {"workers_per_gpu": 1000}, "at most 1024"),
        (EIGHT, {"n_workers": 0}, "no workers"),
        (EIGHT, {"worker_port": "9000:9003"}, "too few ports for 8.*9000:9007"),
        (EIGHT, {"listen_address": "tcp://127.0.0.1:9000"}, "for one worker"),
        (EIGHT, {"memory_limit": "4"}, "add a unit"),
        (EIGHT, {"workers": [{"name": "a"}, {"name": "a"}]}, "named 'a'"),
        (EIGHT, {"workers": [{"pid_file": "x"}]}, r"workers\[0\].*whole host"),
        (EIGHT, {"workers": [{}, {"nthread": 1}]}, r"workers\[1\].*did you mean 'nthreads'"),
        (EIGHT, {"workers": [{"memory_limit": 1.0}, {}]}, "leaving none"),
        (EIGHT, {"gpus": "0", "workers": [{"gpus": "1"}]}, "leaves out"),
        (host(2), {"gpus": "GPU-0000"}, "matches 2 GPUs"),
        (host(4, mask="2,3"), {"gpus": "0"}, "outside CUDA_VISIBLE_DEVICES='2,3'"),
        (host(2, mask="0,0"), {}, "repeats '0'"),
        (host(2, mask=""), {"gpus": "all"}, "GPUs were asked for.*hides every GPU"),
        (host(0), {"workers_per_gpu": 2}, "GPUs were asked for.*no NVIDIA GPU"),
        (host(1, lost_gpus={1: "GPU is lost"}), {"gpus": "1"}, "GPU is lost"),
        (with_mode(host(1), "exclusive_process"), {"workers_per_gpu": 2}, "exclusive-process"),
        (with_mode(host(2), "prohibited"), {"gpus": "0"}, "prohibited"),
        (MIG, {"gpus_per_worker": 3}, "one worker per slice"),
        (host(0, cores=2), {"n_workers": -5}, "leaves no workers"),
    ],
)
def test_impossible_requests(machine, options, complaint):
    with pytest.raises(OptionError, match=complaint):
        plan(machine, **options)


def test_more_workers_than_gpus_share_them_with_a_warning():
    planned = plan(host(2), n_workers=4)
    assert indices(planned) == [[0], [0], [1], [1]]
    assert "workers_per_gpu=2" in planned.warnings[0]
    assert {slot.device_memory_limit for slot in planned} == {int(8 * GiB * 0.8)}
    assert {slot.resources["GPU"] for slot in planned} == {1}


def test_mps_lets_an_exclusive_gpu_be_shared_by_uuid():
    machine = with_mode(host(1, mps=True), "exclusive_process")
    assert masks(plan(machine, workers_per_gpu=2)) == [machine.gpus[0].uuid] * 2


def test_a_prohibited_gpu_is_left_out():
    planned = plan(with_mode(host(2), "prohibited"))
    assert masks(planned) == ["1"]
    assert "GPU 0 is left out" in planned.warnings[0]


def test_visibility():
    assert masks(plan(host(3))) == ["0", "1", "2"]
    assert masks(plan(host(3), visibility="all", cpu_workers=1)) == ["0,1,2", "1,2,0", "2,0,1", ""]
    assert masks(plan(MIG, visibility="all")) == [part.uuid for part in MIG.gpus[0].slices]


@pytest.mark.parametrize("cores", range(1, 131))
def test_cores_are_split_as_local_cluster_does(cores):
    planned = plan(host(cores=cores))
    assert (len(planned), planned[0].nthreads) == nprocesses_nthreads(cores)


def test_cpu_worker_counts():
    assert [slot.nthreads for slot in plan(host(), nthreads=4)] == [4] * 4
    assert [slot.nthreads for slot in plan(host(), n_workers=3)] == [5] * 3
    assert len(plan(host(), n_workers=-2)) == 15
    assert len(plan(host(cpu_limits={"cgroup": 2.5}))) == 3


def test_eight_workers_of_two_threads_get_an_eighth_each():
    assert [slot.memory_limit for slot in plan(EIGHT, nthreads=2)] == [100 * 10**9] * 8


def test_cpu_workers_beside_a_gpu():
    planned = plan(host(1), cpu_workers=3)
    assert [slot.memory_limit for slot in planned] == [16 * GiB] * 4
    assert [slot.nthreads for slot in planned] == [1, 5, 5, 5]
    assert [slot.resources for slot in planned] == [{"GPU": 1}, *[{"CPU": 5}] * 3]


def test_unlike_workers_merge_over_the_hosts_options():
    unlike = [
        {"memory_limit": "40GiB", "env": {"B": "2"}, "resources": {"GPU": 5}},
        {"nthreads": 3},
    ]
    big, small = plan(host(2), workers=unlike, env={"A": "1"}, resources="SSD=1")
    assert (big.memory_limit, small.memory_limit) == (40 * GiB, 24 * GiB)
    assert (big.env["A"], big.env["B"], small.env.get("B")) == ("1", "2", None)
    assert (big.resources, small.resources) == ({"GPU": 5, "SSD": 1}, {"GPU": 1, "SSD": 1})
    assert (big.nthreads, small.nthreads) == (1, 3)


def test_limits_that_do_not_fit_are_lowered_with_a_warning():
    planned = plan(host(2), memory_limit="64GiB", device_memory_limit="1TB")
    assert [(s.memory_limit, s.device_memory_limit) for s in planned] == [(32 * GiB, 16 * GiB)] * 2
    assert len(planned.warnings) == 2


@pytest.mark.parametrize(
    ("wish", "limit"),
    [("auto", 16 * GiB), (0.5, 8 * GiB), ("25%", 4 * GiB), ("1GiB", GiB), (0, None), (None, None)],
)
def test_device_memory_limit(wish, limit):
    assert plan(host(1), device_memory_limit=wish)[0].device_memory_limit == limit


def test_a_limit_of_one_byte_is_legal_and_warns():
    planned = plan(host(1), device_memory_limit=1)
    assert planned[0].device_memory_limit == 1
    assert "1.0 means the whole card" in planned.warnings[0]


def test_workers_stay_inside_the_granted_cpus():
    planned = plan(dataclasses.replace(EIGHT, cpus=(62, 63)), gpus="0,7")
    assert [slot.cpus for slot in planned] == [(62, 63), (62, 63)]
    planned = plan(dataclasses.replace(EIGHT, cpus=(63, 64)), gpus="0,7")
    assert [slot.cpus for slot in planned] == [(63,), (64,)]


def test_names():
    assert [slot.name for slot in plan(host(2), name="w")] == ["w-0", "w-1"]
    assert [slot.name for slot in plan(host(1), name="w")] == ["w"]
    shared = plan(host(1), workers_per_gpu=2, cpu_workers=1)
    assert [slot.name for slot in shared] == ["gpu0-0", "gpu0-1", "cpu0"]


def test_overlapping_port_ranges_give_no_port_twice():
    planned = plan(host(3), worker_port="9000:9005", nanny_port="9000:9005")
    dealt = [port for slot in planned for port in (*slot.worker_ports, *slot.nanny_ports)]
    assert sorted(dealt) == list(range(9000, 9006))
    assert all(slot.worker_ports and slot.nanny_ports for slot in planned)


@st.composite
def machines(draw):
    cpu_sets = st.sets(st.integers(0, 31), max_size=32).map(lambda cpus: tuple(sorted(cpus)))
    count = draw(st.integers(0, 8))
    gpus = []
    for index, rank in enumerate(draw(st.permutations(range(count)))):
        gpu = Gpu(
            index=index,
            uuid=f"GPU-{index}abc",
            memory=draw(st.integers(2, 80)) * GiB,
            cpus=draw(cpu_sets),
            speed_rank=rank,
        )
        if parts := draw(st.sampled_from([0, 0, 0, 0, 0, 1, 3])):
            share = {"memory": gpu.memory // parts}
            slices = [
                dataclasses.replace(gpu, uuid=f"MIG-{index}-{n}", slice_index=n, **share)
                for n in range(parts)
            ]
            gpu = dataclasses.replace(gpu, slices=tuple(slices))
        gpus.append(gpu)
    granted = draw(st.none() | st.lists(st.sampled_from(range(count or 1)), unique=True))
    return Machine(
        cpus=draw(cpu_sets.filter(bool)),
        memory=draw(st.integers(8, 999)) * GiB,
        memory_limits=draw(st.sampled_from([{}, {"cgroup": 7 * GiB}])),
        gpus=tuple(gpus),
        mask=(granted and ",".join(map(str, granted))) or (None if granted is None else ""),
    )


requests = st.fixed_dictionaries(
    {},
    optional={
        "cpu_workers": st.integers(0, 3),
        "memory_limit": st.sampled_from(["auto", 0.3, "5GiB"]),
        "device_memory_limit": st.sampled_from(["auto", "default", 0.5, "30GiB"]),
        "visibility": st.sampled_from(["own", "all"]),
    },
).flatmap(
    lambda base: st.sampled_from(
        [
            *({"n_workers": n} for n in (None, 1, 2, 4, 8)),
            *({"workers_per_gpu": 3}, {"gpus_per_worker": 2}, {"gpus": "all", "n_workers": 2}),
            *({"gpus": "none"}, {"gpus": "0"}, {"workers": [{}, {"memory_limit": "1GiB"}]}),
        ]
    ).map(lambda shape: {**base, **shape})
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(machines(), requests)
def test_any_plan_stays_within_the_machine(machine, request):
    try:
        planned = plan(machine, request)
    except OptionError:
        event("refused")
        assert request.get("n_workers", 0) is not None or "memory_limit" in request
        return
    by_speed = sorted(machine.gpus, key=lambda gpu: gpu.speed_rank)
    ranks = range(8) if machine.mask is None else map(int, filter(None, machine.mask.split(",")))
    granted = {d.uuid for rank in ranks for gpu in by_speed[rank : rank + 1] for d in gpu.devices}
    uses = Counter(gpu for slot in planned for gpu in slot.gpus)

    assert planned == plan(machine, request)
    assert len({slot.name for slot in planned}) == len(planned) > 0
    if max(uses.values(), default=1) > 1:
        assert "workers_per_gpu" in request or any("share" in w for w in planned.warnings)
        assert len(set(uses.values())) == 1
    for slot in planned:
        assert slot.cpus and set(slot.cpus) <= set(machine.cpus)
        assert set(slot.visible_uuids) <= granted
        assert slot.visible_uuids[: len(slot.gpus)] == tuple(gpu.uuid for gpu in slot.gpus)
    assert sum(slot.memory_limit for slot in planned) <= machine.usable_memory
    for gpu in uses:
        on_it = [slot for slot in planned if slot.gpus[:1] == (gpu,)]
        assert sum(slot.device_memory_limit for slot in on_it) <= gpu.memory


def test_values_given_in_env_are_in_no_repr_and_can_be_left_out_of_a_description():
    planned = plan(host(gpus=1), env={"HF_TOKEN": "hf_marker"})
    (slot,) = planned
    assert "hf_marker" not in f"{planned!r} {slot} {planned._repr_html_()}"
    shown = slot.describe(hide_env=True)["env"]
    assert (shown["HF_TOKEN"], shown["CUDA_VISIBLE_DEVICES"]) == ("<hidden>", "0")
    assert slot.env["HF_TOKEN"] == slot.describe()["env"]["HF_TOKEN"] == "hf_marker"
