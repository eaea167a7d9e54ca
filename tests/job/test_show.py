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
