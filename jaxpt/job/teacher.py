"""The model that `distill.teacher` names: whether it suits the run, and whether it has changed.

A run copies its teacher among its frozen weights, so it goes on even if the original is gone.
"""

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xxhash

from jaxpt.config.model import ModelConfig
from jaxpt.config.resume import typed
from jaxpt.config.run import Config
from jaxpt.convert.hf_weights import Pretrained
from jaxpt.convert.stored import find_model
from jaxpt.devices import hosts
from jaxpt.errors import UserError, under
from jaxpt.model.network import Network
from jaxpt.runs.folder import RunDir, split_step
from jaxpt.runs.weights import read_frozen
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer, huggingface, load_tokenizer
from jaxpt.training.step import TEACHER


@dataclass
class Teacher:
    name: str
    kept_by: RunDir | None
    """The run that has a copy of it already: this one, or the one that it branches from."""

    @classmethod
    def of(cls, config: Config, earlier: RunDir | None) -> Self | None:
        if not config.distill:
            return None
        was = earlier.config().distill if earlier else None
        is_same = was and was.teacher == config.distill.teacher
        return cls(config.distill.teacher, earlier if is_same else None)

    @functools.cached_property
    def config(self) -> ModelConfig:
        if self.kept_by:
            return ModelConfig.model_validate(self.record["model"])
        with under("distill.teacher"):
            return find_model(self.name).config

    def require_suits(self, config: Config) -> None:
        model, seq_len = self.config, config.data.seq_len
        with under("distill.teacher"):
            if model.causal != config.model.causal:
                kind = "a causal" if model.causal else "a masked"
                raise UserError(f"{self.name} is {kind} model, and this one is not. Take another.")
            if seq_len > (context := model.max_positions or 0):
                raise UserError(
                    f"{self.name} has a context of {context} tokens, and would teach nonsense past "
                    f"it. Lower data.seq_len ({seq_len}) to that, or take another teacher."
                )

    def require_vocabulary(self, tokenizer: Tokenizer) -> None:
        if self.kept_by:
            return
        with under("distill.teacher"):
            path = find_model(self.name).tokenizer_path
            ours, theirs = tokenizer.vocabulary.pieces, load_tokenizer(path).vocabulary.pieces
            if list(ours) != list(theirs):
                raise UserError(
                    f"{self.name} has another tokenizer, of {len(theirs):,} tokens where this run "
                    f"has {len(ours):,}, so its probabilities are for other tokens. Give the run "
                    f"the same one, with no tokens added: {typed({'tokenizer.path': path})}"
                )

    def verify(self) -> None:
        """Read it through. Every host must call this."""
        with under("distill.teacher"):
            recorded = self.record
            if not (self.kept_by and hosts.broadcast(self._is_at_hand(recorded["step"]))):
                return
            now = _fingerprint(find_model(self.name, recorded["step"]).open())
            if now != (was := recorded["fingerprint"]):
                raise UserError(
                    f"{self.name} is now model {now[:6]}, but {self.kept_by.path} has learned from "
                    f"{was[:6]}. Put that back, or move this one away: the run has a copy. To "
                    "change teachers, branch with another distill.teacher."
                )

    def _is_at_hand(self, step: int | None) -> bool:
        """A Hub name is not asked again, and a run may have pruned that step since."""
        folder = locate(split_step(self.name)[0])
        if step is None:
            return folder.exists()
        return bool(RunDir(folder).first_checkpoint_of([step]))

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """For run.json."""
        if self.kept_by:
            return self.kept_by.record()["teacher"]
        model = self._model
        config = model.config.model_dump(mode="json")
        return {"step": model.step, "fingerprint": _fingerprint(model), "model": config}

    def weight(self, name: str) -> np.ndarray:
        """By its name among the frozen weights."""
        if self.kept_by:
            return read_frozen(self.kept_by, name)
        return self._model.weight(name.removeprefix(TEACHER))

    @functools.cached_property
    def _model(self) -> Pretrained:
        hosts.first_then_others(
            functools.partial(huggingface.pin, self.name), lambda commit: commit
        )
        model = find_model(self.name).open()
        if model.untrained():
            raise UserError(f"{self.name} has no masked-LM head, so it has nothing to teach.")
        return model


def _fingerprint(model: Pretrained) -> str:
    digest = xxhash.xxh3_128()
    for name in Network(model.config, model.tokenizer.vocab_size).weights:
        digest.update(np.ascontiguousarray(model.weight(name)).view(np.uint8).data)
    return digest.hexdigest()
