"""What importing dask_rig does to cloudpickle's pickles of a script's definitions."""


def test_a_version_changes_with_what_the_code_uses_and_with_nothing_else(commands):
    source = """
        import dataclasses, enum, functools, pickle, threading
        import cloudpickle, numpy, pandas, torch
        import dask_rig
        from dask_rig.script.versions import version_of

        GRID, TABLE = numpy.asfortranarray(numpy.eye(300)), pandas.DataFrame({"a": ["x"], "b": [1]})
        LAYER, WORDS, LOCK, UNUSED = torch.nn.Linear(2, 2), {"a", "b"}, threading.Lock(), 0

        class Access(enum.Flag):
            READ, WRITE = 1, 2

        @functools.singledispatch
        def size(_):
            return GRID.size

        @dataclasses.dataclass
        class Model:
            access: Access = Access.READ

            def run(self):
                return size(TABLE), LAYER(torch.ones(2)), len(WORDS)

        @functools.cache
        def model():
            with LOCK:
                return Model()

        def versions():
            return version_of(Access), version_of(Model), version_of(model)

        seen = [versions()]
        model().run(), TABLE["a"], TABLE.sum(), Access.READ | Access.WRITE
        assert cloudpickle.loads(cloudpickle.dumps([model, model()])) == [model, Model()]
        pickle.dumps(Model())
        UNUSED = 1
        assert versions() == seen[0]

        for change in [
            "GRID[7, 3] = 5",
            "TABLE.loc[0, 'b'] = 2",
            "LAYER.bias.data += 1",
            "WORDS.add('c')",
            "size.register(int, lambda _: 1)",
            "Model.run.__defaults__ = (1,)",
        ]:
            exec(change)
            access, *others = versions()
            assert access == seen[0][0] and not set(others) & set(sum(seen, ())), change
            seen.append(versions())
    """
    commands.script(source)


def test_processes_that_dask_rig_did_not_start(commands):
    source = """
        import functools, multiprocessing, socket, subprocess, sys
        import cloudpickle
        import dask_rig

        CONNECTION = socket.socket()

        class Point:
            def norm(self):
                return 5

        @functools.cache
        def is_open():
            return CONNECTION.fileno() >= 0

        def call(pickled):
            return cloudpickle.loads(pickled)()

        WITHOUT_DASK_RIG = '''if True:
            import sys, cloudpickle
            sys.modules["dask_rig"] = None
            point = cloudpickle.load(sys.stdin.buffer)
            cloudpickle.dump((point, point.norm()), sys.stdout.buffer)
        '''

        if __name__ == "__main__":
            command, sent = [sys.executable, "-c", WITHOUT_DASK_RIG], cloudpickle.dumps(Point())
            point, norm = cloudpickle.loads(subprocess.check_output(command, input=sent))
            assert (type(point), norm) == (Point, 5)
            # Like a worker of LocalCluster, this child has run the script, and has its globals.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(call, [cloudpickle.dumps(is_open)]) is True
    """
    commands.script(source)
