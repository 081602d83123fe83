"""The arrays of a soak's rank on a simulated GPU."""

import weakref

import numpy as np

from simulated_gpu import Gpu, GpuArray

SLOTS, SLOT_ELEMENTS = 24, 2**16


class Arena:
    """Lends parts of one allocation, as a framework's allocator does."""

    def __init__(self, gpu, client, *, shared):
        self._gpu = gpu
        self._whole = gpu.array(np.zeros(SLOTS * SLOT_ELEMENTS), "plain" if shared else "pooled")
        if shared:
            client.share(self._whole)
        self._free = list(range(SLOTS))

    def filled(self, values):
        slot = self._free.pop(0)
        array = Part(self._gpu, self._whole.address + 4 * SLOT_ELEMENTS * slot, len(values))
        weakref.finalize(array, self._free.append, slot)
        array[:] = values
        return array


class Part(GpuArray):
    def __init__(self, gpu, address, count):
        self._gpu, self.address, self.asked_streams = gpu, address, []
        self.like = np.empty(count, "float32")

    def __setitem__(self, _everything, values):
        self.write(np.broadcast_to(values, self.like.shape))

    def __array__(self, dtype=None, copy=None):
        return self.numpy()


def allocator(client, rank):
    """Returns a function like soak_rank.filled_on_host, for the rank's own GPU."""
    gpu = Gpu(rank)
    arenas = [Arena(gpu, client, shared=shared) for shared in (False, True)]
    return lambda values, shared, _stride: arenas[shared].filled(values)
