"""The script's own modules on SSH hosts that do not have its disk."""

import socket
import sys
from pathlib import Path

from support.processes import RIG

SCRIPT = """
    import os, sys
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "lib"))
    import helper
    from dask_rig import gang
    from distributed import Client

    def late():
        import myproj.model
        top = os.path.dirname(os.path.dirname(myproj.__file__))
        sent = [name for _, _, names in os.walk(top) for name in names if ".pyc" not in name]
        return myproj.model.ANSWER, sorted(sent)

    def private():
        import myproj.local

    with Client() as client:
        assert client.submit(helper.double, 2).result() == 4
        client.restart()  # These are workers that join later.
        print("task", client.submit(late).result())
        print("rank", gang.run(client, late))
        print("in a task:", client.submit(private).exception())
        try:
            gang.run(client, private)
        except gang.GangError as error:
            print("in a rank:", str(error).splitlines()[0])
        import myproj.local
        print("in the scheduler:", client.submit(myproj.local.f).exception().__cause__)
"""


def test_modules_reach_the_scheduler_workers_and_ranks(sshd, commands, tmp_path):
    for folder in ("project/jobs", "project/lib/myproj", "project/.git"):
        (tmp_path / folder).mkdir(parents=True)
    script = commands.write("project/jobs/main.py", SCRIPT)
    commands.write("project/jobs/helper.py", "def double(x): return 2 * x")
    commands.write("project/.gitignore", "local.py")
    commands.write("project/lib/myproj/model.py", "ANSWER = 42")
    for name in ("__init__.py", "local.py", ".env", "key.pem"):
        commands.write(f"project/lib/myproj/{name}", "def f(): pass")
    # The host has an older checkout at the same path.
    project, python = tmp_path / "project", Path(sshd.python("a"))
    hide = f"mount -t tmpfs none {project} && mkdir {project}/jobs && cd {project}/jobs"
    hide += ' && touch -d yesterday helper.py . && cd / && exec "$@"'
    python.write_text(python.read_text().replace("exec ", f"exec unshare -m sh -c '{hide}' - "))
    flags = ["--hosts", "a", "--ssh-config", sshd.config("a"), "--remote-python", python]
    process = commands.start(*RIG, "run", *flags, "--nworkers", 1, script)
    assert process.wait(120) == 0, process.output
    found = (42, ["__init__.py", "model.py"])
    assert f"task {found}\nrank {[found]}\n" in process.output
    missing = f"No module named 'myproj.local' on the host {socket.gethostname()}, whose Python is "
    for place in ("a task", "a rank", "the scheduler"):
        (line,) = [line for line in process.output.splitlines() if line.startswith(f"in {place}:")]
        assert missing + sys.executable in line
