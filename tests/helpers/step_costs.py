"""Cost models with round figures."""

from types import SimpleNamespace

from tandem.core.step_budget import StepBudget
from tandem.core.step_costs import StepCostModel

# About an 8B model on a GPU: 6 ms to read the weights, and 24 ms for 1,024 tokens.
SIZES = (1, *range(128, 1024, 128), *range(1024, 8193, 256))
COSTS = StepCostModel(
    SIZES, tuple(max(0.006, 0.024 * size / 1024) for size in SIZES), 0, 4e-8, 1e-9, 0, 512
)
BUDGET = StepBudget(COSTS, max_tokens=8192, target_seconds=0.05, ttft_seconds=1)


def small_budget(max_tokens, target):
    """For prompts of some dozen tokens: 10 ms a step, and 1 ms a token."""
    sizes = (1, 4, 8, 16, 32, 64)
    costs = StepCostModel(sizes, tuple(0.01 + 0.001 * size for size in sizes), 0, 0, 1e-6, 0)
    return StepBudget(costs, max_tokens, target, ttft_seconds=1)


def size_steps(engine, target):
    """No measured step corrects the model, so a seed repeats a run."""
    engine.scheduler.step_budget = small_budget(engine.scheduler.limits.token_budget, target)
    engine.timer = SimpleNamespace(begin=lambda *_: None, end=id)
