"""What the READMEs of tests/gpusim and tests/gpusim-runtime assume, a test for each line."""

import os
import subprocess
import sys
import textwrap

import pytest
from support.libraries import needs

from dask_rig import OptionError, probe
from dask_rig.machine.mask import read_mask

pytestmark = pytest.mark.gpu

COUNT_DEVICES = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
status = cuda.cuInit(0)
cuda.cuDeviceGetCount(ctypes.byref(count))
print("refused" if status == 101 else count.value)
"""


@pytest.mark.parametrize(
    "mask",
    [
        "",
        "-1",
        "NoDevFiles",
        "0,",
        " 0",
        "0 ",
        "0gpu",
        "0,0",
        "0,-1",
        "{uuid}",
        " {uuid}",
        "{uuid:.12}",
        "0,{uuid}",
    ],
)
def test_the_driver_reads_masks_as_we_do(mask):
    machine = probe()
    mask = mask.format(uuid=machine.gpus[0].uuid)
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": mask}
    theirs = subprocess.check_output([sys.executable, "-c", COUNT_DEVICES], env=env, text=True)
    try:
        ours = str(len(read_mask(machine, mask).named))
    except OptionError:
        ours = "refused"
    assert ours == theirs.strip()


def printed_by(source, **env):
    """In a process of its own, which has not yet touched CUDA."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.check_output(
        command, env={**os.environ, **env}, text=True, timeout=90
    ).split()


SPINNING = """
    import ctypes, time, cupy
    from cuda.bindings import driver

    spin = cupy.RawKernel(
        'extern "C" __global__ void spin(long long n) '
        "{ for (long long start = clock64(); clock64() - start < n;); }",
        "spin",
    )
    def launch(seconds, stream=cupy.cuda.Stream.null):
        cycles = int(seconds * cupy.cuda.Device().attributes["ClockRate"] * 1000)
        spin((1,), (1,), (cupy.int64(cycles),), stream=stream)
    launch(0)
    cupy.cuda.Device().synchronize()
"""


@pytest.mark.kernels
def test_the_legacy_stream_is_not_ready_while_its_kernel_runs():
    needs("cupy")
    source = """
    launch(1)
    print(driver.cuStreamQuery(1)[0].name)
    """
    assert printed_by(SPINNING + source) == ["CUDA_ERROR_NOT_READY"]


@pytest.mark.kernels
def test_a_contexts_event_follows_every_stream_and_no_later_work():
    needs("cupy")
    source = """
    from dask_rig.store.synchronization import activity

    earlier, later = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    launch(0.5, earlier)
    activity.devices = range(1)
    with activity.user_code():
        launch(5, later)
        activity.wait(0)
    print(earlier.done, later.done)
    """
    assert printed_by(SPINNING + source) == ["True", "False"]


@pytest.mark.kernels
def test_an_event_on_the_per_thread_stream_follows_the_legacy_stream():
    needs("cupy")
    source = """
    from dask_rig.store.synchronization import DefaultStreamEvent

    launch(0.5)
    DefaultStreamEvent(0).wait()
    print(cupy.cuda.Stream.null.done)
    """
    assert printed_by(SPINNING + source) == ["True"]


@pytest.mark.parametrize(
    ("call", "is_relaxed", "outcome"),
    [
        ("call('cuMemAlloc', 8)", False, "invalidated"),
        ("call('cuCtxSynchronize')", True, "invalidated"),
        ("call('cuMemFree', call('cuMemAlloc', 8))", True, "intact"),
        ("call('cuMemFreeHost', call('cuMemHostAlloc', 8, 0))", True, "intact"),
        ("DefaultStreamEvent(0).wait()", True, "intact"),
    ],
)
def test_which_calls_of_another_thread_invalidate_a_capture(call, is_relaxed, outcome):
    source = f"""
        from concurrent.futures import ThreadPoolExecutor
        from support.captures import by_driver
        from dask_rig.machine.cuda_driver import call, ensure_context, relax_capture_mode
        from dask_rig.store.synchronization import DefaultStreamEvent

        def other():
            ensure_context()
            {is_relaxed} and relax_capture_mode()
            {call}

        ensure_context()
        for is_blocking in (False, True):
            try:
                with by_driver(is_blocking), ThreadPoolExecutor(1) as pool:
                    pool.submit(other)
                print("intact")
            except RuntimeError:
                print("invalidated")
    """
    assert printed_by(source) == [outcome] * 2


def test_what_a_peer_has_written_through_ipc_can_be_read():
    source = """
        import subprocess, sys
        from dask_rig.transfer.ipc_buffers import IpcBuffer

        buffer = IpcBuffer(2**21)
        peer = "from dask_rig.transfer.ipc_buffers import PeerBuffers as O; O().write(%r, b'hello')"
        subprocess.run([sys.executable, "-c", peer % buffer.handle], check=True, timeout=60)
        print(buffer.read(5).decode())
    """
    assert printed_by(source) == ["hello"]


@pytest.mark.kernels
def test_a_lost_gpu_is_counted_by_nvml_and_skipped_by_cuda():
    machine = probe()
    if not machine.lost_gpus:
        pytest.skip("needs a host that has lost a GPU")
    assert printed_by(COUNT_DEVICES) == [str(len(machine.gpus))]


