"""Cloud clusters, through the providers' real SDKs. Each VM runs its real user data."""

import asyncio
import copy
import dataclasses
import importlib
import inspect
import json
import logging
import multiprocessing
import os
import re
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask.config
import distributed
import pytest
from click.testing import CliRunner
from distributed import Client, get_client
from stand_ins import TAG
from support.clusters import events, on_each, workers
from support.labs import simulated_host
from support.leaks import assert_hidden
from support.processes import wait_until

import dask_rig
from dask_rig import LaunchError, OptionError, cli, gang, here
from dask_rig.cloud import GCPCluster, boot, bundle, host, user_data
from dask_rig.cloud.aws import Ec2Settings
from dask_rig.cloud.delivery import Sender
from dask_rig.cloud.provider import UnavailableError

AWKWARD = "a b'c\"d$HOME;`x`: é #"
SECRET = "hush-4e1d"
WITH_SECRETS = {
    "env": {"OWN": f"{SECRET}-env"},
    "config": {"mine.own": f"{SECRET}-config"},
    "env_vars": {
        "ONE_LINE": f"{SECRET}-one",
        "TWO_LINES": f"{SECRET}\ntwo",
        "EXTRA_PIP_PACKAGES": f"git+https://me:{SECRET}@example.com/x",
    },
    "extra_bootstrap": [f"export LOGGED_IN={SECRET}-login"],
}


def rig(*arguments, **settings):
    return CliRunner().invoke(cli.main, ["cloud", *arguments], **settings)


def listed(cloud):
    return json.loads(rig("list", "--json", *cloud.flags).stdout)["vms"]


def scatter_to_each(client):
    held = [client.scatter(name, workers=[name]) for name in workers(client)]
    return held, client.gather(held)


def as_a_laptop(cloud):
    """The head of a script. The SDK is loaded first, since it has its own way on each system."""
    return f"import dask_cloudprovider.{cloud.name}, support.as_a_laptop"


def assert_secrets_arrive_and_show_nowhere(cluster, client, vms, printed):
    def found():
        names = ("ONE_LINE", "TWO_LINES", "LOGGED_IN")
        return [*map(os.environ.get, names), dask.config.get("mine.token")]

    expected = [f"{SECRET}{end}" for end in ("-one", "\ntwo", "-login", "-dask")]
    assert client.run_on_scheduler(found) == expected
    own = client.run(lambda: [*found(), os.environ["OWN"], dask.config.get("mine.own")])
    assert list(own.values()) == [[*expected, f"{SECRET}-env", f"{SECRET}-config"]] * 2

    shown = [printed, cluster._repr_html_(), client._repr_html_(), cluster.get_logs()]
    shown += [cluster, vars(cluster), client.scheduler_info(), client.get_events()]
    shown += client.run(here).values()
    for vm in vms.values():
        assert "pip install git+https://***@example.com/x" in vm.console
        shown += [vm.user_data, vm.console, vm.command_lines]
        # Nothing is hidden by an encoding, since the only long words are in the receiver's keys.
        plain = [file["content"] for path, file in vm.files.items() if not path.endswith(".pem")]
        assert not re.search(r"[\w+=]{60}", "".join([*plain, vm.console, vm.command_lines]))
    roles = ("client", "scheduler", "worker")
    keys = [getattr(cluster.security, f"tls_{role}_key").splitlines()[1] for role in roles]
    assert len(set(keys)) == 3
    for secret in (SECRET, *keys):
        assert_hidden(secret, *shown)
    assert not any(keys[0] in str(vm.settings) for vm in vms.values())


