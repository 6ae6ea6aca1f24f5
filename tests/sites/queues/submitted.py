"""A user's shell on a login node, with a project to submit."""

import json
import subprocess
import textwrap

from support.processes import wait_until

# It runs until the test lets it end.
SCRIPT = """
    import os, sys, time
    import myproj
    from distributed import Client

    client = Client()
    print("found", *client.submit(myproj.describe).result(), sys.argv[1:], flush=True)
    while not os.path.exists("go"):
        time.sleep(0.1)
    client.submit(myproj.divide, int(open("go").read())).result()
"""
PACKAGE = """
    import os
    def describe(): return "as-submitted", os.environ["TOKEN"]
    def divide(by): return 1 / by
"""
CLUSTER = {"version": 1, "host": "127.0.0.1", "poll_interval": 1, "cores": 1, "memory": "1GB"}


class Login:
    def __init__(self, folder, python, environ, listing, user=(), **cluster):
        """`listing` is a command that prints the queue's jobs, and `user` goes before commands."""
        self.folder, self._python, self._listing, self._user = folder, python, listing, user
        self.runs = folder / "my runs"
        self.environ = {**environ, "DASK_RIG_RUNS": str(self.runs), "TOKEN": "a 'b' $c"}
        (folder / "project/myproj").mkdir(parents=True)
        self.write("project/script.py", SCRIPT)
        self.write("project/myproj/__init__.py", PACKAGE)
        self.write("cluster.yaml", json.dumps({**CLUSTER, **cluster}))

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def shell(self, *command, status=0):
        done = subprocess.run(
            [*self._user, *map(str, command)],
            cwd=self.folder,
            env=self.environ,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    def rig(self, *arguments, status=0):
        return self.shell(self._python, "-m", "dask_rig", *arguments, status=status)

    def submit(self, name, *flags, script=("project/script.py",), status=0):
        flags = ["--name", name, "--cluster", "cluster.yaml", *flags]
        return self.rig("submit", *flags, *script, status=status)

    def output(self, name):
        return (self.runs / name / "output.log").read_text()

    def record(self, name, record):
        """Once it exists. No command is used, since those clear up too."""
        path = self.runs / name / f"{record}.json"
        wait_until(path.exists, 450, lambda: self.output(name))
        return json.loads(path.read_text())

    def wait_started(self, name, times=1):
        """Returns the attempt, once its script has had an answer from a worker."""
        found = "found as-submitted a 'b' $c"
        wait_until(lambda: self.output(name).count(found) == times, 90, lambda: self.output(name))
        return self.record(name, f"attempt-{times}")

    def jobs(self):
        return self.shell(*self._listing).strip().splitlines()

    def wait_ended(self, name):
        """Returns the outcome, once no job and no key is left."""
        outcome = self.record(name, "outcome")
        wait_until(lambda: not self.jobs(), 60, self.jobs)
        assert not (self.runs / name / "private").exists()
        kept = [path for path in (self.runs / name).rglob("*") if path.is_file()]
        assert not [path for path in kept if b"PRIVATE KEY" in path.read_bytes()]
        return outcome
