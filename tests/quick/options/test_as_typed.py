"""Settings arrive as they were typed, or are refused with the fix."""

import copy
import json
import os

import dask.config
import pytest
from click.testing import CliRunner

from dask_rig import Machine, OptionError, Options, plan
from dask_rig.cli import doctor, run, status, worker
from dask_rig.cli import plan as plan_command
from dask_rig.machine.description import load_machine
from dask_rig.options import config, resolve
from dask_rig.options.flags import from_flags
from dask_rig.options.resolve import with_overrides
from dask_rig.planning import library_threads

GUESSED = ["0,1", "8.10", "true", "OFF", "no", "null", "007", "0x1F", "1_000", "1e3", "12:30", "~"]
GUESSED += ["2024-01-05", ".5", "+1", "None", ""]
HOST = Machine(cpus=tuple(range(16)), memory=2**36)


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """Has Dask read a file and variables, as it does when it is imported."""
    before = copy.deepcopy(dask.config.config)
    monkeypatch.setattr(dask.config, "paths", [str(tmp_path)])

    def read(text="", **variables):
        (tmp_path / "rig.yaml").write_text(text)
        for name, value in variables.items():
            monkeypatch.setenv(f"DASK_{name}", value)
        dask.config.refresh(paths=dask.config.paths)
        return resolve({})

    yield read
    dask.config.config.clear()
    dask.config.config.update(before)


def test_variables_for_workers_from_variables(configured):
    typed = {f"V{n}": text for n, text in enumerate([*GUESSED, '{"a": true}', "[1,2]", "{'a':1}"])}
    typed |= {"http_proxy": "a", "HTTP_PROXY": "b", "MixedCase": "c", "DASK_ARRAY__X": "1.50"}
    variables = {f"RIG__ENV__{name}": text for name, text in typed.items()}
    assert configured(**variables, RIG__ENV__QUOTED="'0,1'").env == {**typed, "QUOTED": "0,1"}


def test_variables_for_workers_from_a_file(configured):
    typed = {f"V{n}": text for n, text in enumerate(GUESSED)}
    lines = "".join(f"      {name}: {text}\n" for name, text in typed.items())
    options = configured(f"rig:\n  env: &all\n{lines}  workers:\n  - env:\n      <<: *all\n")
    assert options.env == options.workers[0]["env"] == typed
    with pytest.raises(OptionError, match=r"value of CARDS.*quote it"):
        configured("rig: {env: {CARDS: [0, 1]}}")
    for text in ("env: {A: &a [*a]}", "preload: &a [*a]", "workers: &a [*a]"):
        with pytest.raises(OptionError):
            configured(f"rig: {{{text}}}")
    (own,) = configured("rig: {workers: [{env: {ON: 1.0, 3: x, a-b: y}}]}").workers
    assert own["env"] == {"ON": "1.0", "3": "x", "a-b": "y"}


@pytest.mark.parametrize(
    ("text", "gpus"), [("1", (1,)), ("0,1", (0, 1)), ("[1, 0]", (1, 0)), ("none", "none")]
)
def test_gpus_in_a_variable_are_read_as_the_flag_is(configured, text, gpus):
    assert configured(RIG__GPUS=text).gpus == gpus


def test_a_variable_beats_a_file_and_a_program_beats_both(configured):
    options = configured("rig: {env: {A: 1.10, B: 2.10, C: 3.10}}", RIG__ENV__B="4.10")
    assert options.env == {"A": "1.10", "B": "4.10", "C": "3.10"}
    with dask.config.set({"rig.env.C": "new"}):
        assert resolve({}).env == {"A": "1.10", "B": "4.10", "C": "new"}
    with dask.config.set({"rig.env": {"D": 5}}):
        assert resolve({}).env == {"D": "5"}


@pytest.mark.parametrize("text", ["8.10", "007", "0,1", "true", "no", "1e3", "2024-01-05"])
def test_free_text(configured, text):
    for options in (
        configured(f"rig:\n  name: {text}\n  local-directory: {text}\n"),
        configured(RIG__NAME=text, RIG__LOCAL_DIRECTORY=text),
    ):
        assert (options.name, options.local_directory) == (text, os.path.abspath(text))


