"""TLS: what the options say, throw-away keys, and keys as files that only the user can read."""

import copy
import os
import re
from pathlib import Path
from typing import Any

from distributed import Security

from dask_rig.errors import OptionError
from dask_rig.network import certificates, secret_paths
from dask_rig.options import Options

TLS_ROLES = ("client", "scheduler", "worker")
_FIELDS = ("tls_ca_file", *(f"tls_{r}_{k}" for r in TLS_ROLES for k in ("cert", "key")))


def security_of(options: Options) -> Security:
    if options.tls_cert:
        files = {"cert": options.tls_cert, "key": options.tls_key}
        keys = {f"tls_{role}_{kind}": file for role in TLS_ROLES for kind, file in files.items()}
        security = Security(tls_ca_file=options.tls_ca_file, **keys)
    elif options.security is True:
        security = Security.temporary()
    elif isinstance(options.security, dict):
        security = Security(**options.security)
    else:
        security = options.security or Security()
    if not isinstance(security, Security):
        raise OptionError("security must be a distributed.Security, a dict or True")
    try:
        security.get_connection_args("worker")
    except OSError as error:
        raise OptionError(f"the TLS files cannot be used: {error}; check them") from error
    return security


def connection_args(security: Security, options: Options, role: str = "worker") -> dict[str, Any]:
    arguments: dict[str, Any] = security.get_connection_args(role)
    if options.scheduler_sni:
        arguments["server_hostname"] = options.scheduler_sni
    return arguments


def security_across_hosts(options: Options) -> Security:
    """Throw-away keys, unless the options or Dask's config say otherwise."""
    if options.security is not True and is_chosen(options):
        return security_of(options)
    return Security(require_encryption=True, **certificates.issue(TLS_ROLES))


def is_chosen(options: Options) -> bool:
    """Whether the options or Dask's config give keys, or say that there are to be none."""
    said = options.security is not None or not (options.protocol or "tls").startswith("tls")
    return said or _has_keys(security_of(options))


def _has_keys(security: Security) -> bool:
    return bool(security.get_tls_config_for_role("worker")["cert"])


def protocol_of(options: Options, security: Security) -> str:
    has_keys = options.security is not False and _has_keys(security)
    return (options.protocol or ("tls" if has_keys else "tcp")).removesuffix("://")


def as_text(security: Security, role: str | None = None) -> dict[str, Any]:
    """Arguments for an equal Security on a host that has none of our files.

    With `role`, only that role's key goes. It stands for the others, as a task may open a client.
    """
    fields = {
        name: getattr(security, re.sub("|".join(TLS_ROLES), role, name) if role else name)
        for name in _FIELDS
    }
    return {
        "require_encryption": security.require_encryption,
        "tls_ciphers": security.get_tls_config_for_role("worker")["ciphers"],
        **{k: v if not v or "\n" in v else Path(v).read_text() for k, v in fields.items()},
    }


def shared_folder(given: str | None) -> Path:
    """Where other hosts can be expected to find a file."""
    return Path(os.path.expandvars(given or "~/.cache/dask-rig")).expanduser().absolute()


class KeyFiles:
    """`security`, with any keys that were in memory moved to a folder that only we can read."""

    def __init__(self, security: Security, parent: Path | None, fix: str = "set TMPDIR") -> None:
        self.security = copy.copy(security)
        self._parent, self._fix = parent, fix
        self._folder: secret_paths.Watched | None = None
        for name in _FIELDS:
            if "\n" in (key := getattr(security, name) or ""):
                setattr(self.security, name, self.write(f"{name}.pem", key))

    def write(self, name: str, secret: str) -> str:
        """Adds a file to the folder, and returns its path."""
        try:
            self._folder = self._folder or secret_paths.private_folder(self._parent)
            path = self._folder.path / name
            path.touch(0o600)
            path.write_text(secret)
        except OSError as error:
            self.remove()
            raise OptionError(
                f"cannot write the private file {name}: {error}; {self._fix}"
            ) from None
        return str(path)

    def remove(self) -> None:
        if self._folder is not None:
            self._folder.remove()
