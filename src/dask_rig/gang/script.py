"""Running a whole torchrun script as a gang's function."""

import runpy
import sys
from collections.abc import Sequence


def run_script(path: str, arguments: Sequence[str]) -> None:
    sys.argv[:] = [path, *arguments]
    runpy.run_path(path, run_name="__main__")
