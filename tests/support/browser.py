"""Debian's headless Chromium, kept off the network."""

import contextlib
import importlib.util
import os
import shutil

import pytest

from support.processes import free_ports

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def why_no_browser():
    missing = [name for name in ("chromium", "chromedriver") if not shutil.which(name)]
    missing += [] if importlib.util.find_spec("selenium") else ["selenium"]
    return f"needs {' and '.join(missing)}" if missing else ""


needs_browser = pytest.mark.skipif(bool(why_no_browser()), reason=why_no_browser())


@contextlib.contextmanager
def browser(folder, size="1280,800"):
    # With both programs named, selenium has no cause to run its downloader; these make sure.
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true", no_proxy="*")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in (*_FLAGS, f"--user-data-dir={folder / 'profile'}", f"--window-size={size}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # It refuses to start as root otherwise.
    # Selenium would choose an ephemeral port, which any connection may take before it is bound.
    service = webdriver.ChromeService(shutil.which("chromedriver"), free_ports(1), log_output=2)
    with webdriver.Chrome(options, service) as driver:
        driver.set_page_load_timeout(60)
        yield driver


def set_viewport(page, width, height):
    """A window cannot be made as narrow as a phone."""
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