def test_ec2_scales_by_whole_vms_keeps_the_data_and_replaces_a_lost_one(aws, vms):
    def found():
        assert get_client().scheduler_info()["workers"]
        return os.environ["ODD"], os.environ["OWN"], dask_rig.__file__, here().nthreads

    options = {"env_vars": {"ODD": AWKWARD}, "env": {"OWN": AWKWARD}, "nthreads": 3}
    options["extra_bootstrap"] = [["echo", AWKWARD]]
    with dask.config.set({"distributed.comm.tls.client.key": "x", "mine": 1}):
        config = copy.deepcopy(dask.config.config)
        cluster = aws.cluster(n_workers=2, workers_per_vm=2, **options)
        assert dask.config.config == config
    with cluster, Client(cluster) as client:
        assert cluster.scheduler_address.startswith("tls://localhost:")
        dialled = client.run(lambda dask_worker: dask_worker.scheduler.address).values()
        assert all(address.startswith("tls://127.0.0.1:") for address in dialled)
        child = multiprocessing.get_context("fork").Process(daemon=True)
        child.start(), child.join(30)
        assert child.exitcode == 0
        assert (len(workers(client)), len(aws.names())) == (2, 2)
        for odd, own, source, nthreads in on_each(client, found).values():
            assert (odd, own, nthreads) == (AWKWARD, AWKWARD, 3)
            assert source.startswith(str(vms.folder))  # The copy that was shipped.
        for key, value in [("mine", 1), ("distributed.comm.tls.client.key", None)]:
            assert set(client.run(lambda key=key: dask.config.get(key)).values()) == {value}
        held_keys = client.run(lambda dask_worker: dask_worker.security.tls_client_key)
        assert set(held_keys.values()) == {cluster.security.tls_worker_key}
        assert all(AWKWARD in vm.console and "--gpus=all" not in vm.flags for vm in vms.values())

        cluster.scale(3)
        cluster.wait_for_workers(4, timeout=90)
        held, values = scatter_to_each(client)
        cluster.scale(vms=1)
        wait_until(lambda: len(aws.names()) == 2)
        assert (len(workers(client)), client.gather(held)) == (2, values)

        adaptive = cluster.adapt(minimum=3, maximum=5, interval="50ms")
        cluster.wait_for_workers(4, timeout=90)
        time.sleep(0.5)
        assert (len(adaptive.log), len(vms)) == (1, 4)

        vms[aws.workers()[-1]].restart()
        (event,) = wait_until(lambda: events(client, "group-lost"), 60)
        assert "has ended" in event["message"]
        cluster.wait_for_workers(4, timeout=90)
        assert (len(aws.names()), client.gather(held)) == (3, values)
    assert aws.names() == []


def test_spot_vms_get_secrets_unseen_fall_back_hand_over_on_a_notice_and_are_replaced(
    cloud, vms, tmp_path, caplog, capfd
):
    first, second = cloud.gpu_types
    vms.environ = simulated_host(tmp_path, "gpus", 2)
    cloud.sold_out = {(first, True)}
    options = {cloud.type_keyword: [first, second], "spot": True, "on_demand_fallback": True}
    caplog.set_level(logging.DEBUG, "dask_rig")
    with dask.config.set({"mine.token": f"{SECRET}-dask"}):
        cluster = cloud.cluster(n_workers=2, debug=True, **options, **WITH_SECRETS)
    with cluster, Client(cluster) as client:
        assert cloud.asked == [(first, True), (second, True)]
        assert sorted(slot.gpus[0].index for slot in client.run(here).values()) == [0, 1]
        assert ["--gpus=all" in vm.flags for vm in vms.values()] == [False, True]
        devices = [flag.rpartition("/")[2] for flag in vms[cloud.workers()[0]].flags]
        assert {"nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-cap1"} <= set(devices)
        assert "nvidia-caps" not in devices
        printed = [caplog.text, capfd.readouterr(), listed(cloud)]
        assert_secrets_arrive_and_show_nowhere(cluster, client, vms, printed)
        assert sorted(vm["name"] for vm in listed(cloud)) == sorted(vms) == sorted(cloud.names())

        held, values = scatter_to_each(client)
        (taken,) = cloud.workers()
        cloud.sold_out.add((second, True))

        def train():
            me = gang.current()
            gang.report()
            while not (me.attempt or me.stopping):
                time.sleep(0.01)
            return me.attempt

        training = gang.submit(client, train, wait=10, timeout=120)
        next(training.reports())
        vms[taken].has_notice = True
        wait_until(lambda: events(client, "spot-notice"), 60)
        (lost,) = wait_until(lambda: events(client, "group-lost"), 60)
        assert lost["message"] == f"the VM {taken} was pre-empted"
        cluster.wait_for_workers(2, timeout=90)
        assert cloud.asked[2:] == [(first, True), (second, True), (first, False)]
        assert client.gather(held) == values
        assert training.result() == [1, 1]
        assert (taken in cloud.names(), len(cloud.names())) == (False, 2)
    assert cloud.names() == []