def test_what_is_not_text_keeps_its_type(configured):
    options = configured(
        "rig: {lifetime: 1:30:00, n-workers: 010, nanny: yes, memory-limit: null, interface: null,"
        " config: {a.b: 0.10}, preload-argv: [--rate, 0.10]}",
        RIG__PRELOAD="['a', 'b']",
        RIG__CUDA_VISIBLE_DEVICES="[1, 0]",
        RIG__CONFIG__C="False",
    )
    assert (options.lifetime, options.n_workers, options.nanny) == (5400, 10, True)
    assert (options.memory_limit, options.interface) == (None, None)
    assert (options.preload, options.preload_argv) == (("a", "b"), ["--rate", "0.10"])
    assert (options.CUDA_VISIBLE_DEVICES, options.config) == ("1,0", {"a.b": 0.1, "c": False})
    with pytest.raises(OptionError, match=r"gpus=\[2\].*n_workers=2"):
        configured("rig: {gpus: 2}")


def test_resources_keep_their_case(configured):
    options = configured(
        "rig: {resources: {SSD: 1}}",
        RIG__RESOURCES__LICENCE="2",
        RIG__RESOURCES__bigMem="1e9",
        DISTRIBUTED__WORKER__RESOURCES__TPU="1",
    )
    assert options.resources == {"SSD": 1, "LICENCE": 2, "bigMem": 1e9}
    assert config.with_names_as_typed("distributed.worker.resources") == {"tpu": 1, "TPU": 1}


def test_entries_of_workers(configured):
    text = '[{"env": {"V": 8.10, "ON": true}, "name": 1.10, "nthreads": 2, "validate": false}]'
    literal = text.replace("true", "'true'").replace("false", "False")
    spec = f'{{"a": {{"cls": "distributed.Nanny", "opts": {text[1:-1]}}}}}'
    for options in (
        resolve({"workers": text}),
        resolve({"workers": spec}),
        configured(f"rig: {{workers: {spec}}}"),
        configured(RIG__WORKERS=text),
        configured(RIG__WORKERS=literal),
    ):
        own = with_overrides(options, options.workers[0])
        assert (own.env, own.name, own.nthreads) == ({"V": "8.10", "ON": "true"}, "1.10", 2)
        assert own.worker_kwargs == {"validate": False}


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ({"memory_limit": 4000}, "as in 4000MB"),
        ({"memory_limit": "512000"}, "as in 512000MB"),
        ({"memory_limit": 16e6}, "add a unit"),
        ({"total_memory": 64}, "as in 64GB"),
        ({"workers": [{"memory_limit": 4000}]}, r"workers\[0\].*as in 4000MB"),
        ({"rmm_async": True, "rmm_maximum_pool_size": 16000}, "as in 16000MB"),
        ({"memory_limit": "1e308PB"}, "no machine has that much"),
        ({"pinned_memory_limit": 10**300}, "no machine has that much"),
        ({"resources": "A=1e999"}, "a name and a number"),
        ({"gpus": 0}, r"gpus='none' for no GPU, or gpus=\[0\]"),
        ({"gpus": False}, "write gpus='none'$"),
        ({"gpus": True}, "write gpus='all'$"),
        ({"gpus": -1}, "write gpus='all', or"),
        ({"gpus": 0.5}, "workers_per_gpu"),
        ({"ip": "127.0.0.1"}, "give 'host'"),
        ({"cores": 4}, "give 'total_cores'.*'nthreads'"),
        ({"num_gpus": 4}, "give 'n_workers'.*'gpus'"),
        ({"zzzzqq": 4}, "lists the options"),
        ({"protocol": "inproc"}, "use distributed.LocalCluster"),
        ({"protocol": "inproc://"}, "use distributed.LocalCluster"),
        ({"host": "inproc://"}, "use distributed.LocalCluster"),
    ],
)
def test_the_fix_is_the_right_one(given, fix):
    with pytest.raises(OptionError, match=fix):
        plan(HOST, **given)


