"""A tiny array library on the CUDA driver, and the adapter that lets the store spill it."""

import weakref

import numpy
from cuda.bindings import driver

from dask_rig.store import Adapter, Span, register_adapter


def checked(reply):
    if reply[0]:
        raise RuntimeError(reply[0].name)
    return reply[-1]


class Memory:
    #: Asked to free some memory when an allocation fails.
    make_room = staticmethod(lambda size: False)

    def __init__(self, size):
        while (reply := driver.cuMemAlloc(max(size, 1)))[0] and Memory.make_room(size):
            pass
        self.pointer, self.size = int(checked(reply)), size
        weakref.finalize(self, driver.cuMemFree, self.pointer)


class Vector:
    """Bytes on the GPU: all of a Memory, or a view of part of it."""

    def __init__(self, memory, offset=0, size=None):
        self.memory, self.offset = memory, offset
        self.pointer, self.size = memory.pointer + offset, memory.size if size is None else size

    @classmethod
    def full(cls, size, byte):
        vector = cls(Memory(size))
        checked(driver.cuMemsetD8(vector.pointer, byte, size))
        return vector

    def to_numpy(self):
        array = numpy.empty(self.size, "u1")
        checked(driver.cuMemcpyDtoH(array, self.pointer, self.size))
        return array


class VectorAdapter(Adapter):
    def handles(self, cls):
        return cls is Vector

    def take_apart(self, value):
        return None, [Span(value.pointer, value.size, value)]

    def allocate(self, size, device):
        memory = Memory(size)
        return Span(memory.pointer, size, memory, device)

    def put_together(self, description, parts):
        return Vector(*parts[0])

    # The rest is optional.

    def allocations(self, value):
        return [Span(value.memory.pointer, value.memory.size)]

    def hook_allocator(self, make_room):
        Memory.make_room = staticmethod(make_room)


register_adapter(VectorAdapter)
