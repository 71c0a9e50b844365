"""A stand-in for libcuda and libcupti at the level of their C calls. Device memory is host memory.

A kernel is a Python function of the module's text, the launch's configuration and its parameters.
"""

import ctypes
import hashlib
import re
import struct

import numpy as np

from unrace.card.cupti import calls
from unrace.card.driver import Driver, Shape
from unrace.isa.ptx.parser import parse

INVALID_VALUE, LAUNCH_FAILED = 1, 719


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
        if not name.startswith("cu"):
            raise AttributeError(name)
        implementation = getattr(type(self), "_" + name, lambda *_: 0)

        def call(*arguments):
            if self.is_dead and name != "cuGetErrorString":
                return LAUNCH_FAILED
            plain = (each.value if isinstance(each, ctypes.c_uint64) else each for each in arguments)
            return implementation(self, *(getattr(each, "_obj", each) for each in plain)) or 0

        return call

    def _handle(self, value):
        self.objects.append(value)
        return len(self.objects) - 1

    def _cuGetErrorString(self, status, text):
        text.value = b"unspecified launch failure" if status == LAUNCH_FAILED else b"invalid argument"

    def _cuDevicePrimaryCtxRetain(self, context, _):
        context.value = 1

    def _cuStreamCreate(self, stream, _):
        stream.value = self._handle("stream")

    def _cuStreamIsCapturing(self, _, status):
        status.value = int(self.is_recording)

    def _cuDeviceGetName(self, name, *_):
        name.value = b"Fake H100"

    def _cuDeviceGetAttribute(self, result, attribute, _):
        result.value = {16: 132, 75: 9, 76: 0, 97: 232448}[attribute]

    def _cuMemAlloc_v2(self, result, size):
        block = np.zeros(max(size, 1 << 18), np.uint8)  # large enough to be mapped, and so at a high address
        result.value = block.ctypes.data
        self.memory[result.value] = block[:size]

    def _cuMemGetAddressRange_v2(self, start, size, address):
        for base, block in self.memory.items():
            if base <= address < base + len(block):
                start.value, size.value = base, len(block)
                return 0
        return INVALID_VALUE

    def _cuMemcpyHtoD_v2(self, destination, source, size, _stream=0):
        ctypes.memmove(destination, source, size)

    _cuMemcpyDtoD_v2 = _cuMemcpyDtoHAsync_v2 = _cuMemcpyHtoD_v2

    def _cuMemsetD8Async(self, address, byte, size, _):
        ctypes.memset(address, byte, min(size, 1 << 20))

    def _cuModuleLoadData(self, module, image):
        module.value = self._handle(image.decode(errors="replace"))
        self._hear(19, calls.LoadCall(ctypes.pointer(module), ctypes.cast(image, ctypes.c_void_p)))

    def _cuModuleGetFunction(self, function, module, name):
        is_text = ".entry" in self.objects[module] and "ELF" not in self.objects[module][:4]
        parameters = parse(self.objects[module]).functions[name.decode()].params if is_text else []
        function.value = self._handle((module, name, [each.size_bytes for each in parameters]))

    def _cuKernelGetLibrary(self, *_):
        return INVALID_VALUE

    def _cuFuncGetModule(self, module, function):
        module.value = self.objects[function][0]

    def _cuFuncGetName(self, name, function):
        name.value = self.objects[function][1]

    def _cuFuncGetAttribute(self, result, _attribute, function):
        found = re.search(r"\.target sm_(\d+)", self.objects[self.objects[function][0]])
        result.value = int(found[1]) if found else 90

    def _cuFuncGetParamInfo(self, function, position, offset, size):
        sizes = self.objects[function][2]
        if position >= len(sizes):
            return INVALID_VALUE
        offset.value, size.value = sum(sizes[:position]), sizes[position]
        return 0

    def _cuTensorMapEncodeTiled(self, address, data_type, rank, base, shape, strides, box, steps, *codes):
        ctypes.memmove(
            address, hashlib.shake_128(struct.pack("<Q", base) + bytes(shape) + bytes(box)).digest(128), 128
        )
        self._hear(
            697, calls.EncodeCall(address, data_type, rank, base, shape, strides, box, steps, *codes[:2])
        )

    def _cuLaunchKernelEx(self, config, function, pointers, _extra):
        module, name, sizes = self.objects[function]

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

        return self._hear(652, calls.LaunchExCall(ctypes.pointer(config), function, pointers), run)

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
        ours = ("libcuda", "libcupti")
        monkeypatch.setattr(
            ctypes,
            "CDLL",
            lambda name, *rest, **more: (
                self if any(each in str(name) for each in ours) else load(name, *rest, **more)
            ),
        )
        monkeypatch.setattr("unrace.card.replay.repeater.assemble", lambda ptx, *_: ptx.encode())
        monkeypatch.setattr("unrace.card.replay.session.Child", InProcess)
        monkeypatch.setattr("unrace.api.on_gpu.Child", InProcess)
        return self
