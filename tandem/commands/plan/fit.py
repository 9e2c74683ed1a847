"""Which tensor-parallel sizes fit the GPUs, and what would if none does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tandem.commands.plan.gpus import GPUS, Gpu
from tandem.commands.plan.model_source import ModelSource
from tandem.commands.plan.rank_memory import RankMemory
from tandem.core.errors import TandemError, format_gib
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.memory import gpu_pool_bytes

_MAX_RANKS = 64
_USUAL_NODE = 8  # GPUs
_HIGH_UTILIZATION = 0.97


@dataclass(frozen=True)
class Machines:
    gpu: Gpu
    gpus: int
    per_node: int  # the last node may have fewer

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.per_node)

    @property
    def max_ranks(self) -> int:
        return min(self.gpus, self.per_node)

    @property
    def largest_node(self) -> int:
        """That a remedy may ask for."""
        return max(self.per_node, _USUAL_NODE)

    def replicas(self, ranks: int) -> int:
        """A tensor-parallel group cannot leave its node."""
        full, rest = divmod(self.gpus, self.per_node)
        return full * (self.per_node // ranks) + rest // ranks


@dataclass(frozen=True)
class Fit:
    ranks: int
    problem: str | None  # None if it fits
    spec: EngineSpec | None = None  # None if the loader refuses it, like the next
    memory: RankMemory | None = None


@dataclass(frozen=True)
class FitSearch:
    source: ModelSource
    spec: EngineSpec  # with the settings as they were given
    machines: Machines
    tokens: int  # of one request, which a pool must hold

    def fits(self) -> list[Fit]:
        return [self._fit(ranks) for ranks in self._sizes() if ranks <= self.machines.max_ranks]

    def remedies(self, largest: Fit, request_tokens: int) -> Iterator[str]:
        """Flags that are enough, where even the `largest` size that the loader takes is not."""
        machines, ranks = self.machines, largest.ranks
        if largest.memory and (longest := largest.memory.longest_request) >= request_tokens:
            yield f"--max-model-len {longest}"
        rounding_helps = False
        for name, value in self._other_settings():
            if self._fits_within(ranks, **{name: value}):
                rounding_helps |= name == "quantization"
                yield f"--{name.replace('_', '-')} {value}"
        more = [
            size for size in self._sizes() if machines.max_ranks < size <= machines.largest_node
        ]
        if least := self._first_that_fits(more):
            nodes = f" --gpus-per-node {least}" if least > machines.per_node else ""
            yield f"--gpus {max(least, machines.gpus)}{nodes}"
        if ("quantization", "wint4") in self._other_settings() and not rounding_helps:
            fewer = [n for n in more if n <= machines.per_node and not 0 < least <= n]
            if size := self._first_that_fits(fewer, quantization="wint4"):
                yield f"--quantization wint4 --gpus {size}"
        gpu = max(GPUS.values(), key=lambda each: each.total_bytes)
        if not replace(self, machines=replace(machines, gpu=gpu))._fit(ranks).problem:
            yield f"--gpu {gpu.name}"

    def _sizes(self) -> list[int]:
        heads = self.spec.architecture.config.num_attention_heads
        return [size for size in range(1, _MAX_RANKS + 1) if heads % size == 0]

    def _fit(self, ranks: int, **changes: object) -> Fit:
        gpu, problem = self.machines.gpu, None
        try:
            spec = self.source.resolve(tensor_parallel_size=ranks, **changes)
            memory = RankMemory.of(spec, gpu)
        except TandemError as error:
            return Fit(ranks, str(error))
        if not memory.num_blocks:
            share = max(gpu_pool_bytes(spec.config, gpu.total_bytes, 0), 0)
            problem = (
                f"weights and buffers take {format_gib(memory.weights + memory.buffers)}, but a "
                f"rank has {format_gib(share)}"
            )
        elif (longest := memory.longest_request) < self.tokens:
            problem = f"the KV pool holds {longest:,} of a request's {self.tokens:,} tokens"
        return Fit(ranks, problem, spec, memory)

    def _first_that_fits(self, sizes: list[int], **changes: object) -> int:
        return next((size for size in sizes if not self._fit(size, **changes).problem), 0)

    def _fits_within(self, ranks: int, **changes: object) -> bool:
        """A quantization's groups may allow only fewer ranks."""
        fits = (self._fit(size, **changes) for size in reversed(self._sizes()) if size <= ranks)
        return next((not fit.problem for fit in fits if fit.memory), False)

    def _other_settings(self) -> Iterator[tuple[str, object]]:
        config = self.spec.config
        if not self.spec.architecture.quantization and config.quantization != "wint4":
            if not config.quantization:
                yield "quantization", "fp8"
            yield "quantization", "wint4"
        if config.kv_cache_dtype == "auto":
            yield "kv_cache_dtype", "fp8"
        if config.gpu_memory_utilization < _HIGH_UTILIZATION:
            yield "gpu_memory_utilization", _HIGH_UTILIZATION
