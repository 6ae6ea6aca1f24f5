"""Combinations of options that no machine could satisfy."""

from dask_rig.errors import OptionError
from dask_rig.options.declarations import Options

_EXCLUSIVE = [
    ("host", "interface"),
    ("listen_address", "host"),
    ("listen_address", "interface"),
    ("listen_address", "worker_port"),
    ("workers", "n_workers"),
    ("workers", "workers_per_gpu"),
    ("workers", "gpus_per_worker"),
    ("security", "tls_cert"),
]
_TLS_FILES = ("tls_ca_file", "tls_cert", "tls_key")


def refuse_conflicts(options: Options) -> None:
    def given(name: str) -> bool:
        return getattr(options, name) not in (None, "", (), False)

    for one, other in _EXCLUSIVE:
        if given(one) and given(other):
            raise OptionError(f"{one} and {other} cannot be used together; give only one")
    if (options.workers_per_gpu or 1) > 1 and (options.gpus_per_worker or 1) > 1:
        raise OptionError("workers_per_gpu and gpus_per_worker are opposites; give only one")
    if given("contact_address") and not given("listen_address"):
        raise OptionError("contact_address needs listen_address; give both")
    missing = [name for name in _TLS_FILES if not given(name)]
    if 0 < len(missing) < len(_TLS_FILES):
        raise OptionError(
            f"TLS needs all three of --tls-ca-file, --tls-cert and --tls-key; add "
            f"{' and '.join('--' + name.replace('_', '-') for name in missing)} "
            "(one file may hold both the certificate and the key)"
        )
    if not options.nanny:
        for name in ("lifetime_restart", "preload_nanny"):
            if given(name):
                raise OptionError(f"{name} needs a nanny; drop it, or drop --no-nanny")
    if options.start_timeout <= 0:
        raise OptionError("start_timeout must be more than 0")
