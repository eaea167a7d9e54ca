"""A model ready for use: logits, and text generated with a key/value cache."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxpt.convert.hf_weights import Pretrained
from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.errors import UserError
from jaxpt.infer.stored import opening_token
from jaxpt.model.layers import Compute
from jaxpt.model.network import Network, Params
from jaxpt.model.transformer import Caches
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer

_PROMPT_CHUNK = 32  # A prompt goes in by chunks and single tokens, so only two shapes compile.


@dataclass(frozen=True)
class Model:
    network: Network
    tokenizer: Tokenizer
    params: Params
    mesh: Mesh
    compute: Compute
    opening: int | None
    """The token from which training predicted a document's first, if there was one."""
    between_launches: Callable[[Any], None] = lambda result: None
    """Called with each result of the devices. A run's signal ends an evaluation from here."""
    step: int | None = None
    """Of the checkpoint that it was read from, if it is a run's."""

    @classmethod
    def of(cls, pretrained: Pretrained, predicts_first_token: bool = True) -> Self:
        """In float32, on one device."""
        network = Network(pretrained.config, pretrained.tokenizer.vocab_size)
        mesh = make_mesh(MeshShape(), jax.local_devices()[:1])
        params = network.place(pretrained.weight, mesh)
        opening = opening_token(pretrained.tokenizer, predicts_first_token)
        parts = (network, pretrained.tokenizer, params, mesh, Compute(), opening)
        return cls(*parts, step=pretrained.step)

    def logits(self, text: str | Sequence[int]) -> np.ndarray:
        """[tokens, vocab_size]. Text is framed as in training; ids are taken as they are."""
        ids = np.asarray(
            prompt_ids(text, self.tokenizer, self._causal) if isinstance(text, str) else text
        )
        longest = self.network.longest_text
        if ids.ndim != 1 or not 0 < len(ids) <= longest or ids.dtype.kind not in "iu":
            raise UserError(
                f"This model takes one text of 1 to {longest} token ids, "
                f"not {ids.dtype} values of shape {ids.shape}."
            )
        if (outside := ids[(ids < 0) | (ids >= self.tokenizer.vocab_size)]).size:
            raise UserError(f"Id {outside[0]} is outside 0 to {self.tokenizer.vocab_size - 1}.")
        self.warn_if_past_context(len(ids))
        return np.asarray(self._run(ids, 0, None)[0])

    def warn_if_past_context(self, length: int) -> None:
        if length > (context := self.network.context):
            log.warning("%d tokens are more than the %d that this model is for.", length, context)

    def generate(
        self,
        prompt: str = "",
        *,
        tokens: int = 100,
        temperature: float = 0.8,
        top_p: float = 0.95,
        seed: int = 0,
        special_tokens: Literal["text", "parse"] = "text",
    ) -> str:
        """The prompt and its continuation; from a masked model, the prompt with its masks filled.

        Temperature 0 takes the likeliest token. Generation ends early at the end token. With
        `parse`, the prompt may spell special tokens, and the continuation may have them.
        """
        if tokens < 0 or seed < 0 or not temperature >= 0 or not 0 < top_p <= 1:
            raise UserError("tokens, seed and temperature must be 0 or more, and top_p in (0, 1].")
        parses = special_tokens == "parse"
        ids = prompt_ids(prompt, self.tokenizer, self._causal, parses)
        if not prompt and self.opening is None:
            log.warning("this run never learned how a document starts. Give it a prompt.")
        allowed = self.tokenizer.special_ids if parses else {self.tokenizer.end}
        never = sorted(self.tokenizer.special_ids - (allowed if self._causal else set()))
        choose = functools.partial(pick, temperature, top_p, never, np.random.default_rng(seed))
        if self._causal:
            ids += self._continue(ids, tokens, choose)
        else:
            require_masks(prompt, self.tokenizer)
            pairs = zip(ids, self.logits(ids), strict=True)
            ids = [choose(logits) if id_ == self.tokenizer.mask else id_ for id_, logits in pairs]
        frame = (self.tokenizer.begin, self.tokenizer.end)
        return self.tokenizer.decode([id_ for id_ in ids if id_ not in frame])

    def _continue(self, prompt: list[int], tokens: int, choose: Any) -> list[int]:
        room = min(self.network.context, 1 << max(7, (len(prompt) + tokens - 1).bit_length()))
        cache = self.network.empty_cache(room, self.compute.dtype)
        ids, unread, at = list(prompt), latest(prompt, room, self.tokenizer), 0
        while len(ids) < len(prompt) + tokens:
            if at + len(unread) > room:  # The context is full: start again from its later half.
                unread, at = latest(ids, room // 2, self.tokenizer), 0
            while unread:
                size = _PROMPT_CHUNK if len(unread) >= _PROMPT_CHUNK else 1
                logits, cache = self._run(unread[:size], at, cache)
                unread, at = unread[size:], at + size
            if (chosen := choose(np.asarray(logits)[-1])) == self.tokenizer.end:
                break
            ids.append(chosen)
            unread = [chosen]
        return ids[len(prompt) :]

    @property
    def _causal(self) -> bool:
        return self.network.config.causal

    def _run(self, ids: Any, start: int, cache: Caches | None) -> tuple[Array, Caches]:
        forward = _compiled_forward(self.network, self.mesh, self.compute)
        result = forward(self.params, np.asarray(ids, np.int32), np.int32(start), cache)
        self.between_launches(result[0])
        return jax.block_until_ready(result)  # Or a long prompt would queue too many launches.


@functools.cache
def _compiled_forward(network: Network, mesh: Mesh, compute: Compute) -> Any:
    # One text, of any length, suits no fused kernel.
    plain = Compute(compute.dtype, compiler_options=compute.compiler_options)
    forward, whole = functools.partial(network.logits, compute=plain), placed(mesh)
    placements = (network.shardings(mesh), whole, whole, whole)
    return plain.jit(mesh, forward, in_shardings=placements, out_shardings=whole)


def prompt_ids(prompt: str, tokenizer: Tokenizer, causal: bool, parses: bool = False) -> list[int]:
    """A prompt as the model saw text in training. A masked model's may spell out masks.

    With no begin token, only an empty prompt follows the end token, as in transformers.
    """
    begin = [] if tokenizer.begin is None else [tokenizer.begin]
    if causal and parses:
        [ids] = tokenizer.parse_batch([prompt])
        return (ids if ids[: len(begin)] == begin else begin + ids) or [tokenizer.end]
    if causal or tokenizer.mask is None:
        return begin + tokenizer.encode(prompt) or [tokenizer.end]
    first, *rest = re.split(_mask_pattern(tokenizer), prompt)
    after_masks = [id_ for part in rest for id_ in (tokenizer.mask, *tokenizer.encode(part))]
    return [*begin, *tokenizer.encode(first), *after_masks, tokenizer.end]


def latest(ids: list[int], count: int, tokenizer: Tokenizer) -> list[int]:
    """At most `count` ids from the end. The begin token stays: some models are lost without it."""
    begin = [] if tokenizer.begin is None else [tokenizer.begin]
    return ids[:] if len(ids) <= count else begin + ids[len(ids) - count + len(begin) :]


def require_masks(prompt: str, tokenizer: Tokenizer) -> None:
    if not re.search(_mask_pattern(tokenizer), prompt):
        raise UserError(f"This model fills in masks. Put [MASK] in the prompt {prompt!r}.")


def _mask_pattern(tokenizer: Tokenizer) -> str:
    # A word's token holds the space before it, so the mask that stands for it does too.
    own = tokenizer.decode([tokenizer.mask or 0])
    return rf" ?(?:\[MASK\]|{re.escape(own)})"


def pick(
    temperature: float, top_p: float, never: list[int], rng: np.random.Generator, logits: np.ndarray
) -> int:
    """Draw from the fewest likeliest tokens that together have probability `top_p`."""
    logits = np.nan_to_num(logits.astype(np.float64), nan=0, posinf=1e30, neginf=-1e30)
    logits[never] = -np.inf
    if temperature == 0:
        return int(logits.argmax())
    order = np.argsort(-logits, kind="stable")
    mass = np.cumsum(np.exp((logits[order] - logits.max()) / temperature))
    kept = mass[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    return int(order[np.searchsorted(kept, rng.random() * kept[-1])])
