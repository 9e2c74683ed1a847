"""GPU memory that can be given back while its addresses stay reserved, so graphs remain valid."""

import os
import socket
import struct
import threading
import uuid
import weakref
from contextlib import suppress
from typing import Any, Self

from cuda.bindings import driver, runtime

_FILE = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_CREDENTIALS = struct.Struct("3i")  # struct ucred
_SOCKET_SECONDS = 5


class OutOfMemory(RuntimeError):
    pass


def _check(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemory(f"CUDA: {status.name}")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA: {status.name}")
    return values[0] if values else None


def is_supported(ordinal: int) -> bool:
    attributes = driver.CUdevice_attribute
    needed = (
        attributes.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        attributes.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    )
    return all(_check(driver.cuDeviceGetAttribute(each, ordinal)) for each in needed)


class VirtualMemory:
    """A range of addresses. It starts with no memory behind it."""

    def __init__(self, ordinal: int, size: int) -> None:
        self._ordinal = ordinal
        self._properties = properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _FILE
        self._locate(properties.location)
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        unit = _check(driver.cuMemGetAllocationGranularity(properties, least))
        self.size: int = -(-size // unit) * unit
        self.address = int(_check(driver.cuMemAddressReserve(self.size, 0, 0, 0)))
        self._handles: list[Any] = []  # one while it is mapped
        weakref.finalize(
            self, _free, ordinal, self.address, self.size, self._handles
        ).atexit = False

    @classmethod
    def open_shared(cls, ordinal: int, name: bytes) -> Self:
        """Maps what another process has behind its range now. `name` is from its `share`."""
        try:
            with socket.socket(socket.AF_UNIX) as peer:
                peer.settimeout(_SOCKET_SECONDS)
                peer.connect(name)
                size, (file,), *_ = socket.recv_fds(peer, 8, 1)
        except (OSError, ValueError) as error:
            raise RuntimeError(f"its memory was not handed over ({error})") from error
        try:
            memory = cls(ordinal, int.from_bytes(size))
            memory._attach(_check(driver.cuMemImportFromShareableHandle(file, _FILE)))
        finally:
            os.close(file)
        return memory

    def map(self) -> None:
        if not self._handles:
            self._attach(_check(driver.cuMemCreate(self.size, self._properties, 0)))

    def unmap(self) -> None:
        """No work may be using it. The memory is free once peers have unmapped it too."""
        _unmap(self.address, self.size, self._handles)

    def share(self) -> bytes:
        """Such memory passes between processes only as a file descriptor. So this listens on an
        abstract Unix socket, whose name it returns, and gives one to any process of our user."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(name := f"\0tandem-pool-{uuid.uuid4().hex}".encode())
        listener.listen()
        threading.Thread(target=self._hand_out, args=(listener,), daemon=True).start()
        return name

    def _hand_out(self, listener: socket.socket) -> None:
        runtime.cudaSetDevice(self._ordinal)
        while True:
            with listener.accept()[0] as peer, suppress(OSError, RuntimeError):
                found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                for handle in (
                    self._handles if _CREDENTIALS.unpack(found)[1] == os.geteuid() else ()
                ):
                    file = int(_check(driver.cuMemExportToShareableHandle(handle, _FILE, 0)))
                    try:
                        socket.send_fds(peer, [self.size.to_bytes(8)], [file])
                    finally:
                        os.close(file)

    def _attach(self, handle: Any) -> None:
        self._handles.append(handle)
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        try:
            _check(driver.cuMemMap(self.address, self.size, 0, handle, 0))
            _check(driver.cuMemSetAccess(self.address, self.size, [access], 1))
        except RuntimeError:
            self.unmap()
            raise

    def _locate(self, location: Any) -> None:
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._ordinal


def _unmap(address: int, size: int, handles: list[Any]) -> None:
    while handles:
        driver.cuMemUnmap(address, size)
        driver.cuMemRelease(handles.pop())


def _free(ordinal: int, address: int, size: int, handles: list[Any]) -> None:
    require_context(ordinal)
    runtime.cudaDeviceSynchronize()  # as cudaFree does
    _unmap(address, size, handles)
    driver.cuMemAddressFree(address, size)


def require_context(ordinal: int) -> None:
    """A finalizer runs on any thread. If that has no context, CUDA would make one on GPU 0."""
    status, context = driver.cuCtxGetCurrent()
    if status != driver.CUresult.CUDA_SUCCESS or not int(context):
        runtime.cudaSetDevice(ordinal)
