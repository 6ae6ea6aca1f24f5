"""The clouds' HTTP APIs on loopback, for their real SDKs. They keep to what the APIs document."""

import base64
import gzip
import json
import logging
import re
import threading
import time
import uuid

from werkzeug import Request, Response
from werkzeug.serving import make_server

TAG = "dask-rig-cluster"


def reply(body, status=200, **headers):
    return Response(json.dumps(body), status, headers, content_type="application/json")


class Cloud:
    """An API, and its VMs' metadata services."""

    def __init__(self, vms, tls=None):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.vms = vms
        #: Pairs of a type and whether it is spot, for which there is no capacity.
        self.sold_out = set()
        #: How many workers' VMs there is capacity for.
        self.room = 100
        #: Each such pair that was asked for, for a worker.
        self.asked = []
        self.boots = True
        #: The name and user data of each VM that was made.
        self.made = []
        #: The limit on requests that make VMs: a bucket of this size, refilled at this rate.
        self.rate_limit, self.throttled = None, 0
        self._full_at = 0.0
        #: How many requests that make a VM are to be carried out, and answered with an error.
        self.replies_to_lose = 0
        self._lock = threading.RLock()
        self._servers = [
            make_server("127.0.0.1", 0, self._application(handler), threaded=True, ssl_context=keys)
            for handler, keys in [(self.api, tls), (self._metadata, None)]
        ]
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._servers[0].port}"
        self.metadata_url = f"http://127.0.0.1:{self._servers[1].port}"
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()

    def _application(self, handler):
        @Request.application
        def application(request):
            with self._lock:
                return handler(request)

        return application

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def has_capacity(self, name, type, is_spot):
        if "-worker-" not in name:
            return True
        self.asked.append((type, is_spot))
        return (type, is_spot) not in self.sold_out and len(self.workers()) < self.room

    def is_throttled(self):
        if not self.rate_limit:
            return False
        (size, rate), now = self.rate_limit, time.monotonic()
        if self._full_at - now > (size - 1) / rate:
            self.throttled += 1
            return True
        self._full_at = max(now, self._full_at) + 1 / rate
        return False

    def loses_reply(self):
        self.replies_to_lose -= (is_lost := self.replies_to_lose > 0)
        return is_lost

    def workers(self):
        return [name for name in self.names() if "-worker-" in name]

    def boot(self, name, user_data):
        self.made.append((name, user_data))
        if self.boots:
            self.vms.boot(name, user_data, f"{self.metadata_url}/{name}")

    def power_off(self, name):
        if name in self.vms:
            self.vms[name].power_off()

    def is_off(self, name):
        return name in self.vms and self.vms[name].has_shut_down

    def console(self, name):
        return self.vms[name].console if name in self.vms else "never booted"

    def _metadata(self, request):
        _, name, path = request.path.split("/", 2)
        answer = self.metadata(name, path, request)
        return Response(status=404) if answer is None else Response(answer)


class Aws(Cloud):
    """moto, with addresses on loopback."""

    def __init__(self, vms):
        from moto.ec2.models import ec2_backends
        from moto.server import create_backend_app

        self._moto = create_backend_app("ec2")
        self.backend = ec2_backends["123456789012"]["us-east-1"]
        self._replies = {}
        super().__init__(vms)

    def instances(self):
        """Those that are charged for, by name."""
        with self._lock:
            found = {}
            for instance in self.backend.all_instances():
                name = {tag["key"]: tag["value"] for tag in instance.get_tags()}["Name"]
                if self.is_off(name) and instance.state == "running":
                    self.backend.terminate_instances([instance.id])
                if instance.state != "terminated":
                    found[name] = instance
            return found

    def names(self):
        return list(self.instances())

    def api(self, request):
        from werkzeug.test import Client

        data = request.get_data()
        form, names = request.form, {i.id: name for name, i in self.instances().items()}
        name = next((v for v in form.values() if re.fullmatch(r"dask-\w+-(sch|wor).*", v)), None)
        is_ours = form["Action"] == "RunInstances" and name
        if is_ours:
            assert form["InstanceInitiatedShutdownBehavior"] == "terminate"
            if self.is_throttled():
                return self._error(503, "RequestLimitExceeded", "Request limit exceeded.")
            if earlier := self._replies.get(form.get("ClientToken")):
                return Response(earlier)
            is_spot = form.get("InstanceMarketOptions.MarketType") == "spot"
            if not self.has_capacity(name, form["InstanceType"], is_spot):
                return self._error(500, "InsufficientInstanceCapacity", "sold out")
        if form["Action"] == "GetConsoleOutput":
            text = base64.b64encode(self.console(names.get(form["InstanceId"])).encode()).decode()
            return Response(f"<Response><output>{text}</output></Response>")
        done = Client(self._moto).post("/", data=data, headers=list(request.headers))
        if is_ours and done.status_code == 200:
            user_data = base64.b64decode(form["UserData"])
            assert len(user_data) <= 16384
            self.boot(name, gzip.decompress(user_data).decode())
        if form["Action"] == "TerminateInstances":
            self.power_off(names.get(form["InstanceId.1"]))
        text = re.sub(r"(<privateIpAddress>)[^<]*", r"\g<1>127.0.0.1", done.text)
        text = re.sub(r"(<ipAddress>)[^<]*", r"\1localhost", text)
        if is_ours and done.status_code == 200:
            self._replies[form.get("ClientToken", "")] = text
            if self.loses_reply():
                return self._error(500, "InternalError", "lost")
        return Response(text, done.status_code)

    def _error(self, status, code, message):
        error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return Response(f"<Response><Errors>{error}</Errors></Response>", status)

    def metadata(self, name, path, request):
        if (request.method, path) == ("PUT", "latest/api/token"):
            return request.headers["X-aws-ec2-metadata-token-ttl-seconds"] and name
        assert request.headers["X-aws-ec2-metadata-token"] == name
        if path == "latest/meta-data/spot/instance-action" and self.vms[name].has_notice:
            return json.dumps({"action": "terminate", "time": "2030-01-01T00:00:00Z"})
        return None