def test_the_cluster_of_a_killed_client_finishes_its_work_and_then_ends_itself(
    cloud, vms, commands, caplog
):
    source = f"""
        {as_a_laptop(cloud)}
        import pathlib, time
        from distributed import Client, fire_and_forget, get_client
        from dask_rig.cloud import {cloud.class_name}

        def work(folder):
            get_client()
            (folder / "began").touch()
            while not (folder / "finish").exists():
                time.sleep(0.1)

        options = dict(n_workers=1, workers_per_vm=1, abandon_timeout="2s")
        client = Client({cloud.class_name}(**options, **{cloud.settings!r}))
        fire_and_forget(client.submit(work, pathlib.Path.cwd()))
        time.sleep(600)
    """
    program = commands.start(sys.executable, commands.write("script.py", source))
    wait_until(lambda: (commands.folder / "began").exists() or program.poll() is not None, 120)
    assert program.poll() is None, program.output
    program.kill()
    time.sleep(3.5)
    assert len(cloud.names()) == 2
    (commands.folder / "finish").touch()
    if cloud.name == "gcp":
        # With no right to delete themselves they stop. The next cluster only names them.
        stopped = cloud.names()
        wait_until(lambda: all(map(cloud.is_off, stopped)), 60)
        kept = {"name": "kept", "machineType": "n1-standard-1", "status": "TERMINATED"}
        cloud.add({**kept, "labels": {TAG: "other"}})
        own = cloud.instances[stopped[0]]["labels"][TAG]
        with cloud.cluster():
            wait_until(lambda: f"are charged for ({own}, other)" in caplog.text, 60)
        assert cloud.names() == [*stopped, "kept"]
        assert rig("terminate", own, *cloud.flags).exit_code == 0
        assert cloud.instances.pop("kept")
    wait_until(lambda: not cloud.names(), 60, cloud.names)
    assert "no client and no work for 2.00 s" in next(iter(vms.values())).console


def test_a_program_that_exits_ends_its_vms_unless_they_are_to_outlive_it(gcp, vms, commands):
    source = f"""
        from dask_rig.cloud import GCPCluster

        settings = {gcp.settings!r}
        kept = GCPCluster(shutdown_on_close=False, **settings)
        settings["scheduler_options"]["port"] = 8790
        forgotten = GCPCluster(**settings)
    """
    commands.script(source)
    kept, forgotten = vms
    assert gcp.names() == [kept]
    assert [vms[name].settings["abandon_timeout"] for name in (kept, forgotten)] == [None, 1800]


def test_a_vm_that_cannot_be_had_does_not_end_the_start_but_one_that_fails_is_reported(
    gcp, vms, caplog
):
    gcp.room = 1
    with gcp.cluster(n_workers=2, workers_per_vm=1, abandon_timeout="2s") as cluster:
        assert "starting with 1 of 2 VMs" in caplog.text
        assert "ZONE_RESOURCE_POOL_EXHAUSTED" in caplog.text
        time.sleep(3.5)  # With no Client, the cluster's own object keeps it.
        vms.environ, gcp.room = {"IN_CONTAINER": "PYTHONHOME=/nowhere"}, 2
        with pytest.raises(LaunchError, match=r"(?s)has ended \(exit status 1\).*console:.*Fatal"):
            cluster.wait_for_workers(2, timeout=90)

        gcp.boots = False
        # Only now, since a real boot on a busy host takes longer.
        cluster._fleets[0].watch.timing = dataclasses.replace(
            cluster._fleets[0].watch.timing, join=1
        )
        cluster.scale(2)
        with pytest.raises(LaunchError, match=r"did not join within 1.*\nThe end of its console"):
            cluster.wait_for_workers(2, timeout=90)
    assert gcp.names() == []


def test_a_start_for_which_no_vm_can_be_had_fails_in_time(gcp):
    class Impatient(GCPCluster):
        async def after_start(self):  # The scheduler has had its time to boot.
            self._join_timeout = 1
            await super().after_start()

    gcp.room = 0
    with pytest.raises(LaunchError, match=r"no VM was to be had within 1.*sold out.*more types"):
        Impatient(n_workers=1, **gcp.settings)
    assert gcp.names() == []


def test_an_error_in_a_drain_or_in_terminating_leaves_no_vm(gcp):
    def break_it(dask_scheduler):
        def fail(**_):
            raise RuntimeError("broken")

        dask_scheduler.handlers.update(unregister=fail, terminate=fail)

    with gcp.cluster(n_workers=1, workers_per_vm=1) as cluster, Client(cluster) as client:
        client.run_on_scheduler(break_it)
        cluster.scale(0)
        wait_until(lambda: not gcp.workers(), 60)
        assert "broken" in wait_until(lambda: events(client, "drain-incomplete"))[0]["message"]
    assert gcp.names() == []


