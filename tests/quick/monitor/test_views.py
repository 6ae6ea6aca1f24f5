"""From workers' records to text, HTML and Prometheus's format."""

import pytest
from support.monitoring import ODD_NAME, metrics_in, record
from support.simulator import GiB, MiB

from dask_rig import plan
from dask_rig.deploy.scheduler import with_http_prefix
from dask_rig.machine.description import load_machine
from dask_rig.monitor import pages, prometheus, terminal
from dask_rig.monitor.history import History
from dask_rig.monitor.plots import plots_of
from dask_rig.monitor.roster import Roster
from dask_rig.monitor.status import status_of
from dask_rig.monitor.table import View, table_of
from dask_rig.monitor.worker_metrics import SpillMeter, moved_by


def status_with(*workers, now=100, **more):
    return status_of("tcp://there", {str(w["name"]): w for w in workers}, now, **more)


def views(status):
    """The terminal's, and a notebook's."""
    html = pages.render("rig-notebook.html", status, state="running")
    return "\n".join(terminal.lines_of(status)), html


def test_a_large_cluster_folds_into_its_hosts():
    many = [{**record(f"w{n}\x1b", f"node{n // 10}", None), "status": "paused"} for n in range(300)]
    many[1]["last_seen"] = 0
    whole = status_with(*many)
    assert whole["totals"]["stored"] == {"device": 0, "host": 1500, "disk": 600}
    assert [host["name"] for host in whole["hosts"]] == [f"node{n}" for n in range(30)]
    lines = terminal.lines_of(whole)
    assert len(lines) == 333 and lines[4].startswith("  w0\\x1b")
    assert lines[3].endswith("10 workers, 9 paused, 1 silent")
    assert lines[5].endswith(" silent for 100 s")
    assert len(terminal.lines_of(whole, height=50)) == 33
    assert terminal.lines_of(whole, height=10)[9:] == ["... and 24 more lines"]
    html = pages.render("rig-table.html", whole, View(["node2"]))
    assert html.count('class="worker') == 10 and html.count('href="?host=') == 29
    assert '<a href="?" aria-expanded="true">node2</a>' in html
    assert html.count('class="host silent"') == 1


@pytest.mark.parametrize("height", [1, 2, 3, 5, 6, 12, 23, 80])
def test_a_short_terminal_keeps_the_latest_fault(height):
    events = [(n, {"action": "group-lost", "message": f"job {n}\nits log"}) for n in range(70)]
    workers = [record(f"w{n}", f"node{n}") for n in range(90)]
    whole = status_with(*workers, roster=Roster.from_events(events, workers, 100))
    lines = terminal.lines_of(whole, height=height)
    assert len(lines) <= max(2, height) and "90 workers" in lines[0]
    assert ("job 69" in "".join(lines)) == (height >= 5) and "its log" not in "".join(lines)
    assert len(whole["faults"]) == 50 and whole["fault_counts"]["group"] == 70


def test_silence_is_judged_by_the_clock_and_not_by_other_workers():
    pair = record("a", gpu=0), record("b", gpu=1)
    assert "silent" not in views(status_with(*pair, now=105))[0]
    whole = status_with(*pair, now=400)
    assert all("2 silent" in view and "silent for 5 min" in view for view in views(whole))
    assert metrics_in(prometheus.exposition(whole, None))("rig_worker_up") == [0, 0]


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (1536 * MiB, "0.75/1.5 GiB"),
        (4864 * MiB, "2.38/4.75 GiB"),
        (640 * GiB, "320.0/640 GiB"),
        (512 * MiB, "256.0/512 MiB"),
    ],
)
def test_a_card_has_its_own_size(size, text):
    assert all(text in view for view in views(status_with(record("w", gpu=0, size=size))))


def test_a_memory_fault_reads_as_a_sentence():
    worker = record("w")
    worker["rig"]["last_fault"] = "and its child processes used 2 GiB"
    assert "last fault: it and its child processes used 2 GiB" in views(status_with(worker))[0]


