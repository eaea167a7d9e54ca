"""The loop alone, with a stand-in for the step and no run folder."""

import numpy as np

from jaxpt.data.pipeline import StepBatch
from jaxpt.training.loop import Observer, train_loop
from jaxpt.training.metrics import Every, MetricsLogger


def run(train_step, lines, steps=12, every=5, observers=()):
    logger = MetricsLogger(
        steps=Every((every,), steps),
        last_step=steps,
        run_dir="run",
        learning_rate=lambda step: 0.5,
        tokens_after=lambda step: 10 * step,
        flops_after=lambda step: 60 * step,
        peak_flops=None,
        max_skipped_in_a_row=3,
        sinks=[lines.append],
    )
    batches = (StepBatch(step, None, None) for step in range(1, steps + 1))
    return train_loop(0, batches, train_step, logger, observers)


def applied(**metrics):
    return {"skip_reason": np.int32(0), "skipped_in_a_row": np.int32(0), **metrics}


def test_a_line_has_whatever_the_step_and_the_observers_give():
    def train_step(state, batch):
        return state + 2, applied(balance=np.float32(batch.step / 4), loss=np.int32(batch.step))

    lines, observer = [], Observer({7, 10}, lambda state, _: {"seen": state})
    assert run(train_step, lines, observers=[observer]) == 24

    assert [line.pop("tokens_per_second", 1) > 0 for line in lines] == [True] * 4
    assert [line.pop("time", 1) > 0 for line in lines] == [True] * 4
    assert [line.pop("mean_loss", None) for line in lines] == [3, None, 8, 11.5]
    assert [(line.pop("loss", None), line.pop("flops", None)) for line in lines][-1] == (12, 720)
    assert lines == [
        {"step": 5, "balance": 1.25, "lr": 0.5, "tokens": 50, "mfu": None},
        {"step": 7, "seen": 14},
        {"step": 10, "balance": 2.5, "lr": 0.5, "tokens": 100, "mfu": None, "seen": 20},
        {"step": 12, "balance": 3.0, "lr": 0.5, "tokens": 120, "mfu": None},
    ]
