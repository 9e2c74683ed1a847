"""A model may have 90,000 matrices of experts, so each layer's first expert stands for all."""

from dataclasses import dataclass, fields, replace

from tandem.models.architecture import Architecture
from tandem.models.specs.feed_forward import MoESpec


@dataclass(frozen=True)
class _FirstExpert(MoESpec):
    def expert_ids(self, set_index: int) -> range:
        return super().expert_ids(set_index)[:1]


def with_first_expert(architecture: Architecture) -> Architecture:
    """Its routers and buffers are still for all experts, but its weights are for one."""
    if not (experts := architecture.experts):
        return architecture
    settings = {field.name: getattr(experts, field.name) for field in fields(experts)}
    return replace(architecture, experts=_FirstExpert(**settings))
