"""A task's CUDA graph capture, while its worker spills, loads, sends, receives and frees."""

import pytest
from distributed import wait
from support.captures import FIRST, SECOND, TWO_WORKERS, capturing, check_capture_survives
from support.clusters import running
from support.libraries import full, needs, total
from support.simulator import MiB, use_first_gpu

pytestmark = pytest.mark.gpu
LIBRARIES = ["cupy", pytest.param("torch", marks=pytest.mark.kernels)]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_capture_survives_the_workers_own_threads(library):
    needs(library)
    use_first_gpu()
    with running(**TWO_WORKERS) as (_, client):
        client.amm.stop()
        for kind in (library, "driver", "blocking stream"):
            check_capture_survives(client, kind, library)


@pytest.mark.parametrize("library", LIBRARIES)
def test_what_another_thread_made_is_sent_once_the_capture_has_ended(library):
    needs(library)
    with running(**TWO_WORKERS, nthreads=2) as (_, client):
        array = client.submit(full, library, 3, 5, workers=[FIRST])
        wait(array)
        with capturing(client, library):
            wait(client.submit(len, array, workers=[FIRST]))
            summed = client.submit(total, library, array, workers=[SECOND])
            with pytest.raises(TimeoutError):
                summed.result(2)
        assert summed.result(60) == 15 * MiB
