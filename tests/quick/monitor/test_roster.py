"""Who is missing, and counts that never fall, through sequences of joins, departures and events."""

from hypothesis import given, settings
from hypothesis import strategies as st
from support.monitoring import record

from dask_rig.monitor.roster import Roster
from dask_rig.monitor.status import status_of
from dask_rig.monitor.wording import headline


class Story:
    def __init__(self, *workers):
        self.roster, self.workers, self.now = Roster(), {}, 100
        self.join(*workers)

    def join(self, *workers):
        for worker in workers:
            self.workers[worker["name"]] = worker
            self.roster.note_joining(self.now, worker)

    def leave(self, *names, trouble=None):
        for name in names:
            self.roster.note_leaving(self.now, self.workers.pop(name), trouble)

    def kill(self, *names):
        self.leave(*names, trouble="went")

    def tell(self, action, name, host="node"):
        self.roster.note_event(self.now, event(action, name, host))

    @property
    def status(self):
        return status_of("", self.workers, self.now, self.roster)

    @property
    def missing(self):
        return missing_in(self.status)


def event(action, name, host="node", **more):
    return {
        "action": action,
        "message": f"worker {name} broke",
        "worker": name,
        "host": host,
        **more,
    }


def missing_in(status):
    return {gone["name"]: gone["state"] for host in status["hosts"] for gone in host["missing"]}


def test_a_launchers_reason_replaces_the_schedulers_guess():
    story = Story(record("a", gpu=0, restarts=4), record("b", gpu=1, restarts=2))
    story.kill("b")
    story.now = 101
    story.tell("worker-given-up", "b")
    status = story.status
    assert headline(status).startswith("1 of 2 workers with 1 of 2 GPUs on 1 host;")
    (gone,), (fault,) = status["hosts"][0]["missing"], status["faults"]
    assert (gone["since"], gone["reason"], gone["restarts"]) == (100, "broke", 2)
    assert (fault["action"], status["fault_counts"]["worker"]) == ("worker-given-up", 1)
    assert status["hosts"][0]["totals"]["restarts"] == status["totals"]["restarts"] == 6


def test_a_replacement_may_be_quicker_than_the_news():
    story = Story(record("a"))
    story.kill("a")
    story.join(record("a", restarts=1))
    story.tell("worker-restarting", "a")
    assert not story.missing and len(story.status["faults"]) == 1


def test_a_worker_that_was_drained_because_of_a_fault_is_missing():
    story = Story(record("a", gpu=0))
    story.leave("a")
    assert headline(story.status) == "no workers"
    story.tell("worker-retired", "a")
    assert headline(story.status).startswith("0 of 1 worker with 0 of 1 GPU on 0 of 1 host")


def test_a_new_job_takes_the_place_of_a_lost_one_but_not_of_a_broken_card():
    story = Story(*(record(f"{h}{n}", h, h, gpu=n) for h in "ab" for n in range(2)))
    story.kill("a0", "a1", "b1")
    story.join(record("cpu", "c", "c"), record("plain", "c", None))
    assert len(story.missing) == 3
    story.join(*(record(f"c{n}", "c", "c", gpu=n) for n in range(4)))
    assert list(story.missing) == ["b1"]
    story.join(record("relaunched", "b", "again", gpu=1))
    assert not story.missing and len(story.status["faults"]) == 3


def test_a_worker_that_is_being_restarted_keeps_its_place_for_a_while():
    story = Story(record("a"))
    story.kill("a")
    story.tell("worker-restarting", "a")
    story.join(record("b", launcher="second"))
    assert story.missing == {"a": "restarting"}
    story.now += 100
    assert story.missing == {"a": "missing"}


def test_a_job_that_is_scaled_away_takes_its_missing_with_it_but_a_restart_does_not():
    story = Story(record("a"), record("b"))
    story.kill("b")
    story.leave("a")
    assert not story.missing
    story.join(record("a", restarts=1))
    assert list(story.missing) == ["b"]
    story.roster.forget_missing("first")
    assert not story.missing


def test_events_alone_tell_who_is_missing_from_a_stock_scheduler():
    def slot(launcher):
        return {"launcher": launcher, "gpus": record("", gpu=1)["rig"]["gpus"], "restarts": 3}

    events = [
        (0, event("worker-restarting", "retired since")),
        (1, event("worker-given-up", "of an earlier launch", slot=slot("earlier"))),
        (2, event("worker-restarting", "a")),
        (3, event("worker-given-up", "b", slot=slot("first"))),
        (4, {"action": "worker-draining", "message": "no fault", "worker": "a"}),
        (5, {"action": ["someone", "else's"]}),
        (99, event("worker-restarting", "c")),
    ]
    workers = {"a": record("a", gpu=0, restarts=1)}
    status = status_of("", workers, 100, Roster.from_events(events, workers.values(), 100))
    assert missing_in(status) == {"b": "missing", "c": "restarting"}
    totals = status["totals"]
    assert (totals["planned_gpus"], totals["restarts"], len(status["faults"])) == (2, 7, 5)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(*map(st.sampled_from, ("ab", "xy", range(5)))), max_size=25))
def test_no_count_ever_falls(steps):
    story, runs, highest = Story(), {}, {}
    for name, host, move in steps:
        if name in story.workers and move < 2:
            story.leave(name, trouble=[None, "went"][move])
        elif name in story.workers:
            figures = story.workers[name]["metrics"]["rig_worker"]
            figures["moved"]["disk-write"] += 7
            figures["received"]["network"] += 5
        elif move == 0:
            story.tell("worker-given-up", name, host)
        else:
            # With the same nanny as before, or with a new one.
            runs[name, host] = runs.get((name, host), -1) + 1 if move > 2 else 0
            figures = {"moved": {"disk-write": 0}, "received": {"network": 0}}
            story.join(record(name, host, restarts=runs[name, host], **figures))
        status = story.status
        counts = {"faults": status["fault_counts"]["worker"]}
        for place in (status, *status["hosts"]):
            counts[place.get("name"), "restarts"] = place["totals"]["restarts"]
            counts[place.get("name"), "received"] = place["totals"]["received"].get("network", 0)
            for worker in place.get("workers", ()):
                key = place["name"], worker["name"]
                counts[*key, "restarts"] = worker["restarts"]
                counts[*key, "moved"] = worker["moved"]["disk-write"]
                counts[*key, "received"] = worker["received"]["network"]
        assert all(count >= highest.get(key, 0) for key, count in counts.items())
        highest.update(counts)
