"""Which device a start takes and what it says, for each kind of install, driver and GPU."""

import ctypes
import shutil

import pytest

from tandem import TandemError
from tandem.commands.doctor import machine_checks as doctor
from tandem.core.config import EngineConfig, ServeConfig, TrainConfig
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.spec_resolution import prepare_spec
from tandem.ops.backend import Backend
from tandem.ops.driver import Driver
from tandem.training.train_mtp import _engine_config
from tests.helpers.fake_driver import MISMATCH, NO_DEVICE, STUB_LIBRARY, fake_gpu_env
from tests.helpers.network_namespace import ROOT

BINDINGS = {"cuda-bindings": "13.0.3"}
NVIDIA = BINDINGS | {"nvidia-cublas": "13.1.0.3", "nvidia-cuda-nvcc": "13.0.88"}
INSTALLS = {
    "cpu": {"paddlepaddle": "3.3.1"},
    "cuda": {"paddlepaddle": "3.3.1"} | NVIDIA,
    "gpu": {"paddlepaddle-gpu": "3.3.1"} | BINDINGS,
    "torch": {"torch": "2.11.0", "nvidia-cublas": "13.1.0.3"} | BINDINGS,
    "cpu and torch": {"paddlepaddle": "3.3.1", "torch": "2.11.0"} | BINDINGS,
    "cpu and torch for the cpu": {"paddlepaddle": "3.3.1", "torch": "2.11.0+cpu"} | BINDINGS,
    "cuda and torch": {"paddlepaddle": "3.3.1", "torch": "2.11.0"} | NVIDIA,
    "paddle for the gpu alone": {"paddlepaddle-gpu": "3.3.1"},
    "torch for cuda 12": {"torch": "2.11.0+cu128", "cuda-bindings": "12.9.4"},
}
FAULTS = {
    "old driver": (
        {"cuda": 12040},
        r"supports CUDA 12\.4, and CUDA 13 is needed; upgrade the driver to release 580",
    ),
    "old card": (
        {"name": "Tesla T4", "capability": 75},
        r"the Tesla T4 has compute capability 7\.5, and the kernels need 8\.0",
    ),
    "half-upgraded driver": ({"init": MISMATCH}, r"SYSTEM_DRIVER_MISMATCH \(803\); .* reboot"),
    "unknown fault": ({"init": 999}, r"failed with error \(999\); see what nvidia-smi says"),
}


@pytest.fixture
def fake_host(fake_driver, monkeypatch):
    """Sets up an install on a machine. Nothing is downloaded or compiled there."""

    def set_up(install, **hardware):
        versions = INSTALLS[install]
        monkeypatch.setattr("tandem.ops.backend._version", lambda name: versions.get(name, ""))
        monkeypatch.setattr("tandem.ops.backend.find_spec", lambda name: name in str(versions))
        monkeypatch.setattr("tandem.ops.driver._LIBRARY", str(fake_driver))
        monkeypatch.setattr(EngineSpec, "fetch_and_build", lambda _: None)
        for name, value in fake_gpu_env(fake_driver, **hardware).items():
            monkeypatch.setenv(name, value)

    return set_up


@pytest.fixture
def llama_8b(tmp_path):
    shutil.copy(ROOT / "benchmarks/shapes/llama-8b.json", tmp_path / "config.json")
    return str(tmp_path)


def start_error(config):
    """The one-line error with which a start is refused."""
    with pytest.raises(TandemError) as raised:
        prepare_spec(config)
    [line] = str(raised.value).splitlines()
    assert line.endswith("--device cpu")
    return line


@pytest.mark.parametrize(
    ("install", "library"),
    [
        ("cuda", "paddle"),
        ("gpu", "paddle"),
        ("torch", "torch"),
        ("cpu and torch", "torch"),
        ("cuda and torch", "paddle"),
    ],
)
def test_an_install_for_a_gpu_uses_it(fake_host, install, library):
    fake_host(install)
    backend = Backend.choose(None, None)
    assert (backend.device, backend.library, backend.notice) == ("cuda", library, "")


def test_bindings_for_cuda_12_need_no_later_driver(fake_host):
    fake_host("torch for cuda 12", cuda=12040)
    assert Backend.choose(None, None) == Backend("cuda", "torch")


