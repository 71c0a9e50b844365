"""A stand-in for the driver's bindings and for libcupti. Device memory is host memory.

A kernel is a Python function of the module's text, the launch's configuration and its parameters.
"""

import ctypes
import hashlib
import re
import struct

import numpy as np
from cuda.bindings import driver as bindings

from unrace.card.cupti import calls
from unrace.card.driver import Driver
from unrace.isa.ptx.parser import parse
from unrace.sources.cuda.shapes import LaunchConfig, Shape

INVALID_VALUE, LAUNCH_FAILED = 1, 719


class InvalidValue(Exception):
    pass


def floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def _digest(_text, _config, data, size, total):
    digest = hashlib.sha256(ctypes.string_at(data, size)).digest()
    ctypes.memmove(total, digest, 8)


class FakeGpu:
    def __init__(self, **kernels):
        self.kernels = {"digest": _digest, **kernels}
        self.memory, self.objects, self.launched = {}, [None], []
        self.is_dead = self.is_recording = False
        self.callback, self.enabled = None, set()
        self.driver = Driver(self)

    def __getattr__(self, name):
        if not re.match("cu[A-Z]|cupti", name):
            return getattr(bindings, name)
        implementation = getattr(type(self), "_" + name, lambda *_: None)

        def call(*arguments):
            if name.startswith("cupti"):
                return implementation(self, *arguments)
            if self.is_dead and name not in ("cuGetErrorString", "cuDriverGetVersion"):
                return (LAUNCH_FAILED,)
            try:
                results = implementation(self, *arguments)
            except InvalidValue:
                return (INVALID_VALUE,)
            return (0, *results) if isinstance(results, tuple) else (0, results)

        return call

    def _handle(self, value):
        self.objects.append(value)
        return len(self.objects) - 1

    def _cuGetErrorString(self, status):
        return b"unspecified launch failure" if status == LAUNCH_FAILED else b"invalid argument"

    def _cuDevicePrimaryCtxRetain(self, _):
        return 1

    def _cuCtxGetDevice(self):
        return 0

    def _cuStreamCreate(self, _):
        return self._handle("stream")

    def _cuStreamGetFlags(self, _):
        return 1

    def _cuStreamIsCapturing(self, _):
        return int(self.is_recording)

    def _cuDeviceGetName(self, size, _):
        return b"Fake H100\0".ljust(size)

    def _cuDeviceGetAttribute(self, attribute, _):
        return {16: 132, 75: 9, 76: 0, 97: 232448}[attribute]

    def _cuMemAlloc(self, size):
        block = np.zeros(max(size, 1 << 18), np.uint8)  # large enough to be mapped, and so at a high address
        self.memory[block.ctypes.data] = block[:size]
        return block.ctypes.data

    def _cuMemGetAddressRange(self, address):
        for base, block in self.memory.items():
            if base <= address < base + len(block):
                return base, len(block)
        raise InvalidValue

    def _cuMemcpyHtoD(self, destination, source, size):
        ctypes.memmove(destination, source, size)

    _cuMemcpyDtoD = _cuMemcpyHtoD

    def _cuMemcpyDtoHAsync(self, destination, source, size, _stream):
        destination[:] = ctypes.string_at(source, size)

    def _cuMemsetD8Async(self, address, byte, size, _):
        ctypes.memset(address, byte, min(size, 1 << 20))

    def _cuModuleLoadData(self, image):
        module = ctypes.c_void_p(self._handle(image.decode(errors="replace")))
        self._hear(19, calls.LoadCall(ctypes.pointer(module), ctypes.cast(image, ctypes.c_void_p)))
        return module.value

    def _cuModuleGetFunction(self, module, name):
        is_text = ".entry" in self.objects[module] and "ELF" not in self.objects[module][:4]
        parameters = parse(self.objects[module]).functions[name.decode()].params if is_text else []
        return self._handle((module, name, [each.size_bytes for each in parameters]))

    def refuse(self, *_):
        raise InvalidValue

    _cuKernelGetLibrary = _cuLibraryGetKernel = refuse

    def _cuFuncGetModule(self, function):
        return self.objects[function][0]

    def _cuFuncGetName(self, function):
        return self.objects[function][1]

    def _cuFuncGetAttribute(self, _attribute, function):
        found = re.search(r"\.target sm_(\d+)", self.objects[self.objects[function][0]])
        return int(found[1]) if found else 90

    def _cuFuncGetParamInfo(self, function, position):
        sizes = self.objects[function][2]
        if position >= len(sizes):
            raise InvalidValue
        return sum(sizes[:position]), sizes[position]

    def _cuTensorMapEncodeTiled(self, data_type, rank, base, shape, strides, box, steps, *codes):
        shape, strides = ((ctypes.c_uint64 * rank)(*map(int, each)) for each in (shape, strides))
        box, steps = ((ctypes.c_uint * rank)(*map(int, each)) for each in (box, steps))
        address = (encoded := bindings.CUtensorMap()).getPtr()
        ctypes.memmove(
            address, hashlib.shake_128(struct.pack("<Q", base) + bytes(shape) + bytes(box)).digest(128), 128
        )
        self._hear(
            697, calls.EncodeCall(address, data_type, rank, base, shape, strides, box, steps, *codes[:2])
        )
        return encoded

    def _cuLaunchKernelEx(self, given, function, address, _extra):
        module, name, sizes = self.objects[function]
        config = LaunchConfig.from_address(given.getPtr())
        pointers = (ctypes.c_void_p * len(sizes)).from_address(address)

        def run():
            if not all(config.grid):
                return INVALID_VALUE
            self.launched.append((name.decode(), config.stream, config.attribute_count))
            values = [
                int.from_bytes(ctypes.string_at(*each), "little")
                for each in zip(pointers, sizes, strict=True)
            ]
            self.kernels.get(name.decode(), lambda *_: None)(self.objects[module], config, *values)
            return 0

        if self._hear(652, calls.LaunchExCall(ctypes.pointer(config), function, pointers), run):
            raise InvalidValue

    def _cuptiSubscribe(self, _subscriber, callback, _):
        self.callback = callback

    def _cuptiEnableCallback(self, _on, _subscriber, _domain, call):
        self.enabled.add(call)

    def _cuptiUnsubscribe(self, _):
        self.enabled.clear()

    def _hear(self, call, parameters, work=lambda: 0):
        status = ctypes.c_int()
        for is_exit in (0, 1):
            status.value = work() if is_exit else 0
            if call in self.enabled:
                data = calls.CallbackData(
                    is_exit, b"", ctypes.addressof(parameters), ctypes.pointer(status), None, 1
                )
                self.callback(None, 1, call, ctypes.pointer(data))
        return status.value

    def start(self, function, *parameters, grid=(1, 1, 1), **shape):
        self.driver.launch(function, Shape(grid, (128, 1, 1), **shape), parameters)

    def install(self, monkeypatch):
        """Stands in for the libraries, the assembler and the child process."""
        gpu = self

        class InProcess:
            def __init__(self, factory, *arguments, deadline):
                gpu.is_dead = False
                self.host = factory(*arguments)

            def call(self, method, *arguments):
                return getattr(self.host, method)(*arguments)

            def close(self, *_):
                pass

            __enter__, __exit__ = lambda self: self, close

        load = ctypes.CDLL
        monkeypatch.setattr(
            ctypes,
            "CDLL",
            lambda name, *rest, **more: self if "libcupti" in str(name) else load(name, *rest, **more),
        )
        monkeypatch.setattr("cuda.bindings.driver", self)
        monkeypatch.setattr("unrace.card.replay.repeater.assemble", lambda ptx, *_: ptx.encode())
        monkeypatch.setattr("unrace.card.replay.session.Child", InProcess)
        monkeypatch.setattr("unrace.card.stressing.stress.Child", InProcess)
        return self
