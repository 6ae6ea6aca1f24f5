import os
import subprocess
import sys

import dask.config
import pytest
from distributed import Worker

from dask_rig import OptionError, Options
from dask_rig.options import resolve
from dask_rig.options.values import Share


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("n_workers", "4", 4),
        ("n_workers", " 4 ", 4),
        ("n_workers", 4.0, 4),
        ("n_workers", "Auto", None),
        ("n_workers", "-1", -1),
        ("nthreads", "0", None),
        ("memory_limit", "4 GB", 4 * 10**9),
        ("memory_limit", "4gib", 4 * 2**30),
        ("memory_limit", "0.93GiB", int(0.93 * 2**30)),
        ("memory_limit", "5000M", 5 * 10**9),
        ("memory_limit", "2e9", 2 * 10**9),
        ("memory_limit", 2e9, 2 * 10**9),
        ("memory_limit", "0.8", Share(0.8)),
        ("memory_limit", "80 %", Share(0.8)),
        ("memory_limit", 1, Share(1.0)),
        ("memory_limit", "0", None),
        ("memory_limit", None, None),
        ("device_memory_limit", "default", Share(0.8)),
        ("device_memory_limit", "auto", Share(1.0)),
        ("device_memory_limit", 1, 1),
        ("device_memory_limit", 1.0, Share(1.0)),
        ("device_memory_limit", None, None),
        ("gpus", "0, 1", (0, 1)),
        ("gpus", "6,0 - 2,", (6, 0, 1, 2)),
        ("gpus", "[0, 1]", (0, 1)),
        ("gpus", "4", (4,)),
        ("gpus", range(2), (0, 1)),
        ("gpus", ["GPU-12-34", 1], ("GPU-12-34", 1)),
        ("gpus", "None", "none"),
        ("gpus", [], "none"),
        ("CUDA_VISIBLE_DEVICES", [1, 0], "1,0"),
        ("CUDA_VISIBLE_DEVICES", 0, "0"),
        ("resources", "GPU=2 MEM=10e9", {"GPU": 2, "MEM": 10e9}),
        ("resources", "a = 1, b=2", {"a": 1, "b": 2}),
        ("env", ["A=b=c d", "E="], {"A": "b=c d", "E": ""}),
        ("pre_import", ["os, sys", "json"], ("os", "sys", "json")),
        ("worker_port", "9000:9002", (9000, 9001, 9002)),
        ("worker_port", 0, ()),
        ("death_timeout", "30m", 1800),
        ("lifetime", "1 hour", 3600),
        ("name", "7", 7),
        ("name", "007", "007"),
        ("nanny", "no", False),
        ("multiprocessing_method", "fork", "forkserver"),
        ("workers", '[{"nthreads": 2}]', ({"nthreads": 2},)),
    ],
)
def test_values_are_read_as_people_type_them(name, typed, meant):
    parsed = getattr(Options(**{name: typed}), name)
    assert parsed == meant
    assert getattr(Options(**{name: parsed}), name) == meant


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"gpus": 4}, r"gpus=\[4\].*n_workers=4"),
        ({"gpus": "0-999999999"}, "highest GPU index allowed is 1023"),
        ({"gpus": range(10**9)}, "at most"),
        ({"gpus": "3-1"}, "write 1-3"),
        ({"gpus": "-1"}, "not a GPU index"),
        ({"n_workers": 10**6}, "1024"),
        ({"n_workers": 2.5}, "whole number"),
        ({"n_workers": True}, "whole number"),
        ({"nthreads": -1}, "from 0"),
        ({"memory_limit": "GB"}, "such as 4GB"),
        ({"memory_limit": "1,5 GB"}, "such as 4GB"),
        ({"memory_limit": "-4GB"}, "such as 4GB"),
        ({"memory_limit": float("nan")}, "such as 4GB"),
        ({"memory_limit": "1e999"}, "such as 4GB"),
        ({"memory_limit": 1.5}, "add a unit"),
        ({"device_memory_limit": "120%"}, "over 100%"),
        ({"resources": "GPU"}, "KEY=VALUE"),
        ({"resources": "GPU=many"}, "a name and a number"),
        ({"env": "CUDA_VISIBLE_DEVICES=0"}, "choose GPUs with gpus"),
        ({"death_timeout": "soon"}, "duration"),
        ({"death_timeout": "5 parsecs"}, "duration"),
        ({"worker_port": 70000}, "65535"),
        ({"workers": {"nthreads": 1}}, "one mapping per worker"),
        ({"interface": "lo", "host": "127.0.0.1"}, "host and interface"),
        ({"workers": [{}], "n_workers": 1}, "workers and n_workers"),
        ({"contact_address": "tcp://127.0.0.1:1"}, "needs listen_address"),
        ({"nanny": False, "lifetime_restart": True}, "needs a nanny"),
        ({"nthreads": 1, "threads_per_worker": 2}, "the same option"),
        ({"tls_ca_file": __file__, "tls_cert": __file__}, "add --tls-key"),
        ({"tls_ca_file": "/no/such.pem"}, "no such file"),
        ({"n_wokers": 2}, "did you mean 'n_workers'"),
        ({"plugin": []}, "did you mean 'plugins'"),
    ],
)
def test_bad_options_name_the_cause_and_the_fix(given, complaint):
    with pytest.raises(OptionError, match=complaint):
        resolve(given)


