"""Run folders as the config sees them, with no training, and the advice in a message."""

import re
import shlex
from pathlib import Path

import pytest

from jaxpt import UserError, load_config
from jaxpt.config.yaml_file import to_yaml


def start(*command, change=lambda keys: None):
    """Leave what the first release left of a run with one checkpoint. Returns its config."""
    config = load_config(command[0], command[1:])
    folder, keys = Path(config.run_dir), config.model_dump(mode="json")
    change(keys)
    (folder / "checkpoints/4").mkdir(parents=True)
    (folder / "run.json").write_text('{"format_version": 1}')
    (folder / "config.yaml").write_text(to_yaml(keys), encoding="utf-8")
    return config


def refusal(*command):
    with pytest.raises(UserError) as raised:
        load_config(command[0], command[1:])
    return str(raised.value)


def advice(message):
    """Each set of arguments that a message says to add, as a shell would split it."""
    return [shlex.split(typed) for typed in re.findall(r"add: (.*)", message)]