def test_a_failed_start_leaves_no_vm(aws):
    with pytest.raises(LaunchError, match=r"VM \S+ could not start its workers: GPUs were asked"):
        aws.cluster(n_workers=1, instance_type="p3.2xlarge", spot=True)
    assert (aws.names(), len(aws.vms)) == ([], 2)
    aws.boots = False
    with pytest.raises(LaunchError, match=r"(?s)did not answer at tls://localhost.*never booted"):
        aws.cluster(join_timeout=1)
    assert aws.names() == []


def test_ec2_takes_the_newest_ubuntu_for_the_types_processor(aws):
    aws.boots, ids = False, {}
    for kind, year in [("arm64", 2025), ("arm64", 2026), ("amd64", 2027)]:
        name = f"ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{kind}-server-{year}"
        image = aws.backend.register_image(name)
        image.owner_id, ids[year] = "099720109477", image.id
        image.creation_date = image.creation_date.replace(year=year, day=1)
    with pytest.raises(LaunchError, match="did not answer"):
        aws.cluster(ami=None, instance_type="m7g.large", join_timeout=0.1)
    assert [each.image_id for each in aws.backend.all_instances()] == [ids[2026]]


def test_gcp_says_why_its_operation_failed(gcp):
    with pytest.raises(LaunchError, match="not be created: RESOURCE_NOT_FOUND: no such image"):
        gcp.cluster(source_image="missing")


def test_azure_leaves_nothing_when_a_vm_could_not_end_itself_or_reach_out(azure):
    azure.boots = azure.may_assign_roles = False
    extra = {"license_type": "None", "tags": {"cost_centre": "7"}}
    own = {"identity": {"type": "SystemAssigned"}}
    users = {"identity": {"type": "UserAssigned", "user_assigned_identities": {"/me": {}}}}
    azure.actions = ["Microsoft.Storage/*", "*/read"]
    for options in (extra, own, users):
        with pytest.raises(LaunchError, match=r"right to delete itself.*self_delete=False"):
            azure.cluster(extra_vm_options=options)
        assert azure.names() == []
    azure.actions = ["Microsoft.Compute/virtualMachines/*"]
    for accepted in ({"self_delete": False}, {"extra_vm_options": users}):
        with pytest.raises(LaunchError, match="did not answer"):
            azure.cluster(join_timeout=0.1, **accepted)
    assert "msi_res_id=/me" in azure.made[-1][1]
    with pytest.raises(LaunchError, match="has no way to the internet; give it a NAT gateway"):
        azure.cluster(
            subnet=f"{azure.GROUP}/x/virtualNetworks/v/subnets/first",
            public_ingress=False,
            bootstrap=True,
        )
    assert azure.names() == []


def unstarted(cloud, **options):
    async def make():
        cluster = cloud.cluster(asynchronous=True, **options)
        cluster.status = distributed.Status.closed
        return cluster

    return asyncio.run(make())


def make_worker_vm(cluster):
    (spec,) = cluster._specs[""].for_workers("group", "tls://127.0.0.1:1")
    cluster._provider.create(spec)
    return spec.name


def order_one_vm(cloud, **options):
    """A worker's, for a cluster that is never started. Gives its provider and its name."""
    cluster = unstarted(cloud, **options)
    return cluster._provider, make_worker_vm(cluster)


def test_a_vm_whose_set_up_hangs_or_that_is_sent_nothing_ends_itself(gcp, vms):
    _, name = order_one_vm(gcp, join_timeout=1, self_delete=True)
    wait_until(lambda: not gcp.names())
    assert re.search(r"nothing reached its port \d+ within 1 s", vms[name].console)

    (vms.folder / "script").write_text("exec sleep 20")
    assert host.run_script(vms.folder, 0.1) == "setting up took more than 0.1 s (join_timeout)"


