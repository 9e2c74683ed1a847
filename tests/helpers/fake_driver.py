"""A fake NVIDIA driver, to test all that happens before a kernel runs."""

import subprocess
from pathlib import Path

from tandem.ops.toolchain import find_cxx

GIB = 1 << 30
NO_DEVICE, STUB_LIBRARY, MISMATCH = 100, 34, 803  # what cuInit may return


def build_driver(folder):
    source, library = Path(__file__).with_suffix(".cc"), folder / "libcuda.so.1"
    subprocess.run([*find_cxx().command, "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def fake_gpu_env(
    driver, name="NVIDIA H100", capability=90, cuda=13000, total=80, free=(79,), init=0
):
    """The environment that configures the driver. Sizes are GiB; each of `free` is one GPU."""
    settings = {
        "NAME": name,
        "CAPABILITY": capability,
        "VERSION": cuda,
        "TOTAL": total * GIB,
        "FREE": " ".join(str(int(size * GIB)) for size in free),
        "GPUS": len(free),
        "INIT": init,
    }
    variables = {f"FAKE_DRIVER_{key}": str(value) for key, value in settings.items()}
    return variables | {"LD_LIBRARY_PATH": str(driver.parent)}
