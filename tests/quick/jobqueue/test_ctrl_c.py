"""dask-jobqueue sets a handler for SIGINT when it is imported."""

import signal
import subprocess
import sys


def test_ctrl_c_does_not_look_like_success():
    source = """if True:
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import dask_rig.jobqueue
        signal.raise_signal(signal.SIGINT)
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=60)
    assert done.returncode == -signal.SIGINT and b"KeyboardInterrupt" in done.stderr