@pytest.mark.parametrize("install", ["cpu", "cpu and torch for the cpu"])
def test_an_install_for_the_cpu_says_that_it_leaves_a_gpu_unused(
    fake_host, install, llama_8b, capsys
):
    fake_host(install)
    assert prepare_spec(EngineConfig(model=llama_8b)).device == "cpu"
    assert capsys.readouterr().err == (
        "Using the CPU, since this install cannot use the NVIDIA H100; add the extra cuda, as with "
        "pip install '.[cuda]'.\n"
    )
    prepare_spec(EngineConfig(model=llama_8b, device="cpu"))
    assert not capsys.readouterr().err


def test_any_build_serves_on_a_gpu_when_asked_if_it_has_the_bindings(fake_host):
    fake_host("cpu and torch for the cpu")
    assert Backend.choose("cuda", None) == Backend("cuda", "paddle")
    fake_host("cpu")
    with pytest.raises(TandemError, match="add the extra cuda"):
        Backend.choose("cuda", None)
    fake_host("paddle for the gpu alone")  # the extra cuda would put the other build over it
    with pytest.raises(TandemError, match="add the extra nvidia"):
        Backend.choose(None, None)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("install", ["cuda", "gpu"])
def test_an_install_for_a_gpu_stops_if_it_cannot_use_it(fake_host, install, fault):
    hardware, message = FAULTS[fault]
    fake_host(install, **hardware)
    with pytest.raises(TandemError, match=f"{message}.*, or use --device cpu$"):
        Backend.choose(None, None)
    assert Backend.choose("cpu", None) == Backend("cpu", "paddle")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("install", ["cpu", "torch"])
def test_other_installs_go_on_with_the_cpu_and_say_why(fake_host, install, fault):
    hardware, message = FAULTS[fault]
    fake_host(install, **hardware)
    assert Backend.choose(None, None).device == "cpu"
    with pytest.raises(doctor.Advice, match=f"Using the CPU, since .*{message}"):
        doctor.check_framework(None, None)


