"""Tells an engine thread that hangs from one that is in a long step."""

from tandem.engine.engine import Engine

_STALL_SECONDS = 10
_PEER_SECONDS = 3  # more for a group that waits for another, so that the one that hung reports
_STEP_MARGIN = 5  # a step may take so many times what the measured ones predict
_SECONDS_PER_TOKEN = 0.00025  # on a GPU, for the pictures that a step's tokens may come from
_SECONDS_PER_IMAGE_TOKEN = 0.016  # two cores need minutes for one layer of the largest picture
_MAX_TOWER_LAYERS = 64


class Watchdog:
    def __init__(self, engine: Engine) -> None:
        self.iterations = 0  # of the engine thread's loop, which counts them
        self.is_suspended = False
        self._engine = engine
        self._last_progress = (-1, -1)
        self._stalled_seconds = 0

    def is_hung(self) -> bool:
        """Call it once a second. It counts calls, so time spent frozen does not count."""
        engine = self._engine
        progress = (self.iterations, engine.progress)
        is_stalled = progress == self._last_progress and not self.is_suspended
        self._stalled_seconds = self._stalled_seconds + 1 if is_stalled else 0
        self._last_progress = progress
        peer = engine.slowest_peer  # the timer has its time already
        in_flight = max(engine.scheduler.tokens_in_flight, peer.tokens) if engine.overlap else 0
        encoding = engine.runner.encoder.tokens_in_progress if engine.runner.encoder else 0
        # Another group's tower shows no progress here. If that hangs, its own watchdog says so.
        encoding = encoding or peer.picture_tokens * (1 if engine.overlap else _MAX_TOWER_LAYERS)
        for_step = int(_STEP_MARGIN * engine.timer.expected_seconds())
        for_pictures = in_flight * _SECONDS_PER_TOKEN + encoding * _SECONDS_PER_IMAGE_TOKEN
        for_peer = _PEER_SECONDS if engine.peers and engine.peers.is_exchanging else 0
        return self._stalled_seconds >= _STALL_SECONDS + for_step + for_pictures + for_peer
