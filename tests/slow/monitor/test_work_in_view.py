"""What the views say of real gangs and pipelines, while they run and once they have ended."""

import os
import signal
import threading
import time

import dask.bag as db
import pytest
from support.clusters import pid_of, running, wait_replaced, workers
from support.monitoring import SMALL_CARDS, fetch, reported, status
from support.processes import wait_until

from dask_rig import gang, map_batches
from dask_rig.gang import GangError
from dask_rig.monitor import pages, prometheus
from dask_rig.monitor.observer import status_in


@pytest.fixture(scope="module")
def client():
    with running(n_workers=1, gpus="none", host="127.0.0.1") as (_, client):
        yield client


def latest_gang(client):
    return reported(client.scheduler.address)[0]["activities"]["recent_gangs"][0]


def fail_until(attempt):
    if (now := int(os.environ["TORCHELASTIC_RESTART_COUNT"])) < attempt:
        raise ValueError(f"<b>attempt {now}")


def hold():
    time.sleep(600)


def test_recent_gangs_keep_their_outcomes(client):
    gang.run(client, fail_until, 1, retries=1)
    finished = latest_gang(client)
    assert (finished["outcome"], finished["error"], finished["size"]) == ("finished", None, 1)
    assert [why.endswith("ValueError: <b>attempt 0") for why in finished["retries"]] == [True]
    assert finished["seconds"] > 0 and finished["name"] == "fail_until"

    with pytest.raises(GangError):
        gang.run(client, fail_until, 1)
    failed = latest_gang(client)
    assert failed["outcome"] == "failed" and "attempt 0" in failed["error"]
    assert failed["id"] != finished["id"] and not failed["retries"]

    held = gang.submit(client, hold)
    wait_until(lambda: reported(client.scheduler.address)[0]["gangs"], 60)
    held.cancel()
    assert (latest_gang(client)["outcome"], latest_gang(client)["error"]) == ("cancelled", None)

    text = status(client.scheduler.address).stdout
    assert "Running" not in text
    for view in (text, fetch(client.dashboard_link, "rig"), client.cluster._repr_html_()):
        places = [view.index(f"): {word} after") for word in ("cancelled", "failed", "finished")]
        assert places == sorted(places) and "1. rank 0 on" in view
        assert ("<b>attempt" in view) == (view is text)


def test_a_gang_that_its_client_gives_up_has_failed(client):
    with pytest.raises(GangError, match="raise timeout"):
        gang.run(client, hold, size=9, timeout=1)
    wait_until(lambda: "raise timeout" in (latest_gang(client)["error"] or ""), 60)
    assert latest_gang(client)["outcome"] == "failed"

    with pytest.raises(ZeroDivisionError):
        gang.run(client, len, data=db.range(2, 2).map(lambda n: 1 / n))
    wait_until(lambda: "ZeroDivisionError" in (latest_gang(client)["error"] or ""), 60)
    assert latest_gang(client)["outcome"] == "failed"


def test_a_worker_that_ended_on_sigterm_says_so(client):
    ((name, _),) = workers(client).items()
    for signum, words in [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGTERM, "on SIGTERM")]:
        before = workers(client)[name]["address"]
        os.kill(pid_of(client, name), signum)
        wait_replaced(client, name, before, 60)
        (row,) = (x for x in status(client.scheduler.address).stdout.split("\n") if "fault: " in x)
        assert row.endswith(words)


def test_views_are_not_drawn_on_the_schedulers_loop(client, monkeypatch):
    threads = []

    def noting(usual):
        return lambda *args, **kwargs: (
            threads.append(threading.get_ident()) or usual(*args, **kwargs)
        )

    monkeypatch.setattr(prometheus, "exposition", noting(prometheus.exposition))
    monkeypatch.setattr(pages, "render", noting(pages.render))
    assert "dask_rig_workers" in fetch(client.dashboard_link, "metrics")
    assert "rig-table" in fetch(client.dashboard_link, "rig/live")
    assert len(threads) == 2 and client.run_on_scheduler(threading.get_ident) not in threads


def embed(batch):
    time.sleep(0.1)
    return batch


@SMALL_CARDS
def test_a_step_behind_a_gang_shows_no_rows_and_names_it():
    with running(host="127.0.0.1") as (cluster, client):

        def steps():
            return status_in(cluster.scheduler)["activities"].get("steps", [])

        def stalled():
            behind = "0 rows/s; it waits for the gang hold"
            return [each["rows_per_second"] for each in steps() if behind in each["text"]]

        under_way = map_batches(db.range(600, 600), embed).persist()
        wait_until(lambda: steps() and steps()[0]["rows_per_second"], 60, steps)
        training = gang.submit(client, hold)
        wait_until(lambda: stalled() == [0], 60, steps)
        # This one has no speed yet to fall from.
        late = map_batches(db.range(4, 2), lambda batch: batch).persist()
        wait_until(lambda: stalled() == [0, 0], 20, steps)
        assert "% busy" not in status(cluster.scheduler_address).stdout
        training.cancel()
        wait_until(lambda: steps()[0]["rows_per_second"], 60, steps)
        client.cancel([under_way, late])
