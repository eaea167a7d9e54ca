"""Run folders as the config sees them, with no training, and the advice in a message."""

import json
import re
import shlex
from pathlib import Path

import pytest

from jaxpt import UserError, load_config
from jaxpt.config.load import validated
from jaxpt.config.yaml_file import to_yaml
from jaxpt.job.origin import StoredStep, origin_of
from jaxpt.runs.folder import RunDir, split_step


def start(*command, change=None):
    """Leave a run with one checkpoint, and return its config.

    With `change`, it is a run of the first release, whose config.yaml differs by that.
    """
    origin = resolved(*command)
    folder, keys = Path(origin.config.run_dir), origin.recorded().model_dump(mode="json")
    record = {"format_version": 3, **origin.record()}
    if change:
        change(keys)
        record = {"format_version": 1}
    (folder / "checkpoints/4").mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "config.yaml").write_text(to_yaml(keys), encoding="utf-8")
    return origin.config


def resolved(*command):
    """The origin that `jaxpt train` finds, which has the config that it trains with."""
    config, stored = validated(load_config(command[0], command[1:])), None
    if Path(config.run_dir, "checkpoints/4").exists():
        stored = StoredStep(RunDir.open(config.run_dir), 4, is_own=True)
    elif config.branch_from:
        stored = StoredStep(RunDir.open(split_step(config.branch_from)[0]), 4, is_own=False)
    return origin_of(config, stored)


def refusal(*command):
    with pytest.raises(UserError) as raised:
        resolved(*command)
    return str(raised.value)


def advice(message):
    """Each set of arguments that a message says to add, as a shell would split it."""
    return [shlex.split(typed) for typed in re.findall(r"add: (.*)", message)]
