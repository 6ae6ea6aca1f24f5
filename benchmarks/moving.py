"""One large array between the workers of a host, beside LocalCluster, Ray and a plain copy."""

import tempfile

from harness import (
    contender,
    medians,
    parse_arguments,
    print_table,
    private_environment,
    python_for,
)

UNITS = {"speed": "GB/s", "copies": "", "time": "s"}


def main(home):
    arguments = parse_arguments(__doc__)
    env = {**private_environment(home), "CUDA_VISIBLE_DEVICES": ""}

    def case(tool, work):
        details = {"tool": tool, "work": work}
        return contender("moving_case.py", python_for(tool, arguments), details, env)

    tools = "LocalCluster", "Ray", "dask-rig"
    sections = {
        "256 MiB from one worker to another": ("send", [*tools, "a plain copy"]),
        "256 MiB broadcast to 8 workers, which each read it": ("broadcast", tools),
    }
    for title, (work, names) in sections.items():
        contenders = {name: case(name, work) for name in names}
        print_table(title, medians(contenders, arguments.repeat, warm_up=False), UNITS, ["speed"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
