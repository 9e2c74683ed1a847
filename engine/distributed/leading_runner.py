"""Rank 0's model runner, which has the followers launch each step with it."""

import weakref
from collections.abc import Callable
from typing import TypeVar

from tandem.engine.distributed.leader import Leader
from tandem.engine.distributed.messages import Launch, LaunchRest, LaunchToLogits
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.encoder import Encoder
from tandem.engine.runner.masks import Masks
from tandem.engine.runner.model_runner import Drafts, ModelRunner
from tandem.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from tandem.engine.spec_decode.proposer import Proposer
from tandem.models.decoder import Decoder
from tandem.models.loader.model_weights import ModelWeights
from tandem.ops.batch import BoundBatch
from tandem.ops.device import Device

Result = TypeVar("Result")


class LeadingRunner(ModelRunner):
    """The followers exit when it is garbage collected."""

    def __init__(
        self,
        leader: Leader,
        device: Device,
        model: Decoder,
        bound: BoundBatch,
        proposer: Proposer | None,
        encoder: Encoder | None,
        weights: ModelWeights,
    ) -> None:
        super().__init__(device, model, bound, proposer, encoder, weights)
        self._leader = leader
        weakref.finalize(self, leader.close).atexit = False

    def launch(self, pool: KVPool, step: SchedulerOutput) -> Callable[[], ModelRunnerOutput]:
        self._leader.send_step(Launch(step))
        return self._launch_checked(lambda: ModelRunner.launch(self, pool, step))

    def launch_to_logits(self, pool: KVPool, step: SchedulerOutput) -> Callable[[], Drafts]:
        self._leader.send_step(LaunchToLogits(step))
        return self._launch_checked(lambda: ModelRunner.launch_to_logits(self, pool, step))

    def launch_rest(
        self, pool: KVPool, step: SchedulerOutput, masks: Masks
    ) -> Callable[[], ModelRunnerOutput]:
        copies: Masks = {entry: [*map(bytes, ready)] for entry, ready in masks.items()}  # to pickle
        self._leader.send_step(LaunchRest(step, copies))
        return self._launch_checked(lambda: ModelRunner.launch_rest(self, pool, step, masks))

    def _launch_checked(self, launch: Callable[[], Callable[[], Result]]) -> Callable[[], Result]:
        """Checks the ranks after the launch, and again after the wait for its result."""
        wait = self._run_checked(launch)
        return lambda: self._run_checked(wait)

    def _run_checked(self, work: Callable[[], Result]) -> Result:
        """A GPU's step ends without an error when its collectives are aborted, but with garbage."""
        try:
            return work()
        finally:
            self._leader.raise_if_lost()
