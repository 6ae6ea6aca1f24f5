"""The `dask_cuda` drop-in. `.ci/check-install` covers its packaging and installed commands."""

import asyncio
import importlib.util
import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import dask.config
import dask_cuda
import numpy
import pytest
from dask_cuda import plugins, utils
from dask_cuda.device_host_file import DeviceHostFile
from dask_cuda.proxify_host_file import ProxifyHostFile
from distributed import Client, LocalCluster, Nanny, Scheduler, SpecCluster, WorkerPlugin, wait
from support.clusters import on, on_each, running, workers
from support.processes import free_ports, wait_until
from support.simulator import GiB, MiB, current_uuid, pids_by_gpu, simulated, use_first_gpu

from dask_rig import Options, RigWarning, probe

WORKER = [sys.executable, "-m", "dask_cuda.cli"]
CUDA = [sys.executable, "-c", "from dask_cuda.cli import cuda; cuda()"]
ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def mask():
    return os.environ["CUDA_VISIBLE_DEVICES"]


def vector(byte):
    from custom_adapter import Vector

    return Vector.full(MiB, byte)


def first_byte(value):
    return int(value.to_numpy()[0])


def tiers(dask_worker):
    store = dask_worker.data
    return type(store).__name__, len(store.device), len(store.host), store.device_buffer.n


def test_signatures_are_dask_cudas():
    rmm = (
        "rmm_pool_size=None, rmm_maximum_pool_size=None, rmm_managed_memory=False, "
        "rmm_async=False, rmm_allocator_external_lib_list=None, rmm_release_threshold=None, "
        "rmm_log_directory=None, rmm_track_allocations=False"
    )
    memory = (
        "memory_limit='auto', device_memory_limit='default', enable_cudf_spill=False, "
        "cudf_spill_stats=0"
    )
    ucx = "enable_tcp_over_ucx=None, enable_infiniband=None, enable_nvlink=None, enable_rdmacm=None"
    assert str(inspect.signature(dask_cuda.LocalCUDACluster)) == (
        f"(CUDA_VISIBLE_DEVICES=None, n_workers=None, threads_per_worker=1, {memory}, "
        f"local_directory=None, protocol=None, {ucx}, {rmm}, log_spilling=False, "
        "pre_import=None, **kwargs)"
    )
    assert str(inspect.signature(dask_cuda.CUDAWorker)) == (
        "(scheduler=None, host=None, listen_address=None, contact_address=None, nthreads=1, "
        f"name=None, {memory}, {rmm}, pid_file=None, resources=None, dashboard=True, "
        "dashboard_address=':0', local_directory=None, scheduler_file=None, interface=None, "
        f"preload=[], dashboard_prefix=None, security=None, {ucx}, worker_class=None, "
        "pre_import=None, worker_port=None, **kwargs)"
    )


