"""The dashboard's page in Chromium: what it shows, and what an update must leave alone."""

import contextlib
import http.server
import importlib.util
import os
import secrets
import sys
import threading
import urllib.request

import pytest
from support.browser import browser, needs_browser, set_viewport
from support.crowd import crowd
from support.monitoring import ODD_NAME, SMALL_CARDS, fetch, make_busy, record, vector
from support.processes import free_ports, wait_until
from support.simulator import MiB

from dask_rig import LocalRigCluster

pytestmark = needs_browser


class Page:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def each(self, selector, expression):
        # In one step, since the page redraws itself.
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.run(script, selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def select(self, selector):
        self.run("getSelection().selectAllChildren(arguments[0])", self.find(selector))

    @property
    def selected(self):
        return self.run("return getSelection().toString()")

    def is_in_view(self, selector):
        """Whether it is what the reader sees at its own middle."""
        script = """const {x, y, width, height} = arguments[0].getBoundingClientRect();
            const seen = document.elementFromPoint(x + width / 2, y + height / 2);
            return arguments[0].contains(seen)"""
        return self.run(script, self.find(selector))

    @property
    def warning(self):
        return self.texts("#rig-stale")[0] if self.is_in_view("#rig-stale") else ""

    def scroll(self, left, top):
        self.run("scrollTo(0, 1e6)")
        self.run("arguments[0].scrollTo(arguments[1], arguments[2])", self.find(TABLE), left, top)

    @property
    def scrolled(self):
        return self.each(TABLE, "[e.scrollLeft, e.scrollTop, e.getBoundingClientRect().top]")[0]


TABLE = ".rig-scroll"


@pytest.fixture
def page(tmp_path):
    with browser(tmp_path) as driver:
        yield Page(driver)


def row(kind, name):
    return f"#{kind}-{name.encode().hex()}"


def hosts(count, each=2):
    return [
        record(f"w{host}-{n}", f"node{host}", f"job{host}", gpu=n)
        for host in range(count)
        for n in range(each)
    ]


def store(own, name, mebibytes):
    own.workers[name]["metrics"]["managed_bytes"] = mebibytes * MiB + 4


@SMALL_CARDS
def test_a_real_clusters_figures(tmp_path):
    from distributed import Client, wait

    options = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"http_prefix": "/a/b"}}
    unlike = [{"name": ODD_NAME, "gpus": [0], "device_memory_limit": "20MiB"}]
    with browser(tmp_path) as driver:
        page = Page(driver)

        def heights(selector):
            return page.each(selector, "e.getBBox().height")

        with LocalRigCluster(workers=unlike, **options) as cluster, Client(cluster) as client:
            site = f"http://127.0.0.1:{cluster.scheduler.http_server.port}/a/b/"
            assert '<a href="rig">Rig</a>' in fetch(site, "workers")
            driver.get(f"{site}rig/")
            assert {"Status", "Rig"} < set(page.texts(".navbar a"))
            assert page.texts(".worker td")[0] == ODD_NAME and not page.texts("#odd")
            assert page.texts("figcaption") == ["Memory by tier", "Spill traffic"]
            assert not any(heights("polygon, polyline"))

            held = [client.submit(vector, 16, pure=False) for _ in range(3)]
            wait(held, timeout=60)
            make_busy(0, 85)
            wait_until(lambda: page.texts(".worker td")[4:6] == ["16.00 MiB", "32.00 MiB"], 60)
            wait_until(lambda: page.texts("figure b")[:3] == ["16.00 MiB", "32.00 MiB", "0 B"], 60)
            wait_until(lambda: list(map(bool, heights("polyline"))) == [1, 0, 0, 0], 60)
            wait_until(lambda: page.texts(".worker td")[2] == "85%", 60)
            assert page.each(".worker td", "getComputedStyle(e).backgroundSize")[2][:3] == "85%"
            assert all(heights("polygon")[:2])
            assert not page.texts("#odd") and driver.get_log("browser") == []
        wait_until(lambda: "does not answer" in page.warning, 60)
        assert page.texts(".rig-headline")


