"""Choosing the device and the tensor library, without importing either library."""

from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tandem.core.config import DeviceName, LibraryName
from tandem.core.errors import TandemError
from tandem.ops.build import MIN_CAPABILITY, Target, build, locate
from tandem.ops.device import CpuDevice, Device
from tandem.ops.driver import Driver, DriverError, NoGpu
from tandem.ops.tensor_library import open_library

_MIN_DRIVER_RELEASES = {12: 525, 13: 580}  # by the major versions of CUDA that the extras admit
_NVIDIA_EXTRA = ("cuda-bindings", "nvidia-cublas", "nvidia-cuda-nvcc")  # pip records no extras


@dataclass(frozen=True)
class Backend:
    device: DeviceName
    library: LibraryName
    notice: str = field(default="", compare=False)  # why a GPU that is present goes unused

    @classmethod
    def choose(cls, device: DeviceName | None, library: LibraryName | None) -> "Backend":
        """Picks whichever of the two is None. An install that is meant for a GPU does not fall back
        on the CPU. PyTorch's usual build is for CUDA even on a host with no GPU, so it does."""
        installed = _find_installed(library)
        if device == "cpu":
            return cls("cpu", installed[0])
        has_extra = all(map(_version, _NVIDIA_EXTRA))
        for_gpu = [name for name in installed if has_extra or is_built_for_cuda(name)]
        needs_gpu = device == "cuda" or has_extra or "paddle" in for_gpu
        try:
            _check_gpu(is_installed=needs_gpu or bool(for_gpu))
        except DriverError as error:
            if needs_gpu:
                raise TandemError(f"{error}, or use --device cpu") from None
            is_silent = isinstance(error, NoGpu)
            return cls("cpu", installed[0], "" if is_silent else f"Using the CPU, since {error}.")
        return cls("cuda", (for_gpu or installed)[0])

    def check_compilers(self) -> None:
        """Raises now the error that `build` would raise for a missing compiler."""
        locate(self._target())

    def build(self) -> Path:
        """Compiles the kernels, unless they are cached."""
        return build(self._target())

    def open(self, threads: int, deterministic: bool = False, ordinal: int = 0) -> Device:
        """Opens the device. `ordinal` picks among the visible GPUs."""
        library = open_library(self.library, self.device, ordinal)
        if self.device == "cpu":
            return CpuDevice(library, threads)
        from tandem.ops.cuda import CudaDevice

        return CudaDevice(library, threads, deterministic, ordinal)

    def _target(self) -> Target:
        if self.device == "cpu":
            return Target.cpu()
        return Target.cuda(Driver().current_gpu().capability)


def is_built_for_cuda(library: LibraryName) -> bool:
    """Serving does not need that, since the library stays on the host. Training on a GPU does."""
    version = _version("paddlepaddle-gpu" if library == "paddle" else "torch")
    return bool(version) and not version.endswith("+cpu")


def _find_installed(wanted: LibraryName | None) -> list[LibraryName]:
    names: list[LibraryName] = [wanted] if wanted else ["paddle", "torch"]
    if installed := [name for name in names if find_spec(name)]:
        return installed
    raise TandemError(
        f"{' or '.join(names)} must be installed; install Tandem with the extra cpu or cuda "
        "for Paddle, or torch for PyTorch"
    )


def _check_gpu(is_installed: bool) -> None:
    """Raises if the GPU is unusable, naming the problem that is hardest to fix."""
    driver = Driver()
    gpu, bindings = driver.current_gpu(), _version("cuda-bindings")
    if gpu.capability < MIN_CAPABILITY:
        raise DriverError(
            "the {} has compute capability {}.{}, and the kernels need {}.{} or more; choose "
            "another card with CUDA_VISIBLE_DEVICES".format(
                gpu.name, *gpu.capability, *MIN_CAPABILITY
            )
        )
    major, minor = driver.cuda_version()
    needed = int(bindings.partition(".")[0]) if bindings else max(_MIN_DRIVER_RELEASES)
    if major < needed:
        raise DriverError(
            f"the driver of the {gpu.name} supports CUDA {major}.{minor}, and CUDA {needed} is "
            f"needed; upgrade the driver to release {_MIN_DRIVER_RELEASES[needed]} or later"
        )
    if not (is_installed and bindings):
        extra = "nvidia" if is_built_for_cuda("paddle") else "cuda"
        raise DriverError(
            f"this install cannot use the {gpu.name}; add the extra {extra}, as with "
            f"pip install '.[{extra}]'"
        )


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""
