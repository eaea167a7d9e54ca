"""A model ready for use: logits, and text generated with a key/value cache."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxpt.convert.hf_weights import Pretrained
from jaxpt.convert.stored import opening_token
from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.errors import UserError
from jaxpt.model.layers import Compute, Stacks
from jaxpt.model.network import Network
from jaxpt.model.transformer import Params, Transformer, params_of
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

    @functools.cached_property
    def module(self) -> Transformer:
        """As an `nnx.Module`. If it is trained in place, `generate` and `logits` follow it."""
        return self.network.bind(self.params, _plain(self.compute))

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
        if length > (context := self.network.max_positions):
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
        if not all(isinstance(each, Integral) and each >= 0 for each in (tokens, seed)):
            raise UserError("tokens and seed must be whole numbers, 0 or more.")
        if not (0 <= temperature < math.inf and 0 < top_p <= 1):
            raise UserError("temperature must be 0 or more and finite, and top_p in (0, 1].")
        if special_tokens not in ("text", "parse"):
            raise UserError(f"special_tokens must be text or parse, not {special_tokens!r}.")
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
        # The tokens that frame the text go. Any that the prompt spells within it stay.
        is_framed = ids[0] == self.tokenizer.begin or not self.tokenizer.encode(prompt)
        return self.tokenizer.decode(ids[int(is_framed) : None if self._causal else -1])

    def _continue(self, prompt: list[int], tokens: int, choose: Any) -> list[int]:
        room = min(self.network.max_positions, _padded(len(prompt) + tokens, least=128))
        if len(prompt) > room:
            log.warning(
                "the model sees only the last %d of the prompt's %d tokens.", room, len(prompt)
            )
        empty = _empty_caches(self.network, room, self.compute.dtype)
        ids, caches = list(prompt), empty
        text, read = latest(prompt, room, self.tokenizer), 0
        while len(ids) < len(prompt) + tokens:
            if len(text) > room:  # The context is full: start again from its later half.
                text, read, caches = latest(ids, room // 2, self.tokenizer), 0, empty
            logits_V, caches = self._read(text, read, caches)
            if (chosen := choose(logits_V)) == self.tokenizer.end:
                break
            ids.append(chosen)
            text, read = [*text, chosen], len(text)
        return ids[len(prompt) :]

    def _read(self, text: list[int], read: int, caches: Stacks | None) -> tuple[np.ndarray, Any]:
        """The logits after `text`, of which the caches have `read` tokens, and the next caches."""
        if caches is None:  # All of it again, padded so that few lengths compile.
            length = min(self.network.max_positions, _padded(len(text), least=_PROMPT_CHUNK))
            logits_TV, _ = self._run(np.pad(text, (0, length - len(text))), 0, None)
            return np.asarray(logits_TV)[len(text) - 1], None
        while read < len(text):
            size = _PROMPT_CHUNK if len(text) - read >= _PROMPT_CHUNK else 1
            logits_TV, caches = self._run(text[read : read + size], read, caches)
            read += size
        return np.asarray(logits_TV)[-1], caches

    @property
    def _causal(self) -> bool:
        return self.network.config.causal

    def _run(self, ids: Any, start: int, caches: Stacks | None) -> tuple[Array, Stacks | None]:
        params = params_of(self.module) if "module" in vars(self) else self.params
        forward = _compiled_forward(self.network, self.mesh, _plain(self.compute))
        result = forward(params, np.asarray(ids, np.int32), np.int32(start), caches)
        self.between_launches(result[0])
        return jax.block_until_ready(result)  # Or a long prompt would queue too many launches.


def logits_from(
    model: Transformer, ids_T: Array, start: Array, caches: Stacks | None
) -> tuple[Array, Stacks | None]:
    """The logits of one text, or of its tokens from `start` on if `caches` have those before."""
    positions_BT = start + jnp.arange(len(ids_T))[None]
    x_BTD, extras = model.hidden_states(ids_T[None], positions_BT, 0 * positions_BT, caches=caches)
    return model.logits(x_BTD)[0], caches and {key: extras[key] for key in caches}


@functools.cache
def _compiled_forward(network: Network, mesh: Mesh, compute: Compute) -> Any:
    def forward(params: Params, *text: Any) -> Any:
        return logits_from(network.bind(params, compute), *text)

    whole = placed(mesh)
    placements = (network.shardings(mesh), whole, whole, whole)
    return compute.jit(mesh, forward, in_shardings=placements, out_shardings=whole)


@functools.lru_cache(maxsize=2)
def _empty_caches(network: Network, length: int, dtype: str) -> Stacks | None:
    """On the host, so that every process of a run can hand them to the mesh."""
    return jax.device_get(jax.jit(lambda: network.empty_caches(length, dtype))())


def _plain(compute: Compute) -> Compute:
    """One text, of any length, suits no fused kernel."""
    return Compute(compute.dtype, compiler_options=compute.compiler_options)


def _padded(length: int, least: int) -> int:
    """The next power of two."""
    return max(least, 2 ** (length - 1).bit_length())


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
