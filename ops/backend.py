"""Choosing the device and the tensor library, without importing either library."""

from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tandem.core.config import DeviceName, LibraryName
from tandem.core.errors import TandemError
from tandem.ops.build import Target, build
from tandem.ops.device import CpuDevice, Device
from tandem.ops.libraries import open_library


@dataclass(frozen=True)
class Backend:
    device: DeviceName
    library: LibraryName

    @classmethod
    def choose(cls, device: DeviceName | None, library: LibraryName | None) -> "Backend":
        names: list[LibraryName] = [library] if library else ["paddle", "torch"]
        installed = [name for name in names if find_spec(name)]
        if not installed:
            raise TandemError(
                f"{' or '.join(names)} must be installed; install Tandem with the extra cpu or gpu "
                "for Paddle, or torch for PyTorch"
            )
        with_cuda = [name for name in installed if _is_built_for_cuda(name)]
        if device != "cpu" and with_cuda and gpu_capability():
            return cls("cuda", with_cuda[0])
        if device == "cuda":
            lack = "a visible GPU and cuda-bindings" if with_cuda else "the extra gpu or torch"
            raise TandemError(f"--device cuda needs {lack}; use --device cpu otherwise")
        return cls("cpu", installed[0])

    def build(self) -> Path:
        """Compiles the kernels, unless they are cached."""
        capability = gpu_capability() if self.device == "cuda" else None
        return build(Target.cuda(capability) if capability else Target.cpu())

    def open(self, threads: int, deterministic: bool = False) -> Device:
        library = open_library(self.library, self.device)
        if self.device == "cpu":
            return CpuDevice(library, threads)
        from tandem.ops.cuda import CudaDevice

        return CudaDevice(library, deterministic)


def gpu_capability() -> tuple[int, int] | None:
    """The first visible card's compute capability, if there is one."""
    try:
        from tandem.ops.cuda import capability

        return capability()
    except (ImportError, RuntimeError):  # no cuda-bindings, no driver or no card
        return None


def _is_built_for_cuda(library: LibraryName) -> bool:
    try:
        version = metadata.version("paddlepaddle-gpu" if library == "paddle" else "torch")
    except metadata.PackageNotFoundError:
        return False
    return not version.endswith("+cpu")
