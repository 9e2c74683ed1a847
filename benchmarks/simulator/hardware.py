"""A simulated actor's hardware: what was measured, and what is assumed."""

from dataclasses import dataclass, replace

from benchmarks.simulator.measurements import GpuProfile, Measurements

# The all-reduces of the 70B shape: two in each of 80 layers, in a ring of four over NVLink.
_ALL_REDUCES, _ALL_REDUCE_SECONDS = 2 * 80, 10e-6
_ALL_REDUCE_TOKEN_SECONDS = 8192 * 2 * 1.5 / 350e9


@dataclass(frozen=True)
class Hardware:
    profile: GpuProfile
    gpus: int = 1  # of an actor
    link_bytes_per_second: float = 25e9  # for each GPU
    # The rest were set from the recorded runs.
    message_seconds: float = 0.0025
    step_noise: float = 0.025  # the deviation of a step's time, as a share of it
    stream_noise_seconds: float = 12e-6  # that each stream adds to the deviation of a step's gaps

    def with_split_attention(self) -> "Hardware":
        """As with a kernel that splits a long context among the SMs for a short chunk."""
        costs = replace(self.profile.costs, min_chunk=self.profile.costs.min_chunk // 8)
        return replace(self, profile=replace(self.profile, costs=costs))


def shapes_of(measured: Measurements) -> dict[str, Hardware]:
    rank = measured.profiles["llama-70b-rank"]
    by_size = tuple(
        seconds + _ALL_REDUCES * (_ALL_REDUCE_SECONDS + size * _ALL_REDUCE_TOKEN_SECONDS)
        for size, seconds in zip(rank.costs.sizes, rank.costs.by_size, strict=True)
    )
    return {
        "8b": Hardware(measured.profiles["llama-8b"]),
        "70b": Hardware(replace(rank, costs=replace(rank.costs, by_size=by_size)), gpus=4),
    }
