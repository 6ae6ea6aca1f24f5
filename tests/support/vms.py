"""VMs as local processes: each runs its user data's container line, with docker stood in for."""

import os
import signal
import subprocess
import sys
import threading

import yaml

IMAGE = "example/dask:1"
# It notes its flags, applies -e, and runs the container's command here.
_DOCKER = f"""
docker() {{
    shift; printf '%s\\n' "$@" | sed '/^example/,$d' >"$VM/flags"
    while [ "$1" != {IMAGE} ]; do [ "$1" = -e ] && export "$2"; shift; done
    shift; exec "$@"
}}
"""


class Vm:
    def __init__(self, folder, user_data, environ):
        folder.mkdir()
        self.folder, self.user_data = folder, user_data
        # Nothing else in it may run: it ends by shutting the machine down.
        (line,) = [x for x in yaml.safe_load(user_data)["runcmd"] if x.startswith("docker run")]
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        inherited = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        with (folder / "console").open("w") as console:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", _DOCKER + line],
                env={
                    **inherited,
                    "PATH": path,
                    "VM": str(folder),
                    "TMPDIR": str(folder),
                    **environ,
                },
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def console(self):
        return (self.folder / "console").read_text()

    @property
    def flags(self):
        return (self.folder / "flags").read_text().splitlines()

    @property
    def is_running(self):
        return self.process.poll() is None

    def power_off(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait(10)


class Vms(dict):
    """By the provider's name for each."""

    def __init__(self, folder):
        self.folder = folder
        #: Added to the environment of those that boot from now on.
        self.environ = {}
        self._booting = threading.Lock()

    def boot(self, name, user_data):
        with self._booting:
            self[name] = Vm(self.folder / f"vm-{name}", user_data, self.environ)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for vm in self.values():
            vm.power_off()
            print(vm.console)