def test_the_key_in_a_vms_user_data_cannot_send_it_a_bundle(gcp, vms):
    cluster = unstarted(gcp, extra_bootstrap=["echo has its bundle", "exit"])
    vm = vms[make_worker_vm(cluster)]
    port, own = json.loads(vm.file("host.json"))["port"], vm.file("receiver.pem")
    real = cluster._sender
    posing = Sender({"tls_ca_file": own, "tls_client_cert": own, "tls_client_key": own}, b"x")
    posing._context.verify_mode = ssl.CERT_NONE

    async def send():
        async with asyncio.timeout(60):
            while True:
                try:
                    await posing._send_once("127.0.0.1", port)
                    pytest.fail("the VM took it")
                except ConnectionRefusedError:
                    await asyncio.sleep(0.1)
                except (OSError, EOFError):
                    break
            await real.send("127.0.0.1", port)

    asyncio.run(send())
    wait_until(lambda: "has its bundle" in vm.console)


def test_many_vms_at_once_wait_for_the_rate_limit_and_none_is_made_twice(cloud):
    cloud.boots, cloud.rate_limit, cloud.replies_to_lose = False, (5, 2), 2
    cloud.operations_to_throttle = 1
    cluster = unstarted(cloud)
    with ThreadPoolExecutor(14) as pool:
        names = list(pool.map(make_worker_vm, [cluster] * 14))
    assert cloud.throttled and not cloud.replies_to_lose
    assert sorted(name for name, _ in cloud.made) == sorted(names) == sorted(cloud.names())


def test_each_series_on_gcp_gets_a_disk_that_it_takes_and_gpus_only_if_it_has_them(gcp):
    gcp.boots = False
    cluster = unstarted(gcp)
    with_gpus = ["g2-standard-4", "g4-standard-48", "a2-ultragpu-1g", "a3-highgpu-8g"]
    for type in [*with_gpus, "g1-small", "e2-small", "n1-standard-1", "n4-standard-2", "c3d-x"]:
        cluster._specs[""].settings.worker_machine_type = type
        made = gcp.instances[make_worker_vm(cluster)]
        assert ("--gpus=all" in gcp.made[-1][1]) == (type in with_gpus)
        assert "auth/compute" not in json.dumps(made["serviceAccounts"])
    cluster._specs[""].settings.worker_machine_type = "n1-elsewhere"
    with pytest.raises(UnavailableError):
        make_worker_vm(cluster)
    with pytest.raises(LaunchError, match="invalid") as refusal:
        order_one_vm(gcp, machine_type="n4-standard-2", disk_type="pd-standard")
    assert refusal.type is LaunchError


def test_azure_boots_without_secure_boot_where_we_build_the_driver(azure):
    azure.boots = False

    def profile(size="Standard_NC4as_T4_v3", **asked):
        extra = {"security_profile": asked} if asked else {}
        _, name = order_one_vm(azure, vm_size=size, bootstrap=True, extra_vm_options=extra)
        return azure.resources[f"{azure.VMS}/{name}"]["properties"].get("securityProfile")

    assert profile() == {"securityType": "Standard"}
    assert profile("Standard_D2s_v5") is None
    assert profile(security_type="TrustedLaunch")["uefiSettings"] == {"secureBootEnabled": False}
    with pytest.raises(OptionError, match="Secure Boot would refuse"):
        profile(security_type="TrustedLaunch", uefi_settings={"secure_boot_enabled": True})


def test_keywords_come_before_the_config_and_a_roles_own_before_those_for_all():
    def types(config, **given):
        with dask.config.set({f"cloudprovider.ec2.{key}": config[key] for key in config}):
            settings = Ec2Settings.read(given)
        return [*settings.types("scheduler"), *settings.types("worker")]

    assert types({}, worker_instance_type=["a", "b"]) == ["t2.micro", "a", "b"]
    assert types({"instance_type": "a", "worker_instance_type": "b"}) == ["a", "b"]
    assert types({"worker_instance_type": "b"}, instance_type="c") == ["c", "c"]
    assert Ec2Settings.read({}).docker_image is None
    assert set(Ec2Settings.read({"volume_tags": {"a": "b"}}).volume_tags) == {"a", "createdBy"}


@pytest.mark.parametrize("name", dask_rig.cloud.__all__)
def test_every_keyword_of_dask_cloudproviders_class_is_taken(name):
    ours = getattr(dask_rig.cloud, name)
    module = importlib.import_module(f"dask_cloudprovider.{ours.__module__.rpartition('.')[2]}")
    taken = ours.settings_class.keywords() | set(inspect.signature(ours).parameters)
    assert set(inspect.signature(getattr(module, name)).parameters) - taken == {"kwargs"}


