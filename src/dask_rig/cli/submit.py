"""`dask-rig submit`."""

import asyncio
from pathlib import Path
from typing import Any

import click

from dask_rig.cli.command import RigCommand
from dask_rig.cli.flags import given_flags
from dask_rig.cli.reporting import plain_reports
from dask_rig.detached import cluster_file
from dask_rig.detached.settings import SCHEDULERS, settings_from
from dask_rig.errors import OptionError
from dask_rig.runs.folder import name_from

_MOST_RESUBMISSIONS = 100
_DESCRIBING = {"--cluster", "--cores"}


def _pairs(flag: str, given: tuple[str, ...]) -> dict[str, Any]:
    pairs = [text.partition("=") for text in given]
    if not all(name and value for name, _, value in pairs):
        raise OptionError(f"{flag} takes KEYWORD=VALUE, as in {flag} memory=16GB")
    return {name: cluster_file.parse(value, f"{flag} {name}") for name, _, value in pairs}


@click.command(name="submit", cls=RigCommand, context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--name", help="What the other commands call the run. Default: the script's name.")
@click.option("--cluster", metavar="FILE", help="A YAML file that describes the cluster.")
@click.option(
    "--resubmit",
    metavar="N",
    type=click.IntRange(0, _MOST_RESUBMISSIONS),
    default=0,
    help="Run the script again, up to N times, if its job is pre-empted or reaches its walltime.",
)
@click.option("--scheduler", metavar="KIND", help=f"{', '.join(SCHEDULERS)}. Default: this host's.")
@click.option("--queue", help="The queue, or partition.")
@click.option("--account", help="The account to charge.")
@click.option("--walltime", metavar="TIME", help="For each job, as the queue writes it: 8:00:00.")
@click.option("--cores", type=int, help="For each job of workers.")
@click.option("--memory", metavar="SIZE", help="For each job of workers, as in 64GB.")
@click.option("--gpus-per-job", type=int, help="For each job of workers.")
@click.option("--min-jobs", type=int, help="Jobs of workers to keep, even idle. Default: 1.")
@click.option("--max-jobs", type=int, help="The most jobs of workers at once. Default: 1.")
@click.option("--interface", help="The network for the scheduler and workers, as in ib0.")
@click.option(
    "--prologue",
    "job_script_prologue",
    metavar="COMMAND",
    multiple=True,
    help="Run first in every job: `module load X`.",
)
@click.option(
    "--set", "others", metavar="KEYWORD=VALUE", multiple=True, help="Any keyword of the cluster."
)
@click.option(
    "--driver",
    metavar="KEYWORD=VALUE",
    multiple=True,
    help="For the job that runs the script. Default: cores=2, memory=8GB.",
)
def main(
    script: str,
    arguments: tuple[str, ...],
    name: str | None,
    cluster: str | None,
    resubmit: int,
    others: tuple[str, ...],
    driver: tuple[str, ...],
    **flags: Any,
) -> None:
    """Queue a Python script with a cluster of its own, and return at once.

    In the script, Client() finds the cluster. Options come before SCRIPT, and what
    follows goes to the script. Flags replace what the cluster file says.
    """
    with plain_reports():
        is_bare = not (cluster or others or given_flags(flags))
        if is_bare and (late := {word.partition("=")[0] for word in arguments} & _DESCRIBING):
            raise OptionError(f"{min(late)} would go to the script; put it before {script}")
        described = {} if cluster is None else cluster_file.read_cluster_file(cluster)
        given = _pairs("--set", others) | given_flags(flags)
        if "job_script_prologue" in given_flags(flags):
            given["job_script_prologue"] = list(flags["job_script_prologue"])
        settings = settings_from(described, given, _pairs("--driver", driver))
        try:
            from dask_rig.detached.submit import submit
        except ImportError as error:
            raise OptionError(str(error)) from None
        name = name_from(Path(script).stem) if name is None else name
        run, settings = asyncio.run(submit(name, [script, *arguments], settings, resubmit))
        job, walltime = run.submission(1), settings.driver.get("walltime")
    limit = f", with a walltime of {walltime}" if walltime else ""
    click.echo(f"Submitted {name} as job {job and job.job_id}{limit}.")
    click.echo(
        f"  dask-rig status {name}\n  dask-rig logs {name} --follow\n  dask-rig cancel {name}"
    )