class Gcp(Cloud):
    def __init__(self, vms):
        from googleapiclient.discovery_cache import get_static_doc

        self._schemas = json.loads(get_static_doc("compute", "v1"))["schemas"]
        self.instances, self._operations, self._replies = {}, {}, {}
        #: How many operations that make a VM are to fail for a rate limit.
        self.operations_to_throttle = 0
        super().__init__(vms)

    def names(self):
        return list(self.instances)

    def check(self, value, schema):
        """Against Google's own description of the API."""
        schema = self._schemas[schema["$ref"]] if "$ref" in schema else schema
        kinds = {"object": dict, "array": list, "string": str, "boolean": bool, "integer": int}
        assert isinstance(value, kinds[schema["type"]]), (value, schema)
        assert value in schema.get("enum", [value])
        for key in value if "properties" in schema else ():
            self.check(value[key], schema["properties"][key])
        for item in value if "items" in schema else ():
            self.check(item, schema["items"])

    def add(self, body):
        (asked,) = body.get("networkInterfaces", [{}])
        addresses = [{**asked, "networkIP": "127.0.0.1", "accessConfigs": [{"natIP": "localhost"}]}]
        added = {"networkInterfaces": addresses, "creationTimestamp": "2030-01-01T00:00:00Z"}
        self.instances[body["name"]] = {**body, **added}

    def _shown(self, name):
        return {"status": "TERMINATED" if self.is_off(name) else "RUNNING", **self.instances[name]}

    def _operation(self, error=None):
        name = f"operation-{uuid.uuid4().hex}"
        self._operations[name] = {"error": {"errors": [error]}} if error else {}
        return reply({"name": name, "status": "RUNNING"})

    def api(self, request):
        if request.path == "/token":
            return reply({"access_token": "user", "expires_in": 3600})
        if (caller := request.authorization.token) != "user":
            scopes = self.instances[caller]["serviceAccounts"][0]["scopes"]
            if "https://www.googleapis.com/auth/compute" not in scopes:
                return reply({"error": {"message": "insufficient scopes"}}, 403)
        path = re.sub(r"^/projects/p/(zones/us-east1-c/)?", "", request.path).split("/")
        match request.method, path:
            case "POST", ["instances"]:
                if self.is_throttled():
                    return self._error(403, "rateLimitExceeded")
                if (id := request.args.get("requestId", object())) not in self._replies:
                    self._replies[id] = self._insert(request.json)
                return self._error(503, "backendError") if self.loses_reply() else self._replies[id]
            case "GET", ["machineTypes", type] if not type.endswith("-elsewhere"):
                return reply({"name": type})
            case "GET", ["operations", name]:
                return reply({"status": "DONE", **self._operations[name]})
            case "GET", ["instances"] | ["aggregated", "instances"]:
                # One to a page.
                first = int(request.args.get("pageToken", 0))
                items = [self._shown(name) for name in self.names()[first : first + 1]]
                items = items if len(path) == 1 else {"zones/us-east1-c": {"instances": items}}
                more = {"nextPageToken": str(first + 1)} if self.names()[first + 1 :] else {}
                return reply({"items": items, **more})
            case "GET", ["instances", name] if name in self.instances:
                return reply(self._shown(name))
            case "GET", ["instances", name, "serialPort"] if name in self.instances:
                return reply({"contents": self.console(name)})
            case "DELETE", ["instances", name] if name in self.instances:
                del self.instances[name]
                self.power_off(name)
                return self._operation()
        return reply({"error": {"message": "not found"}}, 404)

    def _error(self, status, reason):
        return reply({"error": {"message": reason, "errors": [{"reason": reason}]}}, status)

    def _is_invalid(self, body, type, is_spot):
        series, disk = type.partition("-")[0], body["disks"][0]["initializeParams"]
        # With none named, the first two generations get pd-standard, and others one that suits.
        kind = disk.get("diskType", "pd-standard" if series[1] in "12" else "").rpartition("/")[2]
        migrates = body["scheduling"]["onHostMaintenance"] == "MIGRATE"
        return (
            type.endswith("-elsewhere")
            or (kind == "pd-standard" and (series == "g2" or series[1] not in "12"))
            or (kind.startswith("pd-") and series[1] == "4")
            or (series == "e2" and not migrates and not is_spot)
        )

    def _insert(self, body):
        self.check(body, {"$ref": "Instance"})
        type = body["machineType"].rpartition("/")[2]
        is_spot = body["scheduling"].get("provisioningModel") == "SPOT"
        if self._is_invalid(body, type, is_spot):
            return self._error(400, "invalid")
        if body["name"] in self.instances:
            return self._error(409, "alreadyExists")
        if self.operations_to_throttle:
            self.operations_to_throttle -= 1
            return self._operation({"code": "RESOURCE_OPERATION_RATE_EXCEEDED"})
        if body["disks"][0]["initializeParams"]["sourceImage"].endswith("/missing"):
            return self._operation({"code": "RESOURCE_NOT_FOUND", "message": "no such image"})
        if not self.has_capacity(body["name"], type, is_spot):
            return self._operation({"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "sold out"})
        self.add(body)
        metadata = {item["key"]: item["value"] for item in body["metadata"]["items"]}
        self.boot(body["name"], metadata["user-data"])
        return self._operation()

    def metadata(self, name, path, request):
        assert request.headers["Metadata-Flavor"] == "Google"
        return {
            "preempted": str(self.vms[name].has_notice).upper(),
            "service-accounts/default/token": json.dumps({"access_token": name}),
        }.get(path.removeprefix("computeMetadata/v1/instance/"))


class Azure(Cloud):
    GROUP = "/subscriptions/s/resourceGroups/g/providers"
    VMS = f"{GROUP}/Microsoft.Compute/virtualMachines"

    def __init__(self, vms, tls):
        #: By id.
        self.resources = {}
        self.subnet = {"defaultOutboundAccess": False}
        self.may_assign_roles = True
        #: What the one role of any identity that the user names allows.
        self.actions = []
        self._rights, self._reserved = set(), set()
        super().__init__(vms, tls)

    def names(self):
        """Of anything that is left, be it only a disk or an address."""
        return list(dict.fromkeys(each["name"] for each in list(self.resources.values())))

    def check(self, value, model):
        """The SDK sends any field as it is, so they are checked against its models."""
        from azure.mgmt.compute import models as compute
        from azure.mgmt.network import models as network

        def walk(own, typed):
            if hasattr(typed, "_attr_to_rest_field"):
                names = {f._rest_name: name for name, f in typed._attr_to_rest_field.items()}
                for key in own:
                    walk(own[key], getattr(typed, names[key]))
            elif isinstance(typed, list):
                for pair in zip(own, typed, strict=True):
                    walk(*pair)

        walk(value, (getattr(compute, model, None) or getattr(network, model))(value))

    def add(self, id, body):
        self.resources[id] = {"id": id, "name": id.rpartition("/")[2], **body}
        return self.resources[id]

    def _error(self, status, code, **headers):
        return reply({"error": {"code": code, "message": "refused"}}, status, **headers)

    def api(self, request):
        id, method = request.path, request.method
        kind, name = id.split("/")[-2:]
        caller = request.authorization.token
        if caller != "user" and (caller, id) not in self._rights:
            return self._error(403, "AuthorizationFailed")
        subnet = {"id": f"{self.GROUP}/x/virtualNetworks/v/subnets/first", "name": "first"}
        if name == "subnets":
            return reply({"value": [{**subnet, "properties": self.subnet}]})
        if kind == "subnets":
            return reply({**subnet, "properties": self.subnet})
        if kind == "networkSecurityGroups":
            return reply({"id": id})
        if name == "roleAssignments":
            return reply({"value": [{"properties": {"roleDefinitionId": "/roleDefinitions/r"}}]})
        if kind == "roleDefinitions":
            return reply({"properties": {"permissions": [{"actions": self.actions}]}})
        if kind == "roleAssignments":
            if not self.may_assign_roles:
                return self._error(403, "AuthorizationFailed")
            scope = id.partition("/providers/Microsoft.Authorization")[0]
            self._rights.add((request.json["properties"]["principalId"], scope))
            return reply({}, 201)
        if kind == "operations":
            failed = {"status": "Failed", "error": {"code": name, "message": "sold out"}}
            return reply({"status": "Succeeded"} if name == "done" else failed)
        if name in ("virtualMachines", "networkInterfaces", "publicIPAddresses"):
            return reply({"value": [r for at, r in self.resources.items() if f"/{name}/" in at]})
        if method == "PUT" and kind == "virtualMachines":
            if self.is_throttled():
                return self._error(429, "OperationNotAllowed", **{"Retry-After": "1"})
            if id in self.resources:
                return reply(self.resources[id])
            made = self._put(id, kind, name, request.json)
            return self._error(500, "InternalServerError") if self.loses_reply() else made
        if method == "PUT":
            return self._put(id, kind, name, request.json)
        if method == "DELETE" and kind == "networkInterfaces" and name in self._reserved:
            self._reserved.remove(name)
            return self._error(400, "NicReservedForAnotherVm")
        if method == "DELETE":
            return self._delete(id)
        if id in self.resources:
            return reply(self.resources[id])
        if id.rpartition("/")[0] not in self.resources:
            return self._error(404, "ResourceNotFound")
        if name == "instanceView":
            state = "stopped" if self.is_off(kind) else "running"
            return reply({"statuses": [{"code": f"PowerState/{state}"}]})
        return reply({"serialConsoleLogBlobUri": f"{self.metadata_url}/{kind}/console"})

    def _put(self, id, kind, name, body):
        models = {"publicIPAddresses": "PublicIPAddress", "networkInterfaces": "NetworkInterface"}
        self.check(body, models.get(kind, "VirtualMachine"))
        properties, outcome = self.add(id, body)["properties"], "done"
        if kind == "publicIPAddresses":
            properties["ipAddress"] = "localhost"
        elif kind == "networkInterfaces":
            properties["ipConfigurations"][0]["properties"]["privateIPAddress"] = "127.0.0.1"
        else:
            identity = body.get("identity", {})
            for each in identity.get("userAssignedIdentities", {}).values() or [identity]:
                each["principalId"] = name
            # One that cannot be allocated is kept all the same, as a VM that has failed.
            size = properties["hardwareProfile"]["vmSize"]
            if self.has_capacity(name, size, properties.get("priority") == "Spot"):
                disk = properties["storageProfile"]["osDisk"]["name"]
                self.add(f"{self.GROUP}/Microsoft.Compute/disks/{disk}", {})
                self.boot(name, base64.b64decode(properties["osProfile"]["customData"]).decode())
            else:
                outcome = "AllocationFailed"
                self._reserved.add(name)
        operation = {"Azure-AsyncOperation": f"{self.url}/operations/{outcome}"}
        return reply(self.resources[id], 201, **operation)

    def _delete(self, id):
        if any(f'"{id}"' in json.dumps(r) for at, r in self.resources.items() if at != id):
            return self._error(400, "InUse")
        gone = self.resources.pop(id, {})
        properties = gone.get("properties", {})
        parts = [*properties.get("networkProfile", {}).get("networkInterfaces", ())]
        for each in properties.get("ipConfigurations", ()):
            parts += filter(None, [each["properties"].get("publicIPAddress")])
        if disk := properties.get("storageProfile", {}).get("osDisk"):
            disks = f"{self.GROUP}/Microsoft.Compute/disks"
            parts.append({"id": f"{disks}/{disk['name']}", "properties": disk})
            self.power_off(gone["name"])
        for part in parts:
            if part.get("properties", {}).get("deleteOption") == "Delete":
                self._delete(part["id"])
        return Response(status=204)

    def metadata(self, name, path, request):
        if name == "client":
            return json.dumps({"access_token": "user", "expires_on": int(time.time()) + 7200})
        if path == "console":
            return self.console(name)
        assert request.headers["Metadata"] == "true"
        leaving = [other for other, vm in list(self.vms.items()) if vm.has_notice]
        events = [{"EventType": "Preempt", "Resources": [other]} for other in leaving]
        return {
            "metadata/scheduledevents": json.dumps({"Events": events}),
            "metadata/instance/compute/name": name,
            "metadata/identity/oauth2/token": json.dumps({"access_token": name}),
        }.get(path)
