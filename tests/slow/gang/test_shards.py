"""Training data, from Dask collections to the ranks' batches."""

import itertools
import threading

import dask.array
import dask.bag
import dask.dataframe
import numpy
import pandas
import pytest
import xarray
from support.clusters import on, running
from support.processes import wait_until

from dask_rig import OptionError, gang, here
from dask_rig._upstream.row_order import order_token


@pytest.fixture(scope="module")
def client():
    with running(n_workers=2, pre_import="dask.dataframe") as (_, client):
        yield client


def with_shard(client, data, look, **options):
    return gang.run(client, lambda: look(gang.current().shard), data=data, timeout=90, **options)


def flat(batches):
    return [int(n) for batch in batches for n in batch]


def test_unlike_partitions_are_balanced_and_the_rest_is_counted(client, capsys):
    def look(shard):
        kinds = ({}, {"even": False}, {"drop_last": True})
        return shard.left_out, [flat(shard.batches(10, **kind)) for kind in kinds]

    parts = client.map(numpy.arange, [0, 1000, 1020, 1051], [1000, 1020, 1051, 1051])
    left_out, ranks = zip(*with_shard(client, parts, look), strict=True)
    even, whole, full = zip(*ranks, strict=True)
    assert left_out == (1, 1) and sorted(flat(whole)) == list(range(1051))
    assert [*map(len, even), *map(len, full)] == [525, 525, 520, 520]
    said = capsys.readouterr().err
    assert said.count("leaving out 1 of 1,051 rows") == said.count("leaving out 11 of 1,051") == 1

    with_shard(client, parts, lambda shard: list(shard.batches(10)), split="partitions")
    assert "these partitions were assigned whole" in capsys.readouterr().err


def test_rows_stay_near_and_what_has_none_stays_whole(client):
    parts = [
        client.submit(lambda n: ([here().name] * n, list(range(n))), n, workers=[f"cpu{n % 2}"])
        for n in range(1, 7)
    ]
    owners = dict(with_shard(client, parts, lambda shard: (here().name, shard.concat()[0])))
    assert set(owners["cpu0"]) == {"cpu0"} and owners["cpu1"].count("cpu1") == 9

    names = ["a-long-name.parquet", "b", "c"]
    found = with_shard(client, client.scatter(names), list)
    assert sorted(itertools.chain(*found)) == names
    with pytest.raises(gang.GangError, match="1 row in 1 partitions for 2 ranks"):
        with_shard(client, parts[:1], list)
    with pytest.raises(FileNotFoundError):
        with_shard(client, [client.submit(open, "/no/such/file"), parts[0]], list)