def test_small_sizes_that_can_work_are_planned_with_a_warning():
    planned = plan(HOST, n_workers=1, memory_limit="4MB")
    assert planned[0].memory_limit == 4 * 10**6 and "idle worker" in planned.warnings[0]
    assert type(planned[0].memory_limit) is int
    cards = load_machine("eight-gpus")
    for name in ("device_memory_limit", "pinned_memory_limit", "rmm_pool_size"):
        assert plan(cards, {name: 4000}).warnings == (
            f"{name} is 4,000 bytes; add a unit, as in 4000MB",
        )
        assert not plan(cards, {name: "4kB"}).warnings


@pytest.mark.parametrize("module", [worker, run, plan_command, status, doctor])
def test_every_switch_may_be_followed_by_its_value(module):
    def read(*words):
        return module.main.make_context("command", [*words, *[__file__] * (module is run)]).params

    switches = [p for p in module.main.params if getattr(p, "is_flag", False) and p.expose_value]
    assert switches
    for switch in switches:
        on = switch.opts[0]
        assert read(on, "True") == read(f"{on}=yes") == read(on)
        assert read(on, "False") == read(f"{on}=0") == read(*switch.secondary_opts[:1])
        for off in switch.secondary_opts:
            assert (read(off, "true"), read(off, "false")) == (read(off), read(on))


def test_only_a_switch_takes_the_word_after_it():
    words = ["--gang", "True", __file__, "--gang", "True"]
    assert run.main.make_context("run", words).params["arguments"] == ("--gang", "True")
    words = ["--name", "--nanny", "1", "--preload", "p", "--own", "True"]
    params = worker.main.make_context("worker", words).params
    assert (params["name"], params["arguments"]) == ("--nanny", ("1", "--own", "True"))
    given = from_flags(["--nanny=False", "--rmm-async", "True", "--name", "True"])
    assert given == {"nanny": False, "rmm_async": True, "name": "True"}


@pytest.mark.parametrize("module", [worker, plan_command, run])
@pytest.mark.parametrize(
    ("word", "fix"), [("--cores", "give --total-cores"), ("--nanny=maybe", "true or false")]
)
def test_flags_get_the_same_advice(module, word, fix):
    result = CliRunner().invoke(module.main, [word])
    assert result.exit_code == 2 and fix in result.output


def test_one_option_sizes_every_thread_pool_unless_its_variable_is_set():
    def counts(slot):
        return [slot.env.get(name) for name in library_threads.VARIABLES]

    assert counts(plan(HOST, n_workers=2, nthreads=2, library_threads="auto")[0]) == ["4"] * 4
    planned = plan(HOST, library_threads=3, env={"NUMBA_NUM_THREADS": 5})
    inherited = {"MKL_NUM_THREADS": "7", "NUMBA_NUM_THREADS": "9", "OMP_NUM_THREADS": "3"}
    planned = library_threads.yielding_to(inherited, planned)
    assert counts(planned[0]) == ["3", "7", "3", "5"]
    assert [text.split()[0] for text in planned.warnings] == ["MKL_NUM_THREADS=7"]
    assert Options().library_threads is None


def test_a_plan_cannot_steer_the_terminal(tmp_path):
    gpus = [{"name": "T4\x1b]0;title\x07", "memory": "16GiB"}]
    described = {"version": 1, "cpus": "0-3", "memory": "8GiB", "gpus": gpus}
    (tmp_path / "host.json").write_text(json.dumps({**described, "lost_gpus": {"1": "\x1b[2J"}}))
    words = ["--machine", str(tmp_path / "host.json"), "--name", "a\x9b2J"]
    output = CliRunner().invoke(plan_command.main, words, color=True).output
    assert all(shown in output for shown in (r"T4\x1b]0;title\x07", r"\x1b[2J", r"a\x9b2J"))
