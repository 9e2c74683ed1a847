"""The watchdog tells a hang from a long step."""

import numpy as np

from tandem import SamplingParams
from tandem.cluster.worker.watchdog import Watchdog
from tandem.core.request import RequestLimits
from tests.engine.simulation import make_engine, run_alone
from tests.helpers.tiny_models import VOCAB
from tests.helpers.tiny_vision_models import build_request, random_picture, save_random_ernie_vl


def test_a_long_step_is_no_hang_but_ten_still_seconds_are(tiny_llama):
    engine = make_engine(tiny_llama, num_blocks=16)
    watchdog, model, verdicts = Watchdog(engine), engine.runner.model, []

    def slow(layer):
        def run(*arguments):
            verdicts.extend(watchdog.is_hung() for _second in range(9))
            return layer(*arguments)

        return run

    model.layers = [slow(layer) for layer in model.layers]
    request = RequestLimits(VOCAB, frozenset(), 99, 99).make_request(range(50), SamplingParams())
    engine.scheduler.start(engine.scheduler.admit_now(request))
    assert engine.step()
    assert verdicts == [False] * 18
    assert [watchdog.is_hung() for _second in range(11)] == [False] * 10 + [True]


def test_the_tower_gets_time_by_the_size_of_its_pictures(tmp_path):
    save_random_ernie_vl(tmp_path)
    engine = make_engine(tmp_path, num_blocks=32)
    watchdog, encoder, verdicts = Watchdog(engine), engine.runner.encoder, []

    class Slow:
        tower, layers_run = encoder.tower, 0

        def __call__(self, pictures):
            verdicts.extend(watchdog.is_hung() for _second in range(16))
            return self.tower(pictures)

    encoder.tower = Slow()
    run_alone(engine, [build_request([random_picture(np.random.default_rng(0), 1, 16, 16)])])
    assert verdicts == [False] * 15 + [True]
    assert [watchdog.is_hung() for _second in range(11)] == [False] * 10 + [True]