def test_dask_cloudproviders_keywords_reach_each_cloud(aws, gcp, azure):
    aws.boots = gcp.boots = azure.boots = False
    subnet = aws.backend.create_subnet(
        aws.settings["vpc"], "10.0.1.0/24", availability_zone="us-east-1b"
    )
    group = aws.backend.create_security_group("mine", "mine", aws.settings["vpc"])
    provider, name = order_one_vm(
        aws,
        subnet_id=subnet.id,
        availability_zone=["us-east-1b"],
        security_groups=[group.id],
        key_name="key",
        filesystem_size=77,
        instance_tags={"team": "a"},
        volume_tags={"team": "b"},
        use_private_ip=True,
    )
    made = aws.instances()[name]
    disk = aws.backend.get_volume(made.block_device_mapping["/dev/sda1"].volume_id)
    assert (made.subnet_id, made.key_name, disk.size) == (subnet.id, "key", 77)
    assert [each.id for each in made.nics[0].group_set] == [group.id]
    assert [aws.backend.tags[each.id]["team"] for each in (made, disk)] == ["a", "b"]
    aws.backend.reservations.clear()  # As EC2 does, some time after a VM has ended itself.
    provider.destroy(name)

    _, name = order_one_vm(
        gcp,
        worker_ngpus=2,
        worker_gpu_type="nvidia-l4",
        network="net",
        network_projectid="shared",
        source_image="mine",
        filesystem_size=77,
        disk_type="pd-ssd",
        preemptible=True,
        service_account="me@example.com",
        instance_labels={"team": "a"},
        auto_shutdown=False,
    )
    made = json.dumps(gcp.instances[name])
    for text in [
        '"acceleratorCount": 2, "acceleratorType": "projects/p/zones/us-east1-c/acceleratorTypes/',
        "projects/shared/regions/us-east1/subnetworks/net",
        *("projects/p/global/images/mine", "us-east1-c/diskTypes/pd-ssd"),
        *('"diskSizeGb": "77"', '"SPOT"', '"me@example.com"', '"team": "a"', "/nvidia-l4"),
    ]:
        assert text in made
    assert "auth/compute" not in made

    plan = {"name": "n", "publisher": "p", "product": "o"}
    extra = {"priority": "Spot", "billing_profile": {"max_price": 0.5}, "zones": ["1"]}
    _, name = order_one_vm(azure, disk_size=77, marketplace_plan=plan, extra_vm_options=extra)
    made = azure.resources[f"{azure.VMS}/{name}"]
    storage = made["properties"]["storageProfile"]
    assert (made["plan"], made["zones"], storage["osDisk"]["diskSizeGB"]) == (plan, ["1"], 77)
    assert made["properties"]["billingProfile"] == {"maxPrice": 0.5}
    assert [storage["imageReference"][key] for key in ("sku", "publisher", "offer")] == list("npo")


def test_terminate_ends_the_named_clusters_and_touches_nothing_else(aws, gcp, azure):
    for name, tags in [("a", {TAG: "one"}), ("b", {TAG: "two"}), ("theirs", {"cluster-id": "one"})]:
        tagged = {"instance": {"Name": name, **tags}}
        aws.backend.run_instances(
            "ami-1",
            1,
            None,
            [],
            tags=tagged,
            instance_type="t3.small",
            is_instance_type_default=False,
        )
        gcp.add({"name": name, "labels": tags, "machineType": "e2-small"})
        size = {"hardwareProfile": {"vmSize": "Standard_DS1_v2"}}
        azure.add(f"{azure.VMS}/{name}", {"tags": tags, "properties": size})
    # One is all that is left of a VM. The other is of a VM that was untagged, to be kept.
    for name in ("c", "theirs"):
        address = f"{azure.GROUP}/Microsoft.Network/publicIPAddresses/{name}"
        azure.add(address, {"tags": {TAG: "one"}})
    everywhere = [*aws.flags, *gcp.flags, *azure.flags]

    table = rig("list", *everywhere).stdout
    assert re.search(r"\nazure +one +a +running +Standard_DS1_v2", table)
    assert (len(table.splitlines()), "theirs" in table) == (8, False)
    for refused in [(), ("one", "three"), ("one", "--all")]:
        assert rig("terminate", *refused, *everywhere).exit_code == 2
    assert rig("terminate", "--all", *everywhere, input="n\n").exit_code == 1
    assert "Terminated 4 of 4" in rig("terminate", "one", *everywhere).stdout
    assert aws.names() == gcp.names() == azure.names() == ["b", "theirs"]
    assert rig("terminate", "--all", "--yes", *everywhere).exit_code == 0
    assert aws.names() == gcp.names() == azure.names() == ["theirs"]
    assert "no cloud is configured" in rig("list").stderr