def test_collections_line_up_however_they_are_divided(client):
    def look(shard):
        with pytest.raises(gang.GangError, match=r"do not line up.*'check': 5.*shard\.parts"):
            shard.batches(4)
        seen = []
        for x, frame, items, field in shard["train"].batches(4, shuffle=True):
            assert list(x[:, 0] // 2) == list(frame.n) == items == list(field.time.values)
            assert list(field.heat[:, 0].values // 2) == items == list(field.day.values)
            assert list(field.weight.values) == [3, 4] and field.attrs == {"unit": "K"}
            seen += items
        check = shard.parts["check"].concat()
        assert (check.name, check.dims) == ("heat", ("time", "band"))
        return seen, list(check.time.values)

    x = dask.array.arange(44).reshape(22, 2).rechunk((5, 1))
    frame = dask.dataframe.from_pandas(pandas.DataFrame({"n": range(-9, 22)}), npartitions=4)
    field = xarray.Dataset(
        {"heat": (("time", "band"), x.rechunk((7, 1))), "weight": ("band", [3, 4])},
        {"time": range(22), "day": ("time", range(22))},
        {"unit": "K"},
    )
    train = x, frame[frame.n >= 0], dask.bag.from_sequence(range(22), npartitions=1), field
    ranks = with_shard(client, {"train": train, "check": field.heat[:5]}, look)
    assert [sorted(flat(each)) for each in zip(*ranks, strict=True)] == [[*range(22)], [*range(5)]]
    with pytest.raises(OptionError, match="not ndarray"):
        gang.submit(client, print, data=(x, numpy.ones(22)))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Dask reads fewer columns of it in fewer partitions."""
    folder, numbers = tmp_path_factory.mktemp("wide"), numpy.arange(400)
    table = pandas.DataFrame({"key": numbers % 13, **dict.fromkeys("abcdefgy", numbers)})
    dask.dataframe.from_pandas(table, npartitions=8).to_parquet(folder)
    return dask.dataframe.read_parquet(folder)


def joined(frame, **how):
    keys = dask.dataframe.from_pandas(pandas.DataFrame({"key": range(13)}), npartitions=2)
    return frame.merge(keys, on="key", **how)


@pytest.mark.parametrize(
    "reorder",
    [joined, lambda df: df.set_index("key"), lambda df: df.drop_duplicates("y").assign(z=1)],
)
def test_features_and_labels_of_a_reordered_dataframe_line_up(client, wide, reorder):
    frame = reorder(wide)
    data = frame[list("abcdefg")], frame.y * 1
    ranks = with_shard(client, data, lambda shard: shard.concat())
    assert all(list(x.a) == list(y) for x, y in ranks)
    assert sorted(flat(y for _, y in ranks)) == list(range(400))


@pytest.mark.parametrize("method", ["p2p", "tasks", "disk"])
def test_arrays_that_dask_reorders_apart_are_told_from_those_that_line_up(wide, method):
    with dask.config.set({"dataframe.shuffle.method": method}):
        for frame in (
            wide.shuffle("key"),
            joined(wide, broadcast=False),
            joined(wide, broadcast=True),
        ):
            x, y = frame[["a", "b"]].values, frame.y.values
            assert None is not order_token(x) == order_token(x[:, 0] + 1) != order_token(y)
    assert order_token(wide[wide.a > 3].y.values) is None


def test_arrays_that_dask_reorders_apart_are_refused_until_persisted(client, wide):
    def both(frame):
        data = frame[list("abcdefg")].values, frame.y.values
        return with_shard(client, data, lambda shard: shard.concat())

    with pytest.raises(gang.GangError, match="persist the dataframe before you take arrays"):
        both(joined(wide))
    assert all(list(x[:, 0]) == list(y) for x, y in both(joined(wide).persist()))


def test_shuffling_follows_the_seed_and_epoch_and_fetches_ahead(client):
    def look(shard):
        def order(**options):
            return flat(shard.batches(7, shuffle=True, mix=2, **options))

        assert order() == order(prefetch=0) != order(epoch=1) != order(seed=1) != order()
        assert sorted(order(epoch=1)) == flat(shard)
        assert len({n // 10 for n in order()[:10]}) == 2, "two partitions are mixed"
        with pytest.raises(OptionError, match="bad size"):
            shard.batches(0)
        return flat(shard)

    numbers = dask.array.arange(80, chunks=10)
    assert with_shard(client, numbers, look, split="ordered") == [[*range(40)], [*range(40, 80)]]

    class Noted(list):
        def __setstate__(self, _):
            vars(threading).setdefault("arrivals", []).append(self[0])

        def __getstate__(self):
            return True

    def look_ahead(shard):
        batches = shard.batches(1, prefetch=2)
        next(batches)
        wait_until(lambda: len(threading.arrivals) >= 3, 30)
        return threading.arrivals

    parts = client.map(lambda n: Noted([n]), range(6))
    assert with_shard(client, parts, look_ahead, size=1) == [[0, 1, 2]]


def test_a_retry_gets_the_same_rows_although_they_have_moved(client, tmp_path):
    def resume():
        me = gang.current()
        gang.report(rows=flat(me.shard), worker=here().name)
        if me.attempt == 0:
            wait_until((tmp_path / "moved").exists, 60)
            raise OSError("flaky")

    parts = [client.scatter([[n]], workers=[f"cpu{n}"])[0] for n in range(2)]
    handle = gang.submit(client, resume, data=parts, retries=1, timeout=90)
    first = {r["worker"]: r["rows"] for r in itertools.islice(handle.reports(), 2)}
    assert first == {"cpu0": [0], "cpu1": [1]}
    for part, (home, other) in zip(parts, [("cpu0", "cpu1"), ("cpu1", "cpu0")], strict=True):
        on(client, other, len, part)
        client.run_on_scheduler(drop_copy, part.key, home)
    (tmp_path / "moved").touch()
    assert {r["worker"]: r["rows"] for r in handle.reports() if r.attempt} == first


def test_data_that_is_lost_or_comes_back_different_is_an_error(client, tmp_path):
    def read_later(signal):
        gang.report()
        wait_until(signal.exists, 60)
        if gang.current().attempt == 0:
            raise OSError("flaky")
        return list(gang.current().shard)

    def growing():
        with open(tmp_path / "calls", "a") as calls:
            print(file=calls)
            return [0] * calls.tell()

    for part, complaint in [
        (client.scatter([[7]], workers=["cpu0"])[0], "was lost, and cannot be computed again"),
        (client.submit(growing, workers=["cpu0"]), "had 1 rows, and has 2 now"),
    ]:
        signal = tmp_path / part.key
        handle = gang.submit(client, read_later, signal, data=[part], size=1, retries=1, timeout=90)
        next(handle.reports())
        client.run_on_scheduler(drop_copy, part.key, "cpu0")
        signal.touch()
        with pytest.raises(gang.GangError, match=complaint):
            handle.result()


async def drop_copy(key, name, dask_scheduler):
    address = dask_scheduler.aliases[name]
    await dask_scheduler.rpc(address).free_keys(keys=[key], stimulus_id="test")
    dask_scheduler.release_worker_data(key, address, "test")
