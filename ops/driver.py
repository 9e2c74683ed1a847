"""What NVIDIA's driver says of this machine's GPUs.

It needs only the standard library, since an install for the CPU has no cuda-bindings, and since
the Makefile runs this file before anything is installed. It then exits with 1 if there is no GPU.
"""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

_LIBRARY = "libcuda.so.1"
_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_OUT_OF_MEMORY, _STUB_LIBRARY, _NO_DEVICE = 2, 34, 100
_REMEDIES = {
    46: "the card may be in exclusive mode, so stop the program that has it",
    802: "start nvidia-fabricmanager",
    803: "its library and its kernel module differ, so reboot or reinstall it",
}


class DriverError(Exception):
    """The message ends with what to try."""


class NoGpu(DriverError):
    """There is no driver, or it shows no GPU."""


@dataclass(frozen=True)
class GpuInfo:
    ordinal: int  # among the visible GPUs
    name: str
    capability: tuple[int, int]
    total_bytes: int


class Driver:
    """libcuda, through ctypes. Creating one fixes CUDA_VISIBLE_DEVICES for this process."""

    def __init__(self) -> None:
        absent = NoGpu("no NVIDIA driver was found; install one, or give the container its GPUs")
        try:
            self._cuda = ctypes.CDLL(_LIBRARY)
        except OSError:
            raise absent from None
        status = self._cuda.cuInit(0)
        if status == _STUB_LIBRARY:
            raise absent
        if status == _NO_DEVICE:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            check = "nvidia-smi" if visible is None else f"CUDA_VISIBLE_DEVICES, now {visible!r}"
            raise NoGpu(f"the NVIDIA driver shows no GPU; check {check}")
        self._check(status)

    def cuda_version(self) -> tuple[int, int]:
        """The newest CUDA version that the driver supports."""
        self._check(self._cuda.cuDriverGetVersion(byref(version := c_int())))
        return version.value // 1000, version.value % 1000 // 10

    def gpus(self) -> list[GpuInfo]:
        self._check(self._cuda.cuDeviceGetCount(byref(count := c_int())))
        return [self._describe_gpu(ordinal) for ordinal in range(count.value)]

    def current_gpu(self) -> GpuInfo:
        """The first GPU, unless the calling thread already works on another."""
        # With no context cuCtxGetDevice fails, which compute-sanitizer would count as an error.
        cuda, context, device = self._cuda, c_void_p(), c_int()
        cuda.cuCtxGetCurrent(byref(context))
        has_context = bool(context) and cuda.cuCtxGetDevice(byref(device)) == 0
        return self._describe_gpu(device.value if has_context else 0)

    def free_bytes(self, gpu: GpuInfo) -> int:
        """The GPU's free memory once this process has a context on it, or 0 if no context fits. The
        context ends here unless the process already uses the GPU."""
        cuda, device, context = self._cuda, self._device(gpu.ordinal), c_void_p()
        if (status := cuda.cuDevicePrimaryCtxRetain(byref(context), device)) == _OUT_OF_MEMORY:
            return 0
        self._check(status)
        try:
            self._check(cuda.cuCtxPushCurrent_v2(context))
            status = cuda.cuMemGetInfo_v2(byref(free := c_size_t()), byref(c_size_t()))
            cuda.cuCtxPopCurrent_v2(byref(context))
        finally:
            cuda.cuDevicePrimaryCtxRelease_v2(device)
        self._check(status)
        return free.value

    def _describe_gpu(self, ordinal: int) -> GpuInfo:
        cuda, device = self._cuda, self._device(ordinal)
        name, major, minor, total = ctypes.create_string_buffer(256), c_int(), c_int(), c_size_t()
        self._check(cuda.cuDeviceGetName(name, len(name), device))
        for value, attribute in zip((major, minor), _CAPABILITY, strict=True):
            self._check(cuda.cuDeviceGetAttribute(byref(value), attribute, device))
        self._check(cuda.cuDeviceTotalMem_v2(byref(total), device))
        return GpuInfo(ordinal, name.value.decode(), (major.value, minor.value), total.value)

    def _device(self, ordinal: int) -> c_int:
        self._check(self._cuda.cuDeviceGet(byref(device := c_int()), ordinal))
        return device

    def _check(self, status: int) -> None:
        if status:
            self._cuda.cuGetErrorName(status, byref(name := c_char_p()))
            raise DriverError(
                f"the NVIDIA driver failed with {(name.value or b'error').decode()} ({status}); "
                + _REMEDIES.get(status, "see what nvidia-smi says")
            )


if __name__ == "__main__":
    try:
        Driver()
    except DriverError as error:  # a broken driver counts as a GPU, and the start will say more
        sys.exit(isinstance(error, NoGpu))
