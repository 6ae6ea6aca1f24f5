"""Finding and ending what clusters have left in an account."""

import importlib
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.config

from dask_rig.cloud import vms
from dask_rig.cloud.provider import ListedVm, Provider
from dask_rig.errors import LaunchError, OptionError, RigError, missing_extra

# For each cloud, the words that say where to look, and the config that may hold each.
_PLACES = {
    "aws": {"region": "ec2.region"},
    "gcp": {"project": "gcp.projectid"},
    "azure": {"subscription": "azure.subscription_id", "resource_group": "azure.resource_group"},
}
_AT_ONCE = 32

Found = tuple[Provider[Any], ListedVm]


def find(clouds: Collection[str], where: Mapping[str, str | None]) -> list[Found]:
    """In the clouds that are named or given a place; failing that, in those that are configured."""
    named = [c for c, words in _PLACES.items() if c in clouds or any(map(where.get, words))]
    if not (chosen := named or list(filter(_is_configured, _PLACES))):
        raise OptionError("no cloud is configured; give --region, --project or --subscription")
    found: list[Found] = []
    for cloud in chosen:
        try:
            module = importlib.import_module(f"dask_rig.cloud.{cloud}")
        except ImportError:
            package = f"dask-cloudprovider[{cloud}]"
            raise OptionError(str(missing_extra(f"looking in {cloud}", package, cloud))) from None
        try:
            provider = module.provider_at(**{word: where.get(word) for word in _PLACES[cloud]})
            found += ((provider, listed) for listed in sorted(provider.tagged()))
        except RigError:
            raise
        except Exception as error:
            raise LaunchError(f"{cloud} could not be asked: {error}; check your login") from error
    return found


def _is_configured(cloud: str) -> bool:
    if cloud == "aws" and os.environ.get("AWS_DEFAULT_REGION"):
        return True
    return any(dask.config.get(f"cloudprovider.{key}", None) for key in _PLACES[cloud].values())


def end(found: Sequence[Found]) -> list[BaseException | None]:
    """What went wrong with each. One that fails does not spare the others."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        endings = [pool.submit(vms.destroy, at, each.name, each.place) for at, each in found]
    return [ending.exception() for ending in endings]