def test_options_are_checked_before_any_vm_is_paid_for(aws):
    aws.boots = False
    ports = {"workers_per_vm": 4, "worker_port": "9000:9001"}
    for options, complaint in [
        ({"workers_per_vm": "many"}, "bad workers_per_vm"),
        ({"workers_per_vm": 0}, "leaves none"),
        ({"workers_per_vm": 2, "worker_options": {"nprocs": 3}}, "same option"),
        ({"worker_options": {"nthread": 1}}, "did you mean 'nthreads'"),
        ({"instance_typ": "t3.small"}, "did you mean 'instance_type'"),
        ({"workers_per_gpu": 2}, "choose a GPU type"),
        (ports, "too few ports"),
        ({"instance_type": "g5.12xlarge", **ports}, "too few ports"),
        ({"memory_limit": 8}, "add a unit"),
        ({"worker_kwargs": {"plugins": (x for x in ())}}, "cannot be sent"),
        ({"scheduler_options": {"idle_timout": "1h"}}, "did you mean 'idle_timeout'"),
        ({"scheduler_options": {"plugins": [object()]}}, "only what JSON can"),
        ({"instance_type": []}, "give one at least"),
        ({"instance_type": ["g5.xlarge", "m6i.large"]}, "only some of"),
        ({"on_demand_fallback": True}, "add spot=True"),
        ({"abandon_timeout": "soon"}, "bad abandon_timeout"),
        ({"instance_type": "a", "worker_instance_type": "b"}, "not both"),
        ({"env_vars": [f"TOKEN={SECRET}"]}, "must be a mapping"),
        ({"env_vars": {f"TOKEN={SECRET}": ""}}, "cannot set 'TOKEN'"),
    ]:
        with pytest.raises(OptionError, match=complaint) as refusal:
            aws.cluster(n_workers=1, join_timeout=1, **options)
        assert SECRET not in str(refusal.value)
    assert aws.backend.all_instances() == []


def test_the_stock_cluster_is_given_a_command_that_fills_a_vm(aws, commands, scheduler):
    from dask_cloudprovider.aws import EC2Cluster

    async def command_of_worker():
        options = {"worker_class": "dask_rig.RigWorker", "worker_options": {"nprocs": "3"}}
        cluster = EC2Cluster(asynchronous=True, security=False, **options, **aws.settings)
        cluster.status = distributed.Status.closed
        return cluster.worker_class(scheduler.scheduler.address, **cluster.worker_options).command

    command = asyncio.run(command_of_worker()).replace("''", "'")
    command = command.replace(" python ", f" {sys.executable} ")
    started = commands.start("sh", "-c", f"exec {command}")
    scheduler.wait_for_workers(3, timeout=90)
    started.terminate()
    assert started.wait(60) == 0


def test_the_default_image_matches_this_program(monkeypatch):
    python = "{}.{}".format(*sys.version_info)
    assert bundle.matching_image() == f"ghcr.io/dask/dask:{distributed.__version__}-py{python}"
    monkeypatch.setattr(distributed, "__version__", "2030.1.0+4.gabc")
    with pytest.raises(OptionError, match="give a docker_image"):
        bundle.matching_image()


def test_the_script_that_installs_docker_and_the_driver_parses():
    script = user_data.script(Ec2Settings.read({"docker_image": "x"}), "nvidia", True, {})
    assert "nvidia-container-toolkit" in script
    subprocess.run(["sh", "-n"], input=script, text=True, check=True, timeout=30)


def test_only_missing_dependencies_are_installed_and_never_dask_rig_by_name():
    listed = bundle.requirements()
    assert any(text.startswith("distributed") for text in listed)
    assert not any(text.startswith(("dask-rig", "bokeh")) for text in listed)
    for change, complaint in [
        ({"requirements": ["distributed>=9999"]}, "and dask-rig needs distributed>=9999"),
        ({"oldest_python": (4, 0)}, "too old for dask-rig"),
    ]:
        with pytest.raises(RuntimeError, match=complaint):
            boot.install_requirements({"oldest_python": (3, 11), "requirements": [], **change})
