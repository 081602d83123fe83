"""The simulated CUDA driver, for a rank's process. tests/sim describes it."""

import ctypes
import os
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

import gradbus
from harness import ROOT

DRIVER = ROOT / "build/test/libcuda.so.1"


def variables_for(folder):
    """Returns those with which daemons and ranks share a simulated machine in `folder`."""
    return {
        "GRADBUS_SIM_DIR": str(folder),
        "LD_LIBRARY_PATH": f"{DRIVER.parent}:{os.environ['LD_LIBRARY_PATH']}",
        "GRADBUS_NCCL": str(DRIVER),
    }


def capsule_pointer(capsule, name):
    prototype = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


class DLTensorHead(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("device_type", ctypes.c_int32))


class Gpu:
    def __init__(self, ordinal=0):
        self.driver = ctypes.CDLL(str(DRIVER))
        context, word = c_void_p(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), ordinal)
        self.call("cuCtxPushCurrent_v2", context)
        self.call("cuMemHostAlloc", byref(word), c_size_t(8), 2)
        self._resumed = c_uint64.from_address(word.value)
        self._resumed.value = 0

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def new_stream(self):
        stream = c_void_p()
        self.call("cuStreamCreateWithPriority", byref(stream), 1, 0)
        return stream.value

    def pause(self, stream):
        address = c_uint64()
        self.call("cuMemHostGetDevicePointer_v2", byref(address), byref(self._resumed), 0)
        self.call("cuStreamWaitValue64_v2", c_void_p(stream), address, c_uint64(1), 0)

    def resume(self):
        self._resumed.value = 1

    def is_idle(self, stream):
        return self.driver.cuStreamQuery(c_void_p(stream)) == 0

    def synchronize(self, stream):
        self.call("cuStreamSynchronize", c_void_p(stream))

    def copy(self, target, source, nbytes, stream):
        addresses = c_uint64(target), c_uint64(source)
        self.call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(nbytes), c_void_p(stream))

    def order(self, earlier, later):
        """Has the stream `later` wait for the work that `earlier` now has."""
        event = c_void_p()
        self.call("cuEventCreate", byref(event), 2)
        self.call("cuEventRecord", event, c_void_p(earlier))
        self.call("cuStreamWaitEvent", c_void_p(later), event, 0)

    def capture(self, stream, body):
        """Captures what `body` queues on the stream, and returns a function that replays it."""
        graph, executable = c_void_p(), c_void_p()
        self.call("cuStreamBeginCapture_v2", c_void_p(stream), 0)
        body()
        self.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        return lambda: self.call("cuGraphLaunch", executable, c_void_p(stream))

    def array(self, values, kind="shared"):
        """`kind` is "shared" with the daemon, "plain" without that, or "pooled"."""
        array = GpuArray(self, np.asarray(values, "float32"), kind == "pooled")
        if kind == "shared":
            gradbus.connect().share(array)
            array.asked_streams.clear()
        return array


class GpuArray:
    """Offers DLPack, as CuPy's and JAX's arrays do."""

    def __init__(self, gpu, values, pooled):
        self._gpu, self.like, self.asked_streams = gpu, values, []
        address, size = c_uint64(), c_size_t(values.nbytes)
        gpu.call("cuMemAllocAsync" if pooled else "cuMemAlloc_v2", byref(address), size, None)
        self.address = address.value
        self.write(values)

    def write(self, values):
        values = np.ascontiguousarray(values, self.like.dtype)
        source, size = c_void_p(values.ctypes.data), c_size_t(values.nbytes)
        self._gpu.call("cuMemcpyHtoD_v2", c_uint64(self.address), source, size)

    def read(self):
        return self.numpy().tolist()

    def numpy(self):
        values = np.empty_like(self.like)
        target, size = c_void_p(values.ctypes.data), c_size_t(values.nbytes)
        self._gpu.call("cuMemcpyDtoH_v2", target, c_uint64(self.address), size)
        return values

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        self.asked_streams.append(stream)
        capsule = self.like.__dlpack__()
        tensor = DLTensorHead.from_address(capsule_pointer(capsule, b"dltensor"))
        tensor.data, tensor.device_type = self.address, 2
        return capsule
