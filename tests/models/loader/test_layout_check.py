"""Layouts that a model cannot have are refused with the numbers, and with one that it can have."""

import re

import pytest

from tandem import LLM, TandemError
from tandem.core.config import ServeConfig
from tandem.core.parallel import ParallelConfig
from tandem.engine.spec_resolution import resolve_spec
from tandem.models.loader.layout_check import nearest_layout
from tandem.models.quantization.rounding import Precision
from tests.helpers.tiny_models import save_random_model

EP = {"enable_expert_parallel": True}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """It has 4 heads and 8 experts of 36 units."""
    folder = tmp_path_factory.mktemp("moe")
    save_random_model(folder, "ernie4_5_moe", moe_intermediate_size=36, moe_num_shared_experts=0)
    return folder


def resolve(folder, device="cpu", **settings):
    return resolve_spec(ServeConfig.checked(model=str(folder), **settings), device)


def as_settings(flags):
    pairs = re.findall(r"--([a-z-]+)(?: (\d+))?", flags)
    return {name.replace("-", "_"): int(value) if value else True for name, value in pairs}


@pytest.mark.parametrize(
    ("settings", "reason", "nearest"),
    [
        (
            {"data_parallel_size": 3},
            "3 ranks, which do not divide the model's 8 experts",
            (1, 3, 1),
        ),
        (
            {"data_parallel_size": 4, "num_redundant_experts": 3},
            "4 ranks, which do not divide the model's 8 experts and 3 copies",
            (1, 4, 4),
        ),
        ({"data_parallel_size": 2, "num_redundant_experts": 10}, "hold 16 at most", (1, 2, 8)),
        ({"tensor_parallel_size": 3, **EP}, "3 does not divide the model's 4 attention", (2, 1, 0)),
        ({"tensor_parallel_size": 8, "data_parallel_size": 2}, "8 does not divide", (4, 4, 8)),
        ({"tensor_parallel_size": 4, "data_parallel_size": 200}, "800 ranks", (4, 128, 504)),
        ({"prefill_data_parallel_size": 5}, "--prefill-data-parallel-size 5 .* 5 ranks", (1, 5, 2)),
    ],
)
def test_the_layout_that_is_suggested_works(moe, settings, reason, nearest):
    with pytest.raises(TandemError, match=reason) as refusal:
        resolve(moe, **settings)
    flags = re.search(r"the nearest layout that works is ([^;]*)", str(refusal.value))[1]
    layout = resolve(moe, **settings | as_settings(flags)).config.layouts["prefill"]
    assert (layout.tensor, layout.data, layout.redundant_experts) == nearest


def test_whole_experts_need_not_divide(tmp_path):
    save_random_model(tmp_path, "qwen3_moe", moe_intermediate_size=30)
    with pytest.raises(TandemError, match="4 does not divide the model's 30 units of an expert"):
        resolve(tmp_path, tensor_parallel_size=4)
    assert resolve(tmp_path, tensor_parallel_size=4, **EP).config.parallel.expert


def test_fewer_ranks_keep_the_kinds_of_parallelism(moe):
    model = (resolve(moe).architecture, "cpu", Precision())
    assert nearest_layout(*model, ParallelConfig.of(2, 4), 4) == ParallelConfig.of(2, 2)
    assert nearest_layout(*model, ParallelConfig.of(4), 3) == ParallelConfig.of(2)
    assert nearest_layout(*model, ParallelConfig.of(2, 4), 1) == ParallelConfig()


def test_settings_that_could_have_no_effect_are_refused(moe, tiny_llama):
    with pytest.raises(TandemError, match="divides experts, and this model has none"):
        resolve(tiny_llama, tensor_parallel_size=2, **EP)
    with pytest.raises(TandemError, match=r"--num-redundant-experts .* --enable-expert-parallel"):
        resolve(moe, tensor_parallel_size=2, num_redundant_experts=2)
    with pytest.raises(TandemError, match="give --num-redundant-experts"):
        resolve(moe, data_parallel_size=2, expert_tokens="metrics.txt")
    with pytest.raises(TandemError, match="LLM has one attention group"):
        LLM(moe, data_parallel_size=2)
