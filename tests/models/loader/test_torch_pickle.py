"""Files from `torch.save` are read as PyTorch reads them, and none of their code runs."""

import os
import zipfile

import pytest
import torch

from tandem import TandemError
from tandem.core.weight_files import TORCH_FILE
from tandem.models.loader.checkpoint import read_header


@pytest.fixture
def path(tmp_path):
    return tmp_path / TORCH_FILE


def test_a_state_dict_is_read_with_its_views_and_types(path):
    whole, state = torch.randn(6, 8), torch.nn.Linear(3, 5).half().state_dict(keep_vars=True)
    state |= {"rows": whole[2:5], "transposed": whole.T, "ids": torch.arange(7)}
    state["rounded"] = whole.bfloat16()
    torch.save(state, path)
    found = {tensor.name: torch.tensor(tensor.read()) for tensor in read_header(path)}
    found["rounded"] = found["rounded"].view(torch.bfloat16)
    torch.testing.assert_close(found, dict(state), rtol=0, atol=0)


def test_a_pickle_that_calls_a_function_is_refused_before_it_does(path, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"fc.weight": MakesAFolder()}, path)
    with pytest.raises(TandemError, match=r"names '\w+.mkdir', which Tandem does not load"):
        read_header(path)
    assert not (tmp_path / "made").exists()


def rewrite(path, change=lambda name, data: data, **options):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


STATE = {"weight": torch.ones(40, 40)}
DAMAGE = {
    "before 1.6": lambda p: torch.save(STATE, p, _use_new_zipfile_serialization=False),
    "more than a state dict": lambda p: torch.save({"model": STATE}, p),
    "weight is strided": lambda p: torch.save({"weight": STATE["weight"][:, ::2]}, p),
    "or compressed": lambda p: rewrite(p, compression=zipfile.ZIP_DEFLATED),
    "has 8 bytes for shape": lambda p: rewrite(p, lambda n, x: x[:8] if "/data/" in n else x),
    "big-endian": lambda p: rewrite(p, lambda n, x: b"big" if "byteorder" in n else x),
    "is damaged": lambda p: os.truncate(p, 3000),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_what_cannot_be_read_in_place_is_refused(path, message):
    torch.save(STATE, path)
    DAMAGE[message](path)
    with pytest.raises(TandemError, match=message):
        read_header(path)


@pytest.mark.parametrize(
    ("described", "message"),
    [
        (b"}r\0\0\0\2", "a memo index of 33,554,432"),
        (b"}K\1" + b"\x85" * 1_000_000 + b"K\1s", "over 1,000 parts"),  # a key of nested tuples
        (b"}K\1" + b"2\x86" * 60 + b"K\1s", "over 1,000 parts"),  # each holds the last one twice
        (b"}K\1" + b"q\0h\0\x86" * 60 + b"K\1s", "over 1,000 parts"),  # the same through the memo
    ],
    ids=["memo", "deep", "copied", "shared"],
)
@pytest.mark.parametrize("name", [TORCH_FILE, "model_state.pdparams"])
def test_a_small_pickle_cannot_take_the_process_down(tmp_path, name, described, message):
    path, whole = tmp_path / name, b"\x80\2" + described + b"."
    if name == TORCH_FILE:
        torch.save(STATE, path)
        rewrite(path, lambda member, data: whole if member.endswith("data.pkl") else data)
    else:
        path.write_bytes(whole)
    with pytest.raises(TandemError, match=message):
        read_header(path)
