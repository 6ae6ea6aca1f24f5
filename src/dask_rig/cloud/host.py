"""Runs on a VM: receives its bundle, runs its script, and ends the VM when the container ends.

It travels in the user data, and has only the standard library of the OS's own Python.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
import zipfile
from pathlib import Path
from typing import IO

#: On the console, where the client looks for it.
FAILED = "dask-rig: this VM has failed"
#: A bundle comes after its length, in this many bytes, and is answered with the receipt.
LENGTH_BYTES, RECEIPT = 8, b"ok"
# For the client to read the console, which is deleted with the VM.
_LINGER_SECONDS = 180.0
_FLUSH_SECONDS = 2.0
_REQUEST_SECONDS, _DELETION_ROUNDS, _DELETION_PAUSE = 10.0, 8, 15.0
_URL_PASSWORD = re.compile(rb"://[^/\s]+@")
# The variable by which each cloud's SDK moves it, its usual place, and the headers that it wants.
_METADATA = {
    "aws": ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "169.254.169.254", {}),
    "gcp": ("GCE_METADATA_HOST", "metadata.google.internal", {"Metadata-Flavor": "Google"}),
    "azure": ("AZURE_POD_IDENTITY_AUTHORITY_HOST", "169.254.169.254", {"Metadata": "true"}),
}


def ask_metadata(
    cloud: str, path: str, headers: dict[str, str] | None = None, method: str = "GET"
) -> str:
    variable, usual, wanted = _METADATA[cloud]
    place = os.environ.get(variable, usual).rstrip("/")
    url = f"{place if '://' in place else f'http://{place}'}/{path}"
    request = urllib.request.Request(url, headers={**wanted, **(headers or {})}, method=method)
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=_REQUEST_SECONDS) as reply:
        return str(reply.read().decode())


def delete_self(cloud: str, token: str, requests: list[list[str]]) -> None:
    """Makes the first of the requests that is allowed. A new right can take minutes to count."""
    for _ in range(_DELETION_ROUNDS):
        for method, url in requests:
            try:
                secret = json.loads(ask_metadata(cloud, token))["access_token"]
                headers = {"Authorization": f"Bearer {secret}"}
                request = urllib.request.Request(url, b"", headers, method=method)
                urllib.request.urlopen(request, timeout=_REQUEST_SECONDS).close()
                return
            except Exception as error:
                print(f"dask-rig: {method} {url} failed: {error}", flush=True)
        time.sleep(_DELETION_PAUSE)


def receive_bundle(folder: Path, host: str, port: int, join_timeout: float) -> str | None:
    """Returns what went wrong, if anything. Only a holder of the sender's key is listened to."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(folder / "sender-authority.pem")
    context.load_cert_chain(folder / "receiver.pem")
    deadline = time.monotonic() + join_timeout
    with socket.create_server((host, port)) as server:
        while (left := deadline - time.monotonic()) > 0:
            server.settimeout(left)
            with contextlib.suppress(OSError), server.accept()[0] as plain:
                plain.settimeout(_REQUEST_SECONDS)
                with context.wrap_socket(plain, True) as peer, peer.makefile("rb") as stream:
                    length = int.from_bytes(stream.read(LENGTH_BYTES), "big")
                    if length and len(bundle := stream.read(length)) == length:
                        server.close()  # The scheduler takes this port next.
                        peer.sendall(RECEIPT)
                        break
        else:
            return (
                f"nothing reached its port {port} within {join_timeout:g} s (join_timeout); check "
                "that the firewall lets the VMs reach each other"
            )
    zipfile.ZipFile(io.BytesIO(bundle)).extractall(folder)
    return None


def _copy_to_console(output: IO[bytes]) -> None:
    """Dask's image prints the packages that it is to install, and a URL can hold a token."""
    for line in output:
        sys.stdout.buffer.write(_URL_PASSWORD.sub(b"://***@", line))
        sys.stdout.buffer.flush()


def run_script(folder: Path, join_timeout: float) -> str | None:
    """Returns what went wrong, if anything. The script makes `ready` when only running is left."""
    script = subprocess.Popen(
        ["sh", str(folder / "script")],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    copier = threading.Thread(target=_copy_to_console, args=[script.stdout], daemon=True)
    copier.start()
    with contextlib.suppress(subprocess.TimeoutExpired):
        script.wait(join_timeout)
    if script.poll() is None and not (folder / "ready").exists():
        script.kill()
        script.wait()
        return f"setting up took more than {join_timeout:g} s (join_timeout)"
    script.wait()
    copier.join(_FLUSH_SECONDS)  # A daemon that the script started may keep the pipe open.
    return f"exit status {script.returncode}" if script.returncode else None


def main(folder: Path) -> None:
    settings = json.loads((folder / "host.json").read_text())
    join_timeout = settings["join_timeout"]
    try:
        # The container's user may not be root, so only the folder keeps this VM's others out.
        folder.chmod(0o700)
        os.umask(0o022)
        # After a restart nothing would ever join the cluster.
        if not (folder / "started").exists():
            (folder / "started").touch()
            problem = receive_bundle(folder, settings["host"], settings["port"], join_timeout)
            if problem := problem or run_script(folder, join_timeout):
                print(f"{FAILED}: {problem}", flush=True)
                time.sleep(min(_LINGER_SECONDS, join_timeout))
    finally:
        if settings["deletion"]:
            delete_self(**settings["deletion"])
        if settings["powers_off"]:
            subprocess.run(["shutdown", "-h", "now"], check=False)


if __name__ == "__main__":
    main(Path(__file__).parent)
