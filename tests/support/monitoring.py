"""Reading the monitor's views, and records of workers to put in them."""

import json
import logging
import subprocess
import urllib.request
from unittest import mock

import pytest
from click.testing import CliRunner

from dask_rig.cli.status import main as status_command
from support.simulator import GPUSIM, GiB, MiB

ODD_NAME = '<b id="odd">[red]"\\</b>'
SMALL_CARDS = pytest.mark.sim("two", "--memory", "256MiB", "--context-memory", "1MiB")


def status(*arguments):
    return invoke(status_command, *arguments)


def invoke(command, *arguments):
    # The command, run in this process, would take over our logger if that had no handler.
    with mock.patch.object(logging.getLogger("dask_rig"), "handlers", [logging.NullHandler()]):
        return CliRunner().invoke(command, ["--timeout", "60s", *map(str, arguments)])


def reported(*arguments):
    """The whole status, and its workers by name."""
    done = status("--json", *arguments)
    assert done.exit_code == 0, done.output
    whole = json.loads(done.stdout)
    return whole, {worker["name"]: worker for host in whole["hosts"] for worker in host["workers"]}


def fetch(link, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"{link.removesuffix('status')}{path}", timeout=30).read().decode()


def scraped(link):
    return metrics_in(fetch(link, "metrics"))


def metrics_in(text):
    from prometheus_client.parser import text_string_to_metric_families

    samples = [sample for each in text_string_to_metric_families(text) for sample in each.samples]

    def values(name, **labels):
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    return values


def vector(mebibytes):
    from custom_adapter import Vector

    return Vector.full(mebibytes * MiB, 1)


def make_busy(index, percent):
    subprocess.run([*GPUSIM, "busy", str(index), str(percent)], check=True)


def record(name, host="node", launcher="first", gpu=None, restarts=0, size=16 * GiB, **figures):
    """What a scheduler's `identity` says of a worker: a plain one, if it has no launcher."""
    metrics = {"memory": 0, "managed_bytes": 9, "spilled_bytes": {"memory": 4, "disk": 2}}
    facts = {"status": "running", "last_seen": 100, "nthreads": 1, "memory_limit": 0}
    worker = {"name": name, "host": host, "metrics": metrics, **facts}
    if launcher is None:
        return worker
    card = {"label": str(gpu), "uuid": f"GPU-{host}-{gpu}", "name": "Card", "vendor": "nvidia"}
    gpus = [] if gpu is None else [{**card, "memory": size}]
    metrics["rig_worker"] = {"children": 0, "moved": {}, **figures}
    metrics["gpu"] = {"by-uuid": {card["uuid"]: [50, size // 2]}}
    worker["rig"] = {"hostname": host, "launcher": launcher, "gpus": gpus, "restarts": restarts}
    return worker
