"""A program that was written against an earlier release keeps working."""

import json
from pathlib import Path

from tests import toy
from tests.released.interface import interface

# Values that have changed on purpose. CHANGELOG.md has the upgrade step of each.
CHANGED = [
    # A new run has other batches than the release's had. A stored one keeps them: test_stored.py.
    "show.rows.tokens",
    "show.rows.documents.line",
    "show.rows.documents.text",
    # A tokenizer this small has more room for merges.
    "prepare.tokens",
    # These named a placeholder, `corpus/`, and now name the published run's data.
    "recipe gpt2-124m.data.sources.main.path",
    "recipe gpt2-124m.data.sources.main.tokens",
    "recipe smollm-135m.data.sources.main.path",
    "recipe smollm-135m.data.sources.main.tokens",
    "recipe smollm-135m.data.sources.main.weight",
    "recipe qwen3-30b-a3b.model.experts.balance",
    # These were required.
    "sweep --over",
    "export --format",
]


def test_every_released_flag_recipe_and_json_key_is_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with toy.on_devices(1):
        now = interface()

    releases = sorted(Path(__file__).parent.glob("*.json"))
    assert len(releases) == 2
    assert set(CHANGED) <= now.keys()
    for release in releases:
        then = json.loads(release.read_text())
        kept = {name: value for name, value in then.items() if name not in CHANGED}
        assert {name: now.get(name, "gone") for name in kept} == kept
