"""Child processes that try their best to outlive their worker."""

import os
import signal
import subprocess
import sys
import time

import psutil

from support.processes import wait_until

_HOLDS_THE_GPU = """
import signal, sys, time
from support.simulator import allocate, use_first_gpu
signal.signal(signal.SIGTERM, signal.SIG_IGN)
use_first_gpu(), allocate(2**20), print(flush=True), time.sleep(600)
"""


def start_stubborn_children(on_gpu=False):
    """The pids of this process and of each: deaf to SIGTERM, in a new session, or orphaned."""
    deaf = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
    pids = [os.getpid(), deaf.pid]
    readable, writable = os.pipe()
    if (middle := os.fork()) == 0:
        os.setsid()
        if (daemon := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        os.write(writable, str(daemon).encode())
        os._exit(0)
    os.waitpid(middle, 0)
    pids.append(int(os.read(readable, 20)))
    os.close(readable)
    os.close(writable)
    if on_gpu:
        holder = subprocess.Popen([sys.executable, "-c", _HOLDS_THE_GPU], stdout=subprocess.PIPE)
        holder.stdout.readline()
        pids.append(holder.pid)
    wait_until(lambda: psutil.Process(deaf.pid).name() == "sleep")
    return pids