def test_an_update_disturbs_nothing_on_a_phone(page):
    from selenium.webdriver import ActionChains

    set_viewport(page.driver, 390, 700)
    with crowd(hosts(40)) as (own, on_loop):
        page.driver.get(f"http://127.0.0.1:{own.port}/rig?host=node20")
        assert page.run("return document.documentElement.scrollWidth") <= 390
        labels = page.each("figure text", "e.getBoundingClientRect().toJSON()")
        assert all(box["height"] >= 12 and box["left"] >= 0 for box in labels if box["width"])

        page.scroll(200, 400)
        name, link = f"{row('worker', 'w20-1')} td", f"{row('host', 'node22')} a"
        figure = f"{name}:nth-child(6)"
        assert page.is_in_view(name) and page.is_in_view("th")
        page.run("arguments[0].focus({preventScroll: true})", page.find(link))
        page.select(figure)
        before, focused = page.scrolled, page.driver.switch_to.active_element
        assert before[:2] == [200, 400] and page.selected == "5 B"

        store(own, "w20-1", 7)
        own.workers["w20-0"]["metrics"]["task_counts"] = {"executing": 1}
        on_loop(own.kill, "w30-0")
        wait_until(lambda: "7.00 MiB" in page.texts(row("host", "node20"))[0], 60)
        wait_until(lambda: page.texts(".worker.busy") and page.texts(".host.faulty"), 60)
        assert "worker w30-0 went without closing" in page.texts(".rig-faults li")[0]
        assert page.scrolled == pytest.approx(before, abs=1)
        assert page.selected == "5 B" and "selected holds still" in page.warning
        assert page.driver.switch_to.active_element == focused
        tints = page.each("tr > :last-child", "getComputedStyle(e).backgroundColor")
        assert len(set(tints[1:])) == 4

        on_loop(own.join, record("w20-0a", "node20", "job20"), record("new", "node20a", "other"))
        wait_until(lambda: len(page.texts(".worker")) == 3, 60)
        assert page.selected == "5 B" and page.driver.switch_to.active_element == focused
        page.run("getSelection().removeAllRanges()")
        wait_until(lambda: page.texts(figure) == ["7.00 MiB"] and not page.warning, 60)

        ActionChains(page.driver, duration=0).click_and_hold(page.find(link)).perform()
        store(own, "w22-0", 9)
        wait_until(lambda: "9.00 MiB" in page.texts(row("host", "node22"))[0], 60)
        ActionChains(page.driver, duration=0).release().perform()
        wait_until(lambda: len(page.texts(".worker")) == 5, 60)
        page.find(f"{row('host', 'node20')} a").click()
        wait_until(lambda: page.texts(".worker td:first-child") == ["w22-0", "w22-1"], 60)
        assert page.driver.current_url.endswith("/rig?host=node22") and page.scrolled[0] == 200

        page.select(link)
        on_loop(own.scheduler.close)
        first = wait_until(lambda: page.warning, 60)
        assert "does not answer. These figures are" in first
        wait_until(lambda: page.warning not in ("", first), 60)
        page.run("scrollTo(0, 0)")
        assert " s old" in page.warning and page.selected == "node22"


def test_sorting_and_filtering_survive_updates_and_reloads(page):
    workers = [*hosts(40), record(ODD_NAME, "node7", "job7")]

    def listed(kind):
        return page.texts(f".{kind} td:first-child")

    with crowd(workers) as (own, _):
        page.driver.get(f"http://127.0.0.1:{own.port}/rig?host=node3")
        store(own, "w3-1", 9)
        store(own, "w5-0", 10)
        page.find("th[data-column=Host] button").click()
        wait_until(lambda: listed("host")[:3] == ["node5", "node3", "node7"], 60)
        assert listed("worker") == ["w3-1", "w3-0"]
        assert page.texts("th[aria-sort=descending]") == ["Host"]

        # It looks inside folded hosts, and what is typed outlasts an update.
        box = page.find("#rig-filter")
        box.send_keys("W3")
        wait_until(lambda: len(listed("worker")) == 22, 60)
        store(own, "w33-1", 20)
        wait_until(lambda: listed("worker")[:3] == ["w33-1", "w33-0", "w3-1"], 60)
        assert page.driver.switch_to.active_element == box
        box.send_keys("3")
        page.find("th[data-column=Host] button").click()
        wait_until(lambda: listed("worker") == ["w33-0", "w33-1"], 60)
        page.driver.refresh()
        assert listed("worker") == ["w33-0", "w33-1"]
        assert page.each("#rig-filter", "e.value") == ["W33"]

        page.find("#rig-filter").send_keys(" nonesuch")
        wait_until(lambda: "No worker matches" in page.texts(TABLE)[0], 60)
        page.find("#rig-filter").clear()
        page.find("#rig-filter").send_keys(ODD_NAME)
        wait_until(lambda: listed("worker") == [ODD_NAME], 60)
        page.driver.refresh()
        assert page.each("#rig-filter", "e.value") == [ODD_NAME] and not page.texts("#odd")


