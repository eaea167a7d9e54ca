"""Runs that are drawn from all the features, killed and resumed, against unbroken ones.

JAXPT_TEST_SEEDS=7,20-29 pytest tests/together -m release -s
"""

import json
import os
import random
import re
import shutil
import signal
import traceback
from collections import Counter

import pytest
from pydantic import BaseModel

from jaxpt.config.yaml_file import to_yaml
from tests import toy
from tests.together import forks
from tests.together.draws import PLUGINS, Draw, write_files

SEEDS = os.environ.get("JAXPT_TEST_SEEDS", "6,7,12")
# Most need an accelerator, the network or the clock, or are a number in a formula that is drawn.
NOT_DRAWN = """
fused_backward xla_flags link_gbps subset wandb cache_dir end_token profile_steps
every_minutes watchdog step_minutes other_minutes max_in_a_row beta1 eps
attention_factor beta_fast beta_slow high_freq_factor low_freq_factor mscale mscale_all_dim truncate
"""
MID_RUN = ("in a save", "between saves")


def seeds():
    for part in SEEDS.split(","):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


@pytest.mark.end_to_end
@pytest.mark.release
def test_any_run_that_starts_survives_a_kill_and_ends_with_the_same_bits(tmp_path):
    write_files(tmp_path / "files")
    outcomes, failures = {}, []
    # With two hash seeds, since nothing that is stored or compiled may follow the order of a set.
    with forks.server(1) as one, forks.server(2) as other:
        for seed in seeds():
            draw, folder = Draw(seed), tmp_path / str(seed)
            folder.mkdir()
            outcome = outcomes[seed] = []
            try:
                try_out(draw, folder, one, other, outcome)
                shutil.rmtree(folder)
            except Exception:
                outcome.append("FAILED")
                failures.append(f"{described(draw, folder)}\n{traceback.format_exc()}")
                print(failures[-1])
            print(f"seed {seed}: {'; '.join(outcome)}", flush=True)

    counts = Counter(each.partition(":")[0] for own in outcomes.values() for each in own)
    print(f"{len(outcomes)} draws: {dict(counts.most_common())}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if len(outcomes) > 2:  # Fewer are a look at some that failed.
        mid_run = [any(f"killed {at}" in own for at in MID_RUN) for own in outcomes.values()]
        assert counts["refused"] <= len(outcomes) / 5, "too many draws are refused"
        assert sum(mid_run) >= len(outcomes) / 2, "too few resume from a checkpoint"
        assert counts["exported"] >= len(outcomes) / 4, "too few exports are compared"


def sections_in(value):
    if isinstance(value, BaseModel):
        yield value
        value = dict(value)
    if isinstance(value, dict | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from sections_in(each)


@pytest.mark.end_to_end
@pytest.mark.release
def test_every_key_is_drawn_or_is_known_not_to_be():
    """A feature that the schema came to refuse would otherwise drop out unseen."""
    sections = [each for seed in range(200) for each in sections_in(Draw(seed).valid)]
    keys = {key for section in sections for key in type(section).model_fields}
    drawn = {key for section in sections for key in section.model_fields_set}
    assert keys - drawn == set(NOT_DRAWN.split())


def described(draw, folder):
    facts = {"devices": draw.devices, "before": draw.before, "export": draw.export}
    return f"JAXPT_TEST_SEEDS={draw.seed}, in {folder}: {facts}\n{draw.as_yaml()}"


def try_out(draw, folder, one, other, outcome):
    """What happens is added to `outcome`."""
    unbroken, broken = folder / "unbroken", folder / "broken"
    for command, *arguments in draw.before:
        devices = draw.devices if "branch_from" in draw.config else 1
        if command == "train":
            (folder / "before.yaml").write_text(to_yaml(arguments[0]))
            arguments = ["../before.yaml"]
        ended = one(folder / "before", command, *arguments, devices=devices)
        if is_refused(ended, outcome, "refused"):
            return

    (folder / "run.yaml").write_text(draw.as_yaml())
    whole = one(unbroken, "train", "../run.yaml", devices=draw.devices)
    if is_refused(whole, outcome, "refused"):
        assert not (unbroken / "run").exists(), f"it was refused too late:\n{whole.said}"
        return

    rng, name = random.Random(f"{draw.seed} kills"), "../run.yaml"
    for kill in [*kills(rng, whole.moments), None]:
        saved = checkpoints(broken / "run")
        if saved and rng.random() < 0.3:
            name = "run"
        ended = other(broken, "train", name, devices=draw.devices, kill=kill)
        if kill and ended.status == -signal.SIGKILL:
            outcome.append(f"killed {where(broken / 'run', unbroken / 'run', saved)}")
            continue
        assert ended.status == 0 and is_clean(ended), f"after {outcome}:\n{ended.said}"
        assert not saved or f"Continuing from step {saved[-1]} of run" in ended.said, ended.said
        break
    assert_alike(broken / "run", unbroken / "run")

    arguments = ["export", "run", "--out=export", *draw.export, *(f"--plugin={p}" for p in PLUGINS)]
    first, second = one(unbroken, *arguments), other(broken, *arguments)
    assert (first.status, first.said) == (second.status, second.said)
    if not is_refused(first, outcome, "export refused"):
        assert contents(broken / "export") == contents(unbroken / "export")
        outcome.append("exported")
    elif "cannot be exported" in first.said:
        assert "this run cannot be exported" in whole.said, "it was not said before step 1"


def is_clean(ended):
    return not re.search("Traceback|training goes on without|not finite|damaged", ended.said)


def is_refused(ended, outcome, words):
    """A command either works, or is refused in a few words."""
    assert ended.status in (0, 2) and is_clean(ended), f"status {ended.status}:\n{ended.said}"
    if ended.status:
        reason = ended.said.strip().splitlines()[-1].strip()
        assert 20 < len(reason) < 500, ended.said
        outcome.append(f"{words}: {reason}")
    return bool(ended.status)


def kills(rng, moments):
    """Perhaps one as the run first starts; mostly one in its course; perhaps one as it resumes."""

    def during(*phases, most=None):
        phase = rng.choice([each for each in phases if moments[each]])
        moment = 1 + int(rng.random() * (most or moments[phase]))
        return forks.Kill(phase, moment, delay=rng.choice([0, rng.uniform(0, 0.02)]))

    if is_early := rng.random() < 0.35:
        yield during("tokenizing", "starting", "starting", "unsaved")
    if not is_early or rng.random() < 0.9:
        yield during("training", "saving")
        if rng.random() < 0.25:
            yield during("starting", most=10)


def checkpoints(run):
    return toy.steps_in(run) if (run / "checkpoints").exists() else []


def where(run, unbroken, saved_before):
    """Going by what the kill has left."""
    saved = checkpoints(run)
    if saved and saved == saved_before:
        return "as it resumed"
    if not (run / "log.txt").exists():
        return "in start-up"
    if not saved:
        return "before the first checkpoint"
    if saved[-1] == checkpoints(unbroken)[-1]:
        return "after the last save"
    return "in a save" if any(run.glob("checkpoints/*tmp*")) else "between saves"


def assert_alike(run, unbroken):
    for ours, theirs in zip(toy.metrics(run), toy.metrics(unbroken), strict=True):
        assert ours == theirs
    toy.assert_identical(run, unbroken)
    assert contents(run / "frozen") == contents(unbroken / "frozen")
    kept = [path.name for path in (run / "checkpoints").iterdir()]
    assert {name for name in kept if not name.startswith("restarted-")} == {
        str(step) for step in checkpoints(unbroken)
    }
    records = [json.loads((each / "run.json").read_text()) for each in (run, unbroken)]
    assert records[0]["sources"] == records[1]["sources"]


def contents(path):
    """Of a file or a folder's files. A model card tells the run's speed, so it is left out."""
    files = [path] if path.is_file() else filter(lambda each: each.is_file(), path.rglob("*"))
    timed = ("README.md", "jaxpt_export.json")
    return {str(f.relative_to(path)): f.read_bytes() for f in files if f.name not in timed}
