"""Once imported, this process lacks what macOS or Windows lacks. Other libraries load first."""

import ctypes
import getpass
import mmap
import os
import signal
import socket
import subprocess  # noqa: F401
import sys
import sysconfig
import types

import asyncssh  # noqa: F401
import distributed.dashboard  # noqa: F401
import numpy  # noqa: F401

_UNIX_ONLY = {
    os: "fork register_at_fork sysconf sched_getaffinity sched_setaffinity killpg getuid setsid "
    "memfd_create pidfd_open getpgrp statvfs uname WNOHANG RTLD_NOLOAD posix_fadvise geteuid "
    "pread pwrite pipe2 waitid O_NONBLOCK O_CLOEXEC",
    signal: "SIGKILL SIGHUP SIGUSR1 SIGUSR2 SIGCHLD SIGALRM SIGSTOP SIGCONT pthread_sigmask "
    "SIGIO SIGPIPE SIGQUIT setitimer",
    socket: "SO_PEERCRED send_fds recv_fds",
    mmap: "MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
}
os.environ["USERNAME"] = getpass.getuser()  # Windows has this, for want of `pwd`.
# These chose their code for Linux as they loaded, and would have chosen other code there.
for name, library in list(sys.modules.items()):
    if name.partition(".")[0] in ("subprocess", "asyncssh"):
        for module in (os, signal):
            if vars(library).get(module.__name__) is module:
                setattr(library, module.__name__, types.SimpleNamespace(**vars(module)))
for module, names in _UNIX_ONLY.items():
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "grp", "termios", "cuda"]))
sysconfig.get_config_vars()  # They are in a module that is named after the platform.
sys.platform = "darwin"


def _no_library(name, *_, **__):
    raise OSError(f"there is no {name} here")


ctypes.CDLL = _no_library
