"""With 32 launches queued, eight CPU devices may deadlock. That is a race, so the queue is what
is tested: each launch is replaced by one that finishes only when it is waited for."""

from dataclasses import replace

import numpy as np
import pytest

import jaxpt
from jaxpt import infer as inference
from jaxpt.data.objectives import blank
from jaxpt.evaluate.scoring import score_sequences
from jaxpt.model.layers import Compute
from tests.training.test_loop import applied, run


class Device:
    def __init__(self):
        self.launched = self.finished = self.longest_queue = 0

    def launch(self, value):
        self.launched += 1
        self.longest_queue = max(self.longest_queue, self.launched - self.finished)
        return Result(self, self.launched, np.asarray(value))


class Result:
    def __init__(self, device, number, value):
        self.device, self.number, self.value = device, number, value

    def block_until_ready(self):
        self.device.finished = max(self.device.finished, self.number)
        return self

    def __array__(self, *_, **__):
        return self.block_until_ready().value

    def __float__(self):
        return float(np.asarray(self))


@pytest.fixture
def device():
    return Device()


def test_training_stays_a_few_steps_ahead_however_seldom_it_logs(device):
    run(lambda state, _: (state, applied(loss=device.launch(1.0))), [], steps=100, every=1000)
    assert device.launched == 100 and 2 <= device.longest_queue <= 8


def test_evaluation_stays_a_few_batches_ahead(device, _finished):
    class OnTheDevice(Compute):
        def jit(self, *_, **__):
            return lambda *_: 2 * [device.launch(np.full((1, 32), -0.5))]

    model = replace(jaxpt.load(_finished), compute=OnTheDevice())
    sequence = blank(32)._replace(weights=np.ones(32, np.float32))
    score = score_sequences(model, [sequence] * 100, (1, 32))
    assert (score.loss, device.launched) == (0.5, 100) and 2 <= device.longest_queue <= 8


def test_sampling_does_not_queue_a_whole_prompt(device, _finished, monkeypatch):
    def forward(*_):
        return device.launch(np.zeros((1, 300))), None

    monkeypatch.setattr(inference, "_compiled_forward", lambda *_: forward)
    jaxpt.load(_finished).generate("arma virum que cano troiae qui", tokens=1)
    assert device.launched > 8 >= device.longest_queue
