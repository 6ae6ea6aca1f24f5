"""`dask-rig run`."""

import os
import signal
import sys
from typing import Any

import click

from dask_rig.cli.flags import given_flags, worker_flags
from dask_rig.cli.reporting import logger, plain_reports
from dask_rig.launch import prestart
from dask_rig.launch.script_guard import run_guarded, shell_status
from dask_rig.options import Options


@click.command(name="run", context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@worker_flags(without=("name", "dashboard", "dashboard_address", "dashboard_prefix"))
@click.option(
    "--dashboard", is_flag=True, help="Serve Dask's dashboard, which takes longer to start."
)
@click.option("--no-dashboard", is_flag=True, hidden=True, expose_value=False)
@click.option("--dashboard-address", metavar="ADDRESS", help="Serve the dashboard at this address.")
@click.option(
    "--gang", is_flag=True, help="Run a torchrun script: once per GPU, or per CPU worker."
)
def main(
    script: str,
    arguments: tuple[str, ...],
    gang: bool,
    dashboard: bool,
    dashboard_address: str | None,
    **flags: Any,
) -> None:
    """Run a Python script on a cluster that lasts as long as it does.

    In the script, Client() finds the cluster. Options come before SCRIPT, and what
    follows goes to the script. The exit status is the script's.
    """
    options = given_flags(flags)
    if dashboard_address or not dashboard:
        options["dashboard_address"] = dashboard_address
    # As under `python SCRIPT`, so that workers can import the modules beside it.
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda got, _: sys.exit(128 + got))
    with plain_reports():
        prestart.start_spare()
        from dask_rig.deploy.local import LocalRigCluster

        with LocalRigCluster(**options) as cluster:
            if not cluster.workers:
                raise click.UsageError("that leaves no workers; give --nworkers a positive number")
            if dashboard or dashboard_address:
                logger.info("the dashboard is at %s", cluster.dashboard_link)
            if gang:
                sys.exit(_run_as_gang(cluster, os.path.abspath(script), arguments))
            environ = {**os.environ, **_client_environ(cluster.scheduler_address, cluster.options)}
            status = run_guarded([sys.executable, os.path.abspath(script), *arguments], environ)
    sys.exit(status)


def _run_as_gang(cluster: Any, script: str, arguments: tuple[str, ...]) -> int:
    from distributed import Client

    import dask_rig.gang as gang
    from dask_rig.gang.script import run_script

    with Client(cluster) as client:
        try:
            gang.run(client, run_script, script, arguments)
        except gang.GangError as error:
            click.echo(f"Error: {error}", err=True)
            return shell_status(error.exit_code or 1)
    return 0


def _client_environ(address: str, options: Options) -> dict[str, str]:
    import dask.config

    # The preload lets the script scatter device arrays.
    preloads = [*dask.config.get("distributed.client.preload"), "dask_rig.store"]
    environ = {"DASK_SCHEDULER_ADDRESS": address}
    if not dask.config.get("distributed.client.preload-argv"):
        environ["DASK_DISTRIBUTED__CLIENT__PRELOAD"] = repr(preloads)
    if options.tls_ca_file and options.tls_cert and options.tls_key:
        environ["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"] = options.tls_ca_file
        environ["DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT"] = options.tls_cert
        environ["DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY"] = options.tls_key
    return environ