def test_importing_is_light_and_explains_a_bad_installation(tmp_path):
    code = "import sys, dask_cuda.cli; assert not {'dask', 'dask_rig'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)

    def complaint():
        command = [sys.executable, "-S", "-E", "-c", "import dask_cuda"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    shutil.copytree(Path(dask_cuda.__file__).parent, tmp_path / "dask_cuda")
    assert "dask-rig is not installed; run `pip install .`" in complaint().stderr
    (tmp_path / "dask_rig.py").touch()
    assert complaint().stderr == ""
    (tmp_path / "dask_cuda-26.10.0.dist-info").mkdir()
    assert "installed over dask-cuda" in complaint().stderr


@pytest.mark.sim({"gpus": [{"count": 3}]})
def test_a_dask_cuda_program_runs_unedited(capsys):
    from dask_cuda import LocalCUDACluster

    for refused, error in [
        ({"n_workers": 0}, ValueError),
        ({"n_workers": 4}, ValueError),
        ({"threads_per_worker": 0}, ValueError),
        ({"processes": False}, ValueError),
        ({"CUDA_VISIBLE_DEVICES": "x"}, ValueError),
        ({"CUDA_VISIBLE_DEVICES": "7"}, ValueError),
        ({"device_memory_limit": "x"}, ValueError),
        ({"rmm_release_threshold": "1GB"}, ValueError),
        ({"rmm_async": True, "rmm_managed_memory": True}, ValueError),
        ({"rmm_allocator_external_lib_list": 3}, ValueError),
        ({"enable_nvlink": True, "protocol": "tcp"}, TypeError),
    ]:
        with pytest.raises(error):
            LocalCUDACluster(**refused)
    if not importlib.util.find_spec("cudf"):
        with pytest.raises(ModuleNotFoundError, match="install cudf"):
            LocalCUDACluster(enable_cudf_spill=True)
    with pytest.raises(TypeError, match="both by position and by name"):
        LocalCUDACluster("0", CUDA_VISIBLE_DEVICES="0")

    defaults = [p.default for p in inspect.signature(LocalCUDACluster).parameters.values()][5:-1]
    named = {"ip": "127.0.0.1", "dashboard_address": None, "plugins": [plugins.PreImport("wave")]}
    before = dict(os.environ)
    with (
        LocalCUDACluster("2,0", None, 2, "2GiB", "2.5MiB", *defaults, **named) as cluster,
        Client(cluster) as client,
    ):
        assert utils.wait_workers(client, n_gpus=2) and dict(os.environ) == before
        assert on_each(client, mask) == {2: "2,0", 0: "0,2"}
        assert on(client, 2, current_uuid) == utils.get_gpu_uuid(2)[4:]
        assert on(client, 0, lambda: "wave" in sys.modules)
        assert (cluster.cuda_visible_devices, cluster.memory_limit) == ([2, 0], 2 * GiB)
        assert (cluster.host, cluster.rmm_pool_size, cluster.rmm_async) == (
            named["ip"],
            None,
            False,
        )
        with pytest.raises(ValueError):
            cluster.scale(3)

        held = client.map(vector, range(5), workers=[0])
        wait(held)
        address = workers(client)[0]["address"]
        expected = ("DeviceHostFile", 2, 3, int(2.5 * MiB))
        wait_until(lambda: client.run(tiers)[address] == expected, 30, lambda: client.run(tiers))
        assert client.gather(client.map(first_byte, held)) == list(range(5))

        utils.all_to_all(client)
        assert all(client.run(lambda dask_worker: len(dask_worker.transfer_incoming_log)).values())
        config = utils.get_cluster_configuration(client)
        assert (config["nworkers"], config["nthreads"], config["protocol"]) == (2, 4, "tcp")
        assert (config["device-memory-limit"], config["memory_limit"]) == (2.5 * MiB, 2 * GiB)
        assert config["[plugin] PreImport"]["libraries"] == ["wave"]
        assert config["[plugin] RMMSetup"]["initial_pool_size"] is None
        utils.print_cluster_config(client)
        assert re.search(r"device-memory-limit\W+2.50 MiB", capsys.readouterr().out)
        late = []
        assert not utils.wait_workers(client, 0.1, 0, timeout_callback=lambda: late.append(1))
        assert late == [1]

    old = {"jit_unspill": True, "shared_filesystem": True, "log_spilling": True, "n_workers": 1}
    with running(LocalCUDACluster, device_memory_limit="2MiB", **old) as (_, client):
        assert [store for store, *_ in client.run(tiers).values()] == ["ProxifyHostFile"]
        assert on(client, 0, lambda x: type(x).__name__, [client.submit(vector, 1)]) == "LazyList"


@pytest.mark.sim("two")
def test_the_cluster_of_rapids_test_suites_waits_for_its_worker_and_hides_env(capsys, tmp_path):
    from dask_cuda.utils_test import IncreasedCloseTimeoutNanny

    class Uploader(WorkerPlugin):
        def setup(self, worker):
            self.request = {"headers": [f"Bearer {os.environ['HF_TOKEN']}"], "api": "v1"}

        async def teardown(self, worker):
            await asyncio.sleep(5.5)  # Longer than a worker usually gets.
            (tmp_path / "uploaded").touch()

    cluster = dask_cuda.LocalCUDACluster(
        CUDA_VISIBLE_DEVICES="1",
        protocol="tcp",
        scheduler_port=0,
        worker_class=IncreasedCloseTimeoutNanny,
        env={"HF_TOKEN": "s3cr3t-marker", "VERBOSE": "1"},
        plugins=[Uploader()],
        **ON_LOOPBACK,
    )
    with cluster, Client(cluster) as client:
        assert isinstance(cluster.workers[1], IncreasedCloseTimeoutNanny)
        assert on_each(client, mask) == {1: "1"}
        shown = utils.get_cluster_configuration(client)["[plugin] Uploader"]["request"]
        assert shown == {"headers": ["Bearer <hidden>"], "api": "v1"}
        utils.print_cluster_config(client)
        assert "s3cr3t" not in capsys.readouterr().out
    assert (tmp_path / "uploaded").exists()


@pytest.mark.sim("two")
def test_cuda_worker_has_dask_cudas_names_and_errors():
    from dask_cuda import CUDAWorker

    async def main():
        async with (
            LocalCluster(n_workers=0, asynchronous=True, **ON_LOOPBACK) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            scheduler = cluster.scheduler
            for refused in [
                {"scheduler": None},
                {"nthreads": 0},
                {"host": "127.0.0.1", "interface": "lo"},
                {"worker_port": "9000"},
                {"listen_address": "tcp://127.0.0.1:9000"},
                {"contact_address": "tcp://127.0.0.1:9000"},
            ]:
                with pytest.raises(ValueError):
                    CUDAWorker(**{"scheduler": cluster, **refused})
            with pytest.warns(RigWarning, match="reconnect has no effect") as caught:
                worker = CUDAWorker(scheduler.address, dashboard=False, reconnect=True)
            assert [w.filename for w in caught if w.category is RigWarning] == [__file__]
            await worker
            assert sorted((await client.run(mask)).values()) == ["0,1", "1,0"]
            assert all(state.name == address for address, state in scheduler.workers.items())
            assert (await utils.get_cluster_configuration(client))["nworkers"] == 2
            await client.restart(timeout=90)
            assert all(state.name == address for address, state in scheduler.workers.items())
            await worker.close()
        with pytest.raises(TimeoutError, match="could not reach a scheduler"):
            await CUDAWorker(f"tcp://127.0.0.1:{free_ports(1)}", dashboard=False, death_timeout=0.2)

    asyncio.run(main())


def test_an_old_job_script_starts_workers_and_config_shows_them(commands, scheduler, tmp_path):
    env, address = simulated(tmp_path, "two"), scheduler.scheduler.address
    scheduler.write_scheduler_file(str(tmp_path / "scheduler.json"))
    old_flags = (
        "--scheduler-file scheduler.json --name job --nprocs 4 --nthreads 0 --no-bokeh "
        "--bokeh-prefix /gpu --enable-jit-unspill --shared-filesystem --net-devices lo --reconnect "
        "--resources= --pid-file= --device-memory-limit 1GiB --multiprocessing-method forkserver "
        "--preload dask_cuda.initialize --create-cuda-context"
    )
    module = "dask_cuda.cli.dask_cuda_worker"
    process = commands.start(sys.executable, "-m", module, *old_flags.split(), env=env)
    process.wait_for("all workers have joined", 120)
    masks = {"job-0": "0,1", "job-1": "0,1", "job-2": "1,0", "job-3": "1,0"}
    assert on_each(scheduler, mask) == masks
    assert on(scheduler, "job-0", os.getenv, "UCX_NET_DEVICES") == "lo"
    assert {store for store, *_ in scheduler.run(tiers).values()} == {"ProxifyHostFile"}
    options = scheduler.run(lambda: sys.modules["dask_rig.worker.current"].options).popitem()[1]
    assert options.shared_filesystem and options.dashboard_prefix == "/gpu"
    assert not options.dashboard

    shown = commands.start(*CUDA, "config", address, env=env)
    assert shown.wait(120) == 0, shown.output
    assert re.search(r"device-memory-limit\W+1.00 GiB", shown.output)
    assert re.search(r"nworkers\W+4", shown.output) and "[plugin] RMMSetup" in shown.output
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert process.output.count("reconnect has no effect") == 1


def test_the_commands_refuse_bad_input(commands, tmp_path):
    env = simulated(tmp_path, "none", DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="0.2s")
    nowhere = f"tcp://127.0.0.1:{free_ports(1)}"
    cases = [
        (WORKER, 2, "GPUs were asked for"),
        ([*CUDA, "worker", "--rmm-pol-size", "1GB"], 2, "did you mean --rmm-pool-size"),
        ([*CUDA, "config"], 2, "no scheduler address; give one"),
        ([*CUDA, "config", nowhere], 1, "could not reach a scheduler"),
    ]
    started = [commands.start(*command, env=env) for command, *_ in cases]
    for process, (_, status, complaint) in zip(started, cases, strict=True):
        assert process.wait(120) == status, process.output
        assert complaint in process.output and "Traceback" not in process.output


@pytest.mark.sim("mixed")
def test_worker_spec_and_initialize_put_contexts_on_the_right_gpus():
    from dask_cuda.initialize import initialize
    from dask_cuda.worker_spec import worker_spec

    with pytest.raises(TypeError, match="protocol='ucx'"):
        worker_spec(enable_nvlink=True)
    uuid = utils.get_gpu_uuid(2)
    with pytest.warns(RigWarning, match="ignores colour"):
        assert list(worker_spec(CUDA_VISIBLE_DEVICES=[uuid], colour="red")) == [uuid]
    spec = worker_spec("lo", "tcp", "127.0.0.1:0", 2, CUDA_VISIBLE_DEVICES="2,0")
    assert list(spec) == [2, 0] and {entry["cls"] for entry in spec.values()} == {Nanny}
    # CUDA's devices 2 and 0 are nvidia-smi's 0 and 1.
    assert [e["options"]["env"]["CUDA_VISIBLE_DEVICES"] for e in spec.values()] == ["0,1", "1,0"]
    spec[0]["options"].update(preload=["dask_cuda.initialize_context"], preload_argv=[])
    assert pids_by_gpu() == {0: set(), 1: set(), 2: set()}

    with (
        SpecCluster(spec, {"cls": Scheduler, "options": {"port": 0, **ON_LOOPBACK}}) as cluster,
        Client(cluster) as client,
    ):
        pids, addresses = on_each(client, os.getpid), workers(client)
        assert pids_by_gpu() == {0: {pids[2]}, 1: {pids[0]}, 2: set()}
        assert client.run(tiers)[addresses[2]["address"]][::3] == (
            "DeviceHostFile",
            8 * GiB * 4 // 5,
        )
        assert on(client, 2, os.sched_getaffinity, 0) == set(spec[2]["options"]["plugins"][0].cores)
        assert "[plugin] CPUAffinity" in utils.get_cluster_configuration(client)

    initialize(False, enable_nvlink=False, net_devices="mlx5_{}:1".format, cuda_device_index=1)
    ucx = dask.config.get("distributed-ucxx")
    assert (ucx["nvlink"], ucx["tcp"], ucx["cuda-copy"]) == (False, True, True)
    assert ucx["environment"]["net-devices"] == "mlx5_1:1"
    assert os.getpid() not in pids_by_gpu()[1]
    initialize()
    assert os.getpid() in pids_by_gpu()[1] and current_uuid() == utils.get_gpu_uuid(1)[4:]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.warns(RigWarning, match="no CUDA context was made.*hides every GPU"):
        initialize()
    options = utils.get_preload_options("ucx", True, enable_infiniband=True)
    flags = dask_cuda.initialize.dask_setup.make_context("x", options["preload_argv"]).params
    assert flags["create_cuda_context"] and flags["enable_infiniband"]


@pytest.mark.sim("one")
def test_the_stores_work_on_their_own(tmp_path):
    from dask_cuda.get_device_memory_objects import get_device_memory_ids
    from dask_cuda.is_device_object import is_device_object
    from dask_cuda.is_spillable_object import is_spillable_object

    use_first_gpu()
    store = DeviceHostFile(str(tmp_path), device_memory_limit=2 * MiB, memory_limit="2.5MiB")
    store.update({f"v{n}": vector(n) for n in range(5)})
    assert (set(store.device), set(store.host)) == ({"v3", "v4"}, {"v1", "v2"})
    assert set(store.host_buffer.slow) == {"v0"} and len(os.listdir(store.disk_func_path)) == 1
    assert store.fast and store.evict() >= MiB and set(store.disk) == {"v0", "v1"}
    assert "v0" in store and "v0" in store.disk
    assert first_byte(store["v0"]) == 0 and "v0" in store.device
    assert store.get_total_spilling_time()["Total spilling time from Host to Disk"] > 0
    store["plain"] = numpy.ones(10)
    assert "plain" in store.host and len(store) == 6
    store.clear()
    assert not store and not os.listdir(store.disk_func_path) and store.evict() == -1

    limits = {"device_memory_limit": 1, "memory_limit": None}
    store = ProxifyHostFile(str(tmp_path), **limits)
    store["pair"] = [vector(7), "label"]
    pair = store["pair"]
    assert pair[1] == "label" and not store.device
    assert first_byte(pair[0]) == 7
    with pytest.warns(RigWarning, match="gds_spilling has no effect"):
        store = ProxifyHostFile(str(tmp_path), compatibility_mode=True, gds_spilling=True, **limits)
    store["one"] = [vector(8)]
    assert type(store["one"]) is list and first_byte(store["one"][0]) == 8

    whole = vector(1)
    values = {"a": [whole, type(whole)(whole.memory, 8, 8)]}
    assert is_device_object(values) and not is_device_object([numpy.ones(1), {"b": 1}])
    assert [found.nbytes for found in get_device_memory_ids(values)] == [MiB]
    assert not is_spillable_object(values)


@pytest.mark.sim(
    {
        "gpus": [
            {"memory": "8GiB", "cpus": "0"},
            {"memory": "40GiB", "mig": [{"memory": "10GiB"}, {"memory": "5GiB"}]},
            {"integrated": True, "faults": ["no_memory_info", "no_affinity"]},
        ]
    },
    CUDA_DEVICE_ORDER="PCI_BUS_ID",
)
def test_helpers_describe_the_gpus():
    import pynvml

    gpus = probe().gpus
    count, slices = utils.get_gpu_count_mig(return_uuids=True)
    assert (utils.get_gpu_count(), count, utils.get_n_gpus()) == (3, 2, 4)
    assert utils.get_device_total_memory() == 8 * GiB
    assert utils.get_device_total_memory(slices[1]) == 5 * GiB
    assert pynvml.nvmlDeviceGetUUID(utils.get_gpu_handle(slices[0])) == gpus[1].uuid
    assert utils.get_cpu_affinity(0) == [0]
    with pytest.warns(RigWarning, match="every CPU"):
        assert utils.get_cpu_affinity(2) == list(range(utils.get_cpu_count()))
    assert utils.parse_device_memory_limit("default") == int(0.8 * 8 * GiB)
    assert utils.parse_device_memory_limit("auto", 1) == 40 * GiB
    assert utils.parse_device_memory_limit("auto", 2) is None
    assert utils.parse_device_bytes("0.5", 0) == 4 * GiB
    for refused in (lambda: utils.parse_device_bytes(0.5, 2), lambda: utils.get_gpu_uuid(9)):
        with pytest.raises(ValueError):
            refused()
    pool = plugins._slot_for(Options(rmm_pool_size=0.5, rmm_maximum_pool_size="5GB"), "name")
    assert (pool.rmm_pool_size, pool.rmm_maximum_pool_size) == (4 * GiB, 5 * 10**9 // 256 * 256)
    assert utils.cuda_visible_devices(1) == "1,2,0"
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
    assert (utils.get_n_gpus(), utils.cuda_visible_devices(1)) == (2, "0,2")


def test_helpers_and_plugins_that_need_no_gpu(caplog):
    assert utils.cuda_visible_devices(2, [3, "GPU-a", 1]) == "1,3,GPU-a"
    assert [utils.nvml_device_index(1, m) for m in ("0,3", "0,GPU-a", [4, 5])] == [3, "GPU-a", 5]
    assert utils.unpack_bitmask([5, 1]) == [0, 2, 64]
    assert [utils.parse_device_bytes(size) for size in (None, 0, "0", 1)] == [None, None, None, 1]
    assert utils.parse_device_bytes("1kB", alignment_size=256) == 768
    assert utils.get_rmm_log_file_name(object(), True, "logs") == "logs/rmm_log_scheduler.txt"
    with warnings.catch_warnings(action="ignore"):
        ucx = utils.get_ucx_config(enable_nvlink=True)  # None without distributed-ucxx.
    assert ucx is None or (ucx["nvlink"] and ucx["cuda-copy"] and not ucx["infiniband"])
    for error, refused in [
        (ValueError, lambda: utils.parse_cuda_visible_device("x")),
        (ValueError, lambda: utils.nvml_device_index(0, 5)),
        (ValueError, lambda: utils.parse_device_bytes("lots")),
        (TypeError, lambda: utils.unpack_bitmask(["1"])),
        (ValueError, lambda: plugins.RMMSetup(None, None, True, True, None, None, False, None)),
        (ValueError, lambda: plugins.RMMSetup(None, None, False, False, "1GB", None, False, None)),
        (ValueError, lambda: plugins.enable_rmm_memory_for_library("jax")),
        (ImportError, plugins.PreImport("json,no_such_module").setup),
    ]:
        with pytest.raises(error):
            refused()
    plugins.RMMSetup(None, None, False, False, None, None, False, None).setup()
    plugins.CUDFSetup(False, 0).setup()
    granted = os.sched_getaffinity(0)
    plugins.logger.addHandler(caplog.handler)
    try:
        plugins.CPUAffinity([4000]).setup()
    finally:
        plugins.logger.removeHandler(caplog.handler)
    assert os.sched_getaffinity(0) == granted and "cannot keep this worker on CPUs" in caplog.text
