"""VMs as local processes. Each runs its user data, with `docker` and `shutdown` stood in for."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading

import psutil
import yaml

IMAGE = "example/dask:1"
# A VM has these commands and no others, so none can change this machine.
_COMMANDS = {
    "docker": f"""
        [ "$1" = run ] || exit 0
        echo "docker $*" >>"$VM/command-lines"
        shift
        while [ "$1" != {IMAGE} ]; do
            echo "$1" >>"$VM/flags"
            [ "$1" = -e ] && export "$2"
            [ "$1" = --env-file ] && while read -r line; do export "$line"; done <"$2"
            shift
        done
        shift
        echo "+ pip install $EXTRA_PIP_PACKAGES"  # As the entry point of Dask's image does.
        echo "+ exec $*"
        exec "$@"
    """,
    "shutdown": ': >"$VM/shut-down"',
    "python": f'exec env $IN_CONTAINER "{sys.executable}" "$@"',
    "python3": f'exec "{sys.executable}" -I -S "$@"',
}
_METADATA_VARIABLES = (
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "GCE_METADATA_HOST",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST",
)


class Vm:
    def __init__(self, folder, user_data, metadata, environ):
        assert metadata.startswith("http://127.0.0.1:")
        assert "apt-get" not in user_data, "pass bootstrap=False"
        self.folder, self.user_data = folder, user_data
        #: Whether its metadata says that it is being taken back.
        self.has_notice = False
        config = yaml.safe_load(user_data)
        self.files = {file["path"]: file for file in config["write_files"]}
        for path, file in self.files.items():
            self._write(path[1:], self._moved(file["content"]), int(file["permissions"], 8))
        for name, source in _COMMANDS.items():
            self._write(f"bin/{name}", f"#!/bin/sh\n{source}\n", 0o755)
        for name in ("nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-caps/nvidia-cap1"):
            (folder / "dev" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "dev" / name).symlink_to(os.devnull)
        for name in ("sh", "env", "sleep"):
            (folder / "bin" / name).symlink_to(shutil.which(name))
        kept = {k: v for k, v in os.environ.items() if k.startswith(("SSL_", "HOME", "LANG"))}
        self._environ = {**kept, "PATH": f"{folder}/bin", "VM": str(folder), **environ}
        self._environ |= {"TMPDIR": str(folder), **dict.fromkeys(_METADATA_VARIABLES, metadata)}
        self._run("\n".join(config["runcmd"]))

    def _moved(self, text):
        for path in ("/var/lib/", "/dev/nvidia"):
            text = text.replace(path, f"{self.folder}{path}")
        return text

    def _write(self, path, text, mode):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)
        (self.folder / path).chmod(mode)

    def _run(self, script):
        with (self.folder / "console").open("a") as console:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", self._moved(script)],
                env=self._environ,
                cwd=self.folder,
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
    def command_lines(self):
        """Docker's, and those of all that runs now."""
        lines = [(self.folder / "command-lines").read_text()]
        root = psutil.Process(self.process.pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                lines.append(" ".join(process.cmdline()))
        return "\n".join(lines)

    def file(self, name):
        """From its user data."""
        (found,) = [file for path, file in self.files.items() if path.endswith(f"/{name}")]
        return found["content"]

    @property
    def settings(self):
        """Those that its container was sent."""
        (path,) = self.folder.glob("var/lib/dask-rig/*/container/settings.json")
        return json.loads(path.read_text())

    @property
    def has_shut_down(self):
        return (self.folder / "shut-down").exists()

    def restart(self):
        self.power_off()
        self._run("/var/lib/cloud/scripts/per-boot/dask-rig")

    def power_off(self):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(self.process.pid)
                for process in (root, *root.children(recursive=True)):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
        self.process.wait(10)


class Vms(dict):
    """By name, those that have been ended included."""

    def __init__(self, folder):
        self.folder = folder
        #: Added to the environment of those that boot from now on.
        self.environ = {}
        self._booting = threading.Lock()

    def boot(self, name, user_data, metadata):
        with self._booting:
            self[name] = Vm(self.folder / f"vm-{len(self)}", user_data, metadata, self.environ)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for name, vm in self.items():
            vm.power_off()
            print(name, vm.console)