@pytest.mark.kernels
def test_a_gpu_in_mig_mode_stands_for_its_first_instance():
    import pynvml

    parent = next((gpu for gpu in probe().gpus if gpu.slices), None)
    if parent is None:
        pytest.skip("needs a GPU with MIG slices")
    source = "from support.simulator import use_first_gpu; print(use_first_gpu())"
    assert printed_by(source, CUDA_VISIBLE_DEVICES=parent.uuid) == [parent.slices[0].bare_uuid]
    pynvml.nvmlInit()
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetPciInfo(pynvml.nvmlDeviceGetHandleByUUID(parent.slices[0].uuid))


def test_nvml_takes_no_prefix_of_a_uuid():
    import pynvml

    uuid = probe().gpus[0].uuid
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetHandleByUUID(uuid)
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetHandleByUUID(uuid[:12])


def test_nvmls_affinity_ignores_the_callers_own():
    source = """
        import os
        from dask_rig import probe

        before = probe().gpus[0].cpus
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(probe().gpus[0].cpus == before)
    """
    assert printed_by(source) == ["True"]


@pytest.mark.kernels
def test_an_idle_stream_reports_a_sticky_error():
    needs("cupy")
    source = """
        import contextlib, os, cupy
        from dask_rig import probe
        from dask_rig.worker.context import CudaContext

        context = CudaContext(probe().gpus[:1])
        print(context.fatal_error())
        kernel = 'extern "C" __global__ void k() { *(volatile int *)8 = 1; }'
        cupy.RawKernel(kernel, "k")((1,), (1,), ())
        with contextlib.suppress(Exception):
            cupy.cuda.Device().synchronize()
        print(context.fatal_error(), flush=True)
        os._exit(0)
    """
    mask = probe().gpus[0].mask_name
    assert printed_by(source, CUDA_VISIBLE_DEVICES=mask) == ["None", "CUDA_ERROR_ILLEGAL_ADDRESS"]


def test_only_setting_a_device_makes_a_context():
    needs("cupy")
    source = """
        from cuda.bindings import driver
        from cupy.cuda import runtime

        runtime.getDeviceCount(), runtime.getDevice()
        print(driver.cuDevicePrimaryCtxGetState(0)[2])
        runtime.setDevice(0)
        print(driver.cuDevicePrimaryCtxGetState(0)[2])
    """
    assert printed_by(source) == ["0", "1"]


POOL = """
    from cupy.cuda import runtime

    runtime.setDevice(0)
    free = runtime.memGetInfo()[0]
    pool = runtime.deviceGetDefaultMemPool(0)

    def use_pool(size, threshold):
        runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, threshold)
        runtime.freeAsync(runtime.mallocAsync(size, 0), 0)
        runtime.deviceSynchronize()
        return (free - runtime.memGetInfo()[0]) / free
"""


def test_what_a_stream_ordered_pool_keeps_gives_way_to_cudamalloc():
    needs("cupy")
    steps = """
    print(use_pool(free * 2 // 3, free) > 0.6)
    print(bool(runtime.malloc(free * 2 // 3)))
    """
    assert printed_by(POOL + steps) == ["True", "True"]


def test_a_stream_ordered_pool_falls_to_its_threshold_once_synchronised():
    needs("cupy")
    assert printed_by(POOL + "\n    print(use_pool(free // 2, free // 16) < 0.1)") == ["True"]


def test_no_result_depends_on_frees_waiting_for_the_device():
    needs("cupy")
    source = """
        import tempfile, cupy
        from support.libraries import total
        from dask_rig.store import Store
        from dask_rig.store.limits import Limits

        def filled(size, byte):
            array = cupy.empty(size, "u1")
            array.data.memset_async(byte, size)
            return array

        cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
        with tempfile.TemporaryDirectory() as folder:
            store = Store(folder, Limits(device=2**24, pinned=2**26))
            for n in range(60):
                with cupy.cuda.Stream(non_blocking=True):
                    store[n] = filled((1 + n % 9) * 2**20, n)
            store.tiers.spill_from_device()
            print(all(total("cupy", store[n]) == n * (1 + n % 9) * 2**20 for n in range(60)))
            store.close()
    """
    assert printed_by(source) == ["True"]


def test_one_librarys_failed_allocation_leaves_no_error_for_another():
    needs("cupy", "torch")
    source = """
        import contextlib, cupy, torch
        from support.libraries import full, total

        for fails, works in [("cupy", "torch"), ("torch", "cupy")]:
            with contextlib.suppress(MemoryError, torch.OutOfMemoryError):
                cupy.empty(2**45, "u1") if fails == "cupy" else torch.empty(2**43, device="cuda")
            print(total(works, full(works, 1)))
    """
    assert printed_by(source) == [str(2**20)] * 2


@pytest.mark.rmm
def test_rmm_asks_again_after_its_callback_and_can_be_subclassed():
    needs("rmm")
    source = """
        import rmm
        from dask_rig.store.adapters.rapids import RmmAdapter

        rmm.reinitialize(pool_allocator=True, initial_pool_size=2**24, maximum_pool_size=2**24)
        held = [rmm.DeviceBuffer(size=2**24)]
        RmmAdapter().hook_allocator(lambda size: bool(held) and not held.clear())
        print(rmm.DeviceBuffer(size=2**23).size, RmmAdapter().holdings().pool)
    """
    assert printed_by(source) == [str(2**23), str(2**24)]