@pytest.mark.parametrize(
    ("init", "message"),
    [(NO_DEVICE, "check CUDA_VISIBLE_DEVICES, now '7'"), (STUB_LIBRARY, "no NVIDIA driver")],
)
def test_with_no_gpu_only_an_install_for_a_gpu_says_so(fake_host, monkeypatch, init, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    for install in ("cpu", "torch"):
        fake_host(install, init=init)
        assert Backend.choose(None, None).notice == ""
    fake_host("cuda", init=init)
    with pytest.raises(TandemError, match=message):
        Backend.choose(None, None)


def test_a_model_that_is_too_large_is_refused_with_what_would_fit(fake_host, llama_8b):
    fake_host("cuda", name="NVIDIA L4", capability=89, total=24, free=[23.5])
    assert start_error(ServeConfig(model=llama_8b, prefill=1)) == (
        "the model needs at least 16.0 GiB, but each of 2 actors gets 10.8 GiB of the NVIDIA L4's "
        "24.0 GiB; try fewer actors a card (--prefill 0, or a lower --decode, --max-actors or "
        "--actors-per-device), "
        "--quantization wint8 (9.5 GiB), --quantization wint4 (6.2 GiB), "
        "more cards with --tensor-parallel-size, or --device cpu"
    )
    prepare_spec(ServeConfig(model=llama_8b, prefill=0))
    prepare_spec(ServeConfig(model=llama_8b, prefill=1, quantization="wint8"))
    for room_for_more in ({"max_actors": 2}, {"actors_per_device": 2}):
        assert "each of 2" in start_error(ServeConfig(model=llama_8b, prefill=0, **room_for_more))
        prepare_spec(ServeConfig(model=llama_8b, prefill=0, num_blocks=100, **room_for_more))

    fake_host("cuda", total=12, free=[11.5, 11.5])
    line = start_error(EngineConfig(model=llama_8b, gpu_memory_utilization=0.7))
    assert "an actor gets 8.4 GiB" in line and "wint4" in line and "wint8" not in line
    prepare_spec(EngineConfig(model=llama_8b, tensor_parallel_size=2))


@pytest.mark.parametrize("free", [0, 20])
def test_a_gpu_that_another_program_has_filled_is_refused(fake_host, llama_8b, free):
    fake_host("cuda", free=[free])
    assert start_error(ServeConfig(model=llama_8b, prefill=1)).startswith(
        f"the NVIDIA H100 has only {free}.0 GiB of its 80.0 GiB free, and the model needs at least "
        "31.9 GiB; stop the other programs"
    )


@pytest.mark.parametrize(
    ("gpus", "flags", "roles", "reason"),
    [
        (1, {}, (0, 1, True), "two on the one GPU would take turns"),
        (3, {"tensor_parallel_size": 2}, (0, 1, True), "the 3 GPUs hold only one group of 2"),
        (2, {}, (1, 1, True), ""),
        (1, {"max_actors": 3}, (1, 1, True), ""),
        (1, {"prefill": 1}, (1, 1, False), ""),
        (1, {"min_remote_prefill": 64}, (1, 1, False), ""),
        (3, {"decode": 2}, (1, 2, False), ""),
        (1, {"device": "cpu", "load_format": "dummy"}, (1, 1, False), ""),
    ],
)
def test_the_default_roles_suit_the_gpus(fake_host, llama_8b, capsys, gpus, flags, roles, reason):
    fake_host("cuda", free=[79] * gpus)
    config = prepare_spec(ServeConfig(model=llama_8b, **flags)).config
    assert (config.prefill, config.decode, config.places_by_cost) == roles
    said = capsys.readouterr().err
    assert reason in said and bool(said) == bool(reason)


def test_only_the_gpus_that_actors_will_take_must_have_room(fake_host, llama_8b, fake_driver):
    fake_host("cuda", free=[79, 0])
    prepare_spec(ServeConfig(model=llama_8b, prefill=0))
    prepare_spec(ServeConfig(model=llama_8b, actors_per_device=2))
    assert "has only 0.0 GiB" in start_error(ServeConfig(model=llama_8b))
    assert ctypes.CDLL(fake_driver).contexts() == 0


def test_the_current_gpu_is_found_without_a_failing_driver_call(fake_host, fake_driver):
    """compute-sanitizer's memcheck counts every error status."""
    fake_host("cuda", free=[79, 79])
    library = ctypes.CDLL(fake_driver)
    assert Driver().current_gpu().ordinal == 0
    library.cuCtxPushCurrent_v2(ctypes.c_longlong(2))  # the second GPU's
    try:
        assert Driver().current_gpu().ordinal == 1
    finally:
        library.cuCtxPopCurrent_v2(None)
    assert library.context_errors() == 0


def test_actors_divide_what_other_programs_leave_of_a_gpu(fake_host, llama_8b, capsys):
    fake_host("cuda", free=[40])
    config = ServeConfig(model=llama_8b, prefill=1)
    assert prepare_spec(config).config.gpu_memory_utilization == 0.5
    assert "the actors divide 50% of it and not 90%" in capsys.readouterr().err
    fake_host("cuda", free=[79])
    assert prepare_spec(config).config.gpu_memory_utilization == 0.9
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("install", "device", "library"),
    [("cuda", "cpu", "paddle"), ("gpu", "cuda", "paddle"), ("cuda and torch", "cuda", "torch")],
)
def test_a_head_learns_on_a_gpu_only_with_a_build_for_cuda(
    fake_host, llama_8b, tmp_path, capsys, install, device, library
):
    fake_host(install)
    config = _engine_config(TrainConfig(model=llama_8b, out=tmp_path))
    assert (config.device, config.tensor_library) == (device, library)
    assert ("Using the CPU, since training" in capsys.readouterr().err) == (device == "cpu")
    if device == "cpu":
        with pytest.raises(TandemError, match=r"add the extra torch.*, or use --device cpu"):
            _engine_config(TrainConfig(model=llama_8b, out=tmp_path, device="cuda"))


def test_the_doctor_names_the_gpus(fake_host):
    fake_host("cuda", free=[79, 79])
    assert (
        doctor.check_driver() == "for CUDA 13.0; 2 x NVIDIA H100 (80.0 GiB, compute capability 9.0)"
    )
