"""Giving an Azure VM the right to delete itself."""

import contextlib
import fnmatch
import urllib.parse
import urllib.request
import uuid
from typing import Any

from azure.core.exceptions import HttpResponseError
from azure.core.rest import HttpRequest

from dask_rig.cloud.azure_specs import AzureSettings
from dask_rig.cloud.provider import (
    VmSpec,
    wait_for,
)
from dask_rig.errors import LaunchError

_ROLES, _ROLES_VERSION = "providers/Microsoft.Authorization", "api-version=2022-04-01"
_DELETE_VM = "microsoft.compute/virtualmachines/delete"
_VM_CONTRIBUTOR = "9980e02c-c2be-4d73-94e8-173b1dc7cf3c"


def error_code(error: HttpResponseError) -> str | None:
    return error.error.code if error.error else None


class DeletionRights:
    def __init__(self, compute: Any, endpoint: str, subscription: str, group: str | None) -> None:
        self._compute, self._endpoint = compute, endpoint
        self._subscription, self._group = subscription, group

    def grant(self, spec: VmSpec[AzureSettings], vm: str, creating: Any) -> None:
        """The right is over this VM alone, whose URL is `vm`."""
        users = spec.settings.user_identity

        def principal_id() -> str | None:
            is_made = creating.done()
            identity = self._compute.virtual_machines.get(self._group, spec.name).identity
            if users:
                listed = (identity.user_assigned_identities or {}).items()
                identity = next((own for id, own in listed if id.lower() == users.lower()), None)
            return (identity and identity.principal_id) or ("" if is_made else None)

        principal = wait_for(principal_id, "getting an identity")
        if users and not principal:
            return
        role = f"/subscriptions/{self._subscription}/{_ROLES}/roleDefinitions/{_VM_CONTRIBUTOR}"
        grant = {
            "roleDefinitionId": role,
            "principalId": principal,
            "principalType": "ServicePrincipal",
        }
        url = f"{vm}/{_ROLES}/roleAssignments/{uuid.uuid4()}?{_ROLES_VERSION}"
        try:
            self._request("PUT", url, json={"properties": grant})
        except HttpResponseError as error:
            if error_code(error) == "RoleAssignmentExists" or (
                users and self._may_delete(principal, vm)
            ):
                return
            why = error_code(error) or error.reason
            raise LaunchError(
                f"a VM was refused the right to delete itself ({why}), so "
                "it would be charged for in full if this program were killed; get the right to "
                "assign roles, name an identity that may delete VMs in extra_vm_options, or "
                "accept that with self_delete=False"
            ) from error

    def _may_delete(self, principal: str, vm: str) -> bool:
        """The user named this identity, and is believed if its roles cannot be read."""

        def matches(patterns: list[str] | None) -> bool:
            return any(fnmatch.fnmatchcase(_DELETE_VM, each.lower()) for each in patterns or ())

        wanted = urllib.parse.quote(f"atScope() and assignedTo('{principal}')")
        url = f"{vm}/{_ROLES}/roleAssignments?{_ROLES_VERSION}&$filter={wanted}"
        with contextlib.suppress(HttpResponseError):
            for assignment in self._request("GET", url).json()["value"]:
                role = assignment["properties"]["roleDefinitionId"]
                found = self._request("GET", f"{self._endpoint}{role}?{_ROLES_VERSION}").json()
                for rights in found["properties"]["permissions"]:
                    if matches(rights.get("actions")) and not matches(rights.get("notActions")):
                        return True
            return False
        return True

    def _request(self, method: str, url: str, **body: Any) -> Any:
        reply = self._compute.send_request(HttpRequest(method, url, **body))
        reply.raise_for_status()
        return reply
