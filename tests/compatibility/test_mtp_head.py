"""The MTP head that each recorded release trained drafts as well as it did then."""

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.compatibility.compare import each_release, load_record
from tests.compatibility.probe import run_head

# Another CPU gives other last bits, which may turn a near tie between two drafts.
MAX_LOST_SHARE = 0.01
BLOCK = "model.mtp_block.0"


def measure_lost_drafts(release, head):
    """The share of the release's accepted drafts that today's code misses. It is summed by prompt,
    since a misread head is right by chance for some prompts where the true head is wrong."""
    recorded = load_record(release, "head_runs")
    prompts, length = [run["prompt"] for run in recorded], len(recorded[0]["tokens"])
    today = run_head(release / "model", head, prompts, length)
    assert [run["tokens"] for run in today] == [run["tokens"] for run in recorded]
    pairs = zip(recorded, today, strict=True)
    lost = sum(max(then["accepted_drafts"] - now["accepted_drafts"], 0) for then, now in pairs)
    return lost / sum(run["accepted_drafts"] for run in recorded)


@each_release
def test_the_head_gives_the_same_tokens_and_has_its_drafts_accepted(release):
    assert measure_lost_drafts(release, release / "head") <= MAX_LOST_SHARE


@each_release
@pytest.mark.parametrize(
    "names",
    [
        [f"{BLOCK}.self_attn.q_proj"],
        [f"{BLOCK}.self_attn.o_proj"],
        [f"{BLOCK}.self_attn.k_proj", f"{BLOCK}.self_attn.v_proj"],
        [f"{BLOCK}.mlp.gate_proj", f"{BLOCK}.mlp.up_proj"],
        ["model.mtp_emb_norm.0", "model.mtp_hidden_norm.0"],
    ],
    ids=["q transposed", "o transposed", "k and v swapped", "gate and up swapped", "norms swapped"],
)
def test_a_head_that_loads_but_is_misread_would_be_noticed(release, names, tmp_path):
    path = release / "head/mtp.safetensors"
    weights, keys = load_file(path), [f"{name}.weight" for name in names]
    values = [weights[key] for key in keys]
    misread = values[::-1] if len(values) == 2 else [values[0].T.copy()]
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(weights | dict(zip(keys, misread, strict=True)), tmp_path / path.name, metadata)
    assert measure_lost_drafts(release, tmp_path) > 2 * MAX_LOST_SHARE