def test_aliases():
    options = resolve({"nprocs": "4", "threads_per_worker": 2})
    assert (options.n_workers, options.nthreads) == (4, 2)


def test_arguments_of_the_worker_class_pass_through():
    class Flavoured(Worker):
        def __init__(self, *args, flavour, **kwargs):
            super().__init__(*args, **kwargs)

    options = resolve({"worker_class": Flavoured, "flavour": "mint", "validate": True})
    assert options.worker_kwargs == {"flavour": "mint", "validate": True}
    with pytest.raises(TypeError, match="did you mean 'nthreads'"):
        resolve({"worker_class": Flavoured, "nthread": 1})


def test_keywords_beat_the_config_which_beats_defaults():
    with dask.config.set({"rig.n-workers": 3, "rig.nthreads": "2", "rig.visibility": "own"}):
        options = resolve({"n_workers": 5, "nthreads": None}, {"visibility": "all", "nanny": False})
    assert (options.n_workers, options.nthreads) == (5, 2)
    assert (options.visibility, options.nanny) == ("own", False)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"rig.memory-limt": "1GB"}, "did you mean 'rig.memory-limit'"),
        ({"rig.version": 2}, "upgrade dask-rig"),
        ({"rig.nthreads": "many"}, "in Dask's config.*bad nthreads"),
        ({"rig": 3}, "must hold option names"),
    ],
)
def test_bad_config(config, complaint):
    with dask.config.set(config), pytest.raises(OptionError, match=complaint):
        resolve({})


@pytest.mark.parametrize(("typed", "gpus"), [("none", "'none'"), ("1", "(1,)"), ("0,1", "(0, 1)")])
def test_config_from_a_file_and_from_variables(tmp_path, typed, gpus):
    (tmp_path / "rig.yaml").write_text("rig:\n  version: 1\n  memory-limit: 4 GB\n")
    env = {"DASK_CONFIG": str(tmp_path), "DASK_RIG__GPUS": typed, "DASK_RIG__ENV__MY_NAME": "x"}
    program = "from dask_rig.options import resolve; o = resolve({})\n"
    program += "print(o.memory_limit, repr(o.gpus), o.env)"
    shown = subprocess.check_output([sys.executable, "-c", program], env={**os.environ, **env})
    assert shown.decode().strip() == f"4000000000 {gpus} {{'MY_NAME': 'x'}}"