def test_work_comes_and_goes_while_the_table_holds_still(page):
    with crowd(hosts(2)) as (own, _):

        def publish(**kinds):
            own.scheduler.set_metadata(["dask-rig-activities"], kinds)

        page.driver.get(f"http://127.0.0.1:{own.port}/rig")
        before = page.scrolled
        call = {"partition": 7, "seconds": 30, "stack": f"File decode.py\n  {ODD_NAME}"}
        hung = {"text": ODD_NAME, "name": ODD_NAME, "slow_calls": [call]}
        ended = [{"text": f"run {n}", "outcome": ODD_NAME, "ended_at": n} for n in range(20)]
        publish(steps=[hung], recent_gangs=ended)
        wait_until(lambda: page.texts(".rig-running span") == [ODD_NAME], 60)
        assert page.texts(".rig-recent span")[:2] == ["run 19", "run 18"]
        assert page.scrolled == before and not page.texts("#odd")

        page.find(".rig-running summary").click()
        page.run("document.querySelector('.rig-recent > div').scrollTop = 50")
        write = {"text": "Writing out", "done": 1, "partitions": 4}
        publish(writes=[write], steps=[hung], recent_gangs=ended)
        wait_until(lambda: page.each("progress", "e.position") == [0.25], 60)
        assert page.is_in_view("pre") and page.texts("details[open] pre") == [call["stack"]]
        assert page.each(".rig-recent > div", "e.scrollTop") == [50] and page.scrolled == before

        publish()
        wait_until(lambda: not page.texts(".rig-activity"), 60)
        assert page.scrolled == before


@contextlib.contextmanager
def gate(port):
    """A proxy, whose `manner` says what it does with a request."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.is_flowing.wait(120)
            if server.is_signed_in:
                with direct.open(f"http://127.0.0.1:{port}{self.path}", timeout=60) as reply:
                    kind, body = reply.headers["Content-Type"], reply.read()
            else:
                kind, body = "text/html", b"<form id='sign-in'><input name='password'></form>"
            with contextlib.suppress(ConnectionError):
                self.send_response(200)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_signed_in, server.is_flowing = True, threading.Event()
        server.is_flowing.set()
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.is_flowing.set()
            server.shutdown()


def test_a_sign_in_form_or_a_stall_leaves_the_figures_and_gives_their_age(page):
    with crowd(hosts(1)) as (own, _), gate(own.port) as proxy:
        page.driver.get(f"http://127.0.0.1:{proxy.server_port}/rig")
        proxy.is_signed_in = False
        wait_until(lambda: "sign in again. These figures are" in page.warning, 60)
        assert len(page.texts(".worker")) == 2 and not page.texts("form")
        proxy.is_signed_in = True
        wait_until(lambda: not page.warning, 60)
        proxy.is_flowing.clear()
        wait_until(lambda: "Waiting for the scheduler. These figures are" in page.warning, 60)
        proxy.is_flowing.set()
        wait_until(lambda: not page.warning, 60)


@pytest.mark.skipif(
    not importlib.util.find_spec("jupyter_server_proxy"), reason="needs jupyter-server-proxy"
)
def test_behind_jupyters_proxy(page, commands, tmp_path):
    port, token = free_ports(1), secrets.token_hex()
    folders = {
        f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")
    }
    flags = ["--ip=127.0.0.1", f"--port={port}", "--port-retries=0", "--no-browser", "--allow-root"]
    flags += ["--ServerApp.base_url=/user/me/", "--ServerApp.terminals_enabled=False"]
    env = {**os.environ, **folders, "JUPYTER_TOKEN": token}
    jupyter = commands.start(sys.executable, "-m", "jupyter_server", *flags, env=env)
    with crowd(hosts(33), http_prefix="/dask") as (own, _):
        jupyter.wait_for("is running at")
        site = f"http://127.0.0.1:{port}/user/me/proxy/{own.port}/dask/rig"
        page.driver.get(f"http://127.0.0.1:{port}/user/me/api/status?token={token}")
        page.driver.get(f"{site}/?host=node1")
        assert page.driver.current_url == f"{site}?host=node1"
        page.find(f"{row('host', 'node2')} a").click()
        wait_until(lambda: len(page.texts(".worker")) == 4, 60)
        store(own, "w2-0", 3)
        wait_until(lambda: "3.00 MiB" in page.texts(row("worker", "w2-0"))[0], 60)
        assert not page.warning and page.each(".navbar", "getComputedStyle(e).position") == [
            "fixed"
        ]

        page.driver.delete_all_cookies()
        wait_until(lambda: "sign in again" in page.warning, 60)
        assert len(page.texts(".worker")) == 4
