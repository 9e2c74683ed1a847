from tandem import SamplingParams
from tandem.cluster.pulse import Pulse
from tandem.core.request import Limits
from tests.engine.simulation import make_engine
from tests.tiny import VOCAB


def test_a_long_step_is_no_hang_but_ten_still_seconds_are(tiny_llama):
    engine = make_engine(tiny_llama, num_blocks=16)
    pulse, model, verdicts = Pulse(engine), engine.runner.model, []

    def slow(layer):
        def run(*arguments):
            verdicts.extend(pulse.has_stopped() for _second in range(9))
            return layer(*arguments)

        return run

    model.layers = [slow(layer) for layer in model.layers]
    request = Limits(VOCAB, frozenset(), 99, 99).make_request(range(50), SamplingParams())
    engine.scheduler.start(engine.scheduler.admit_now(request))
    assert engine.step()
    assert verdicts == [False] * 18
    assert [pulse.has_stopped() for _second in range(11)] == [False] * 10 + [True]