def test_routes_and_kept_memory_are_shown_where_a_worker_reports_them():
    whole = status_with(
        record("a", received={"network": MiB, "same_host": 3 * MiB, "cuda_ipc": 0}, kept=5 * MiB),
        record("b", "other", received={"network": MiB}),
        record("c"),
    )
    assert whole["totals"]["received"] == {"network": 2 * MiB, "same_host": 3 * MiB, "cuda_ipc": 0}
    assert [(w["received"], w["kept"]) for w in whole["hosts"][0]["workers"]][1] == (None, None)
    line = "Received 2.00 MiB by network, 3.00 MiB by same_host; 5.00 MiB of freed memory kept"
    assert all(line in view for view in views(whole))
    assert not any("Received" in view or "kept" in view for view in views(status_with(record("c"))))
    text = prometheus.exposition(whole, "dask")
    values = metrics_in(text)
    assert values("dask_rig_worker_received_bytes_total", route="network") == [MiB, MiB]
    assert values("dask_rig_worker_kept_bytes") == [5 * MiB]
    assert "received_bytes_total counter" in text and "kept_bytes gauge" in text


def test_activities_of_any_kind_are_lines_of_text():
    activities = {
        "steps": [{"text": f"{ODD_NAME}\x1b", "done": 1}, {"no": "text"}, "bare"],
        "waiting_jobs": [{"text": f"job {n} waits"} for n in range(13)],
        "waiting_gangs": [],
        "broken": 7,
    }
    whole = status_with(activities=activities)
    assert whole["activities"]["steps"] == activities["steps"][:1]
    assert list(whole["activities"]) == ["steps", "waiting_jobs", "waiting_gangs"]
    text, html = views(whole)
    assert f"{ODD_NAME}\\x1b\n  job 0 waits" in text and text.endswith(
        "... and 3 more waiting jobs"
    )
    assert "&lt;b id=" in html and "<b id=" not in html and "job 9 waits" in html
    assert status_with(activities="nonsense")["activities"] == {}


def test_running_work_is_apart_from_recent_work():
    stack = "\n".join(f"frame {n}" for n in range(9)) + ODD_NAME
    step = {"text": "embed", "done": 3, "partitions": 4}
    step["slow_calls"] = [{"partition": 2, "seconds": 30, "stack": stack}]
    failed = {"text": "train failed", "outcome": "failed", "ended_at": 95, "error": "one\ntwo"}
    activities = {
        "recent_pipelines": [{"text": "decode finished", "outcome": "finished", "ended_at": 90}],
        "recent_gangs": [{**failed, "retries": ["rank 0 died", "rank 1 died"]}],
        "steps": [step],
    }
    whole = status_with(record("w"), activities=activities)
    text, html = views(whole)
    order = ["Running or waiting", "embed", "partition 2, now at 30 s", "frame 0", "frame 8"]
    order += ["Restarts</th>", "Recent", "5 s ago", "train failed", "1. rank 0", "2. rank 1"]
    order += ["The whole error", "10 s ago", "decode finished"]
    for view in (text.replace("Restarts", "Restarts</th>"), html):
        places = [view.index(words) for words in order]
        assert places == sorted(places)
    assert "[#######...] embed" in text and '<progress value="0.7500">' in html
    assert "<b id=" not in html
    screen = "\n".join(terminal.lines_of(whole, height=24))
    assert "frame 8" in screen and "frame 0" not in screen and "decode finished" in screen


@pytest.mark.parametrize("value", [None, "x", -1, float("nan"), [7, {}], {"a": []}])
def test_an_activitys_fields_may_be_anything(value):
    names = "id", "done", "partitions", "slow_calls", "retries", "error", "ended_at"
    odd = {"text": "odd one", **dict.fromkeys(names, value)}
    whole = status_with(activities={"own": [odd, {**odd, "outcome": "over"}]})
    assert [view.count("odd one") for view in views(whole)] == [2, 2]


