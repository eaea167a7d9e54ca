import pytest

import jaxpt
from jaxpt.job.summary import sequences_of_step

PLUGIN = """\
import jaxpt


@jaxpt.register("objective", "backwards")
def backwards(row, rng):
    return row._replace(inputs=row.inputs[::-1], segments=0 * row.segments)
"""


def test_show_prints_what_a_plug_in_objective_gives_the_model(config):
    (plugin := config.with_name("backwards.py")).write_text(PLUGIN)
    plain = sequences_of_step(jaxpt.load_config(config), step=1)
    keys = [f"plugins=[{plugin}]", "data.objective=backwards"]
    changed = sequences_of_step(jaxpt.load_config(config, keys), step=1)

    assert [row["tokens"][:-1] for row in changed] == [row["tokens"][-2::-1] for row in plain]
    assert all(len(row["documents"]) == 1 for row in changed)


@pytest.mark.parametrize("key", ["seed=1", "eval.holdout=0.3"])
def test_a_run_in_the_folder_does_not_overrule_the_order_that_is_asked_for(finished, key):
    def first(*keys):
        return next(jaxpt.batches(jaxpt.load_config(finished, keys))).inputs.tolist()

    assert first(key) == first(key, f"run_dir={finished}-new") != first()
