import pytest

from jaxpt.config.training import ScheduleConfig
from jaxpt.training.optimizer import learning_rate


def test_cosine_warms_up_from_the_first_step_and_falls_all_the_way_to_its_floor():
    schedule = ScheduleConfig(warmup_steps=10, min_lr=1e-4)
    rates = {step: learning_rate(step, 1e-3, schedule, 100) for step in range(1, 101)}

    expected = [1e-4, 1e-3, 5.5e-4, 1.06837e-4, 1e-4]
    assert [rates[step] for step in (1, 10, 55, 95, 100)] == pytest.approx(expected, rel=1e-5)
    assert all(rates[step] > rates[step + 1] for step in range(10, 100))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"decay": "constant"}, [1, 1, 1, 1]),
        ({"decay": "linear", "decay_steps": 20}, [1, 1, 0.75, 0]),
        ({"decay": "1-sqrt", "decay_steps": 20}, [1, 1, 0.5, 0]),
        ({"decay": "linear", "decay_end": 90, "min_lr": 0.2}, [0.6, 0.3, 0.25, 0.2]),
    ],
)
def test_the_other_schedules(keys, expected):
    rates = [learning_rate(step, 1, ScheduleConfig(**keys), 100) for step in (50, 80, 85, 100)]
    assert rates == pytest.approx(expected)