@pytest.mark.parametrize(
    ("limit", "words"), [(4 * GiB, "3.50 GiB of 4.00 GiB"), (0, "3.50 GiB with no limit")]
)
def test_a_paused_worker_shows_its_memory_and_limit(limit, words):
    worker = {**record("w"), "status": "paused", "memory_limit": limit}
    worker["metrics"]["memory"] = 3584 * MiB
    assert all(f"paused, using {words}" in view for view in views(status_with(worker)))


def test_figures_sort_by_size_and_unknown_ones_come_last():
    workers = [record(name, children=n) for name, n in {"a": 9, "b": 10, "d": 9}.items()]
    whole = status_with(*workers, record("c", launcher=None), record("e", "other", children=30))

    def names(**view):
        return " ".join(row.name for row in table_of(whole, View(**view)).rows)

    assert names(sort="Children") == "node a d b c other e"
    assert names(sort="Children", is_descending=True) == "other e node b a d c"
    assert names(is_descending=True) == "other e node d c b a"
    assert names(sort="no such column") == "node a b c d other e"
    assert names(filter="OTH") == "other e" and names(filter="node b") == "node b"


def test_a_worker_that_drained_is_not_missing_for_an_older_fault():
    fault = {"action": "worker-restarting", "message": "worker w was killed", "worker": "w"}
    events = [(90, fault), (95, {"action": "worker-draining", "message": "", "worker": "w"})]
    assert Roster.from_events(events[:1], [], 100).missing
    assert not Roster.from_events(events, [], 100).missing


def test_traffic_survives_a_worker_leaving():
    history = History()
    for now, moved in [(0, {"a": 50, "b": 900}), (2, {"a": 150}), (4, {"a": 150, "c": 10})]:
        metrics = {at: record(at, moved={"disk-write": n})["metrics"] for at, n in moved.items()}
        history.record(now, metrics)
    assert [sample.values["disk-write"] for sample in history.samples] == [0, 50, 5]


def test_handover_stores_are_plotted_apart_and_only_if_they_hold_something():
    history = History()
    history.record(0, {})
    assert [series.label for series in plots_of(history.samples)[0].series][3:] == []
    history.record(2, {}, [record("parked-1", launcher=None)["metrics"]])
    latest = {series.label: series.latest for series in plots_of(history.samples)[0].series}
    assert (latest["disk"], latest["handover store"]) == ("0 B", "2 B")


def test_a_plain_workers_spill_is_counted_once_from_its_meters_or_its_files():
    meter, written = SpillMeter(), []
    for on_disk, metered in [(10, 0), (20, 10), (0, 0), (0, 25), (50, 0)]:
        digests = {
            ("execute", "f", "disk-write", "bytes"): metered,
            ("p2p", "foreground", "disk-write", "bytes"): 999,
            "latency": 1,
        }
        metrics = {"digests_total_since_heartbeat": digests, "spilled_bytes": {"disk": on_disk}}
        meter.add_totals(metrics)
        written.append(moved_by(metrics)["disk-write"])
    assert written == [10, 20, 20, 45, 95]


@pytest.mark.parametrize(
    ("link", "prefix", "expected"),
    [
        ("http://h:1/status", "/", "http://h:1/status"),
        ("http://h:1/status", "/a/b/", "http://h:1/a/b/status"),
        ("/user/proxy/1/status", "/a/", "/user/proxy/1/a/status"),
        ("https://hub/a/status", "/a/", "https://hub/a/status"),
        ("", "/a/", ""),
    ],
)
def test_a_link_has_the_prefix_once(link, prefix, expected):
    assert with_http_prefix(link, {"dask-rig-http-prefix": prefix}) == expected


def test_a_plan_in_a_notebook():
    html = plan(load_machine("workstation"), n_workers=4, name=ODD_NAME)._repr_html_()
    assert html.count("<tr>") == 5 and "RTX 4090" in html and "<b>Warning:</b> 4 workers" in html
    assert "&lt;b id=" in html and "<b id=" not in html
