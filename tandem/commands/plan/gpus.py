"""The GPUs that `tandem plan` knows. It imports little, since --help needs it."""

from dataclasses import dataclass

from tandem.core.errors import TandemError, short_repr

# What an H100 and an H200 reach of their data sheets' figures, in a large copy and in a sustained
# bfloat16 matmul. The other GPUs are assumed to reach as much.
_BANDWIDTH_SHARE, _MATMUL_SHARE = 0.9, 0.7
LINK_SHARE = 0.78  # assumed, also of the network


@dataclass(frozen=True)
class Gpu:
    """The rates are from NVIDIA's data sheets."""

    name: str
    memory_gib: float  # about what CUDA reports as the total, which is less than the nominal size
    memory_gb_per_second: float
    teraflops: float  # bfloat16, without sparsity
    link_gb_per_second: float  # NVLink or PCIe, in one direction
    sms: int
    has_fp8: bool
    is_hopper: bool = False
    is_measured: bool = False  # Tandem has run on one

    @property
    def total_bytes(self) -> int:
        return int(self.memory_gib * 2**30)

    @property
    def bandwidth(self) -> float:
        return _BANDWIDTH_SHARE * 1e9 * self.memory_gb_per_second

    @property
    def flops(self) -> float:
        return _MATMUL_SHARE * 1e12 * self.teraflops

    @property
    def link_bandwidth(self) -> float:
        return LINK_SHARE * 1e9 * self.link_gb_per_second


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("h100", 79.18, 3350, 989, 450, 132, has_fp8=True, is_hopper=True, is_measured=True),
        Gpu("h200", 139.8, 4800, 989, 450, 132, has_fp8=True, is_hopper=True, is_measured=True),
        Gpu("h800", 79.18, 3350, 989, 200, 132, has_fp8=True, is_hopper=True),
        Gpu("h100-pcie", 79.18, 2000, 756, 64, 114, has_fp8=True, is_hopper=True),
        Gpu("a100", 79.2, 2039, 312, 300, 108, has_fp8=False),
        Gpu("a100-40gb", 39.4, 1555, 312, 300, 108, has_fp8=False),
        Gpu("l40s", 44.4, 864, 362, 32, 142, has_fp8=True),
        Gpu("l4", 22.0, 300, 121, 32, 58, has_fp8=True),
        Gpu("a10", 22.0, 600, 125, 32, 72, has_fp8=False),
        Gpu("rtx4090", 23.5, 1008, 165, 32, 128, has_fp8=True),
    )
}


def find_gpu(name: str) -> Gpu:
    if gpu := GPUS.get(name.lower()):
        return gpu
    raise TandemError(f"--gpu {short_repr(name)} is not known; give one of {', '.join(GPUS)}")
