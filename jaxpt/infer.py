"""A model ready for use: logits, and text or answers that are written with a cache."""

import datetime
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxpt.convert.hf_weights import Pretrained
from jaxpt.convert.stored import opening_token
from jaxpt.devices.mesh import MeshShape, make_mesh, placed
from jaxpt.errors import RunError, UserError
from jaxpt.model.layers import Compute, Stacks
from jaxpt.model.network import Network
from jaxpt.model.transformer import ByLayer, Params, Transformer, params_of
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.chat import ChatTemplate, Conversation, Message, checked_messages

_PROMPT_CHUNK = 32  # A prompt goes in by chunks and single tokens, so only two shapes compile.
_CHAT_ROOM = 512  # Each token pays for all of its cache's room, and more means compiling again.

SpecialTokens = Literal["text", "parse"]
Choose = Callable[[np.ndarray], int]
"""Picks a token by its logits."""


@dataclass(frozen=True)
class Sampling:
    """As the arguments of `Model.generate`."""

    tokens: int
    temperature: float
    top_p: float
    seed: int
    special_tokens: SpecialTokens

    def __post_init__(self) -> None:
        if not all(isinstance(each, Integral) and each >= 0 for each in (self.tokens, self.seed)):
            raise UserError("tokens and seed must be whole numbers, 0 or more.")
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1):
            raise UserError("temperature must be 0 or more and finite, and top_p in (0, 1].")
        if self.special_tokens not in ("text", "parse"):
            raise UserError(f"special_tokens must be text or parse, not {self.special_tokens!r}.")

    @property
    def parses(self) -> bool:
        return self.special_tokens == "parse"

    def chooser(self, never: Iterable[int]) -> Choose:
        rng = np.random.default_rng(self.seed)
        return functools.partial(pick, self.temperature, self.top_p, sorted(never), rng)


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
    by_layer: bool = False
    """Whether to sample with each layer's weights and caches apart. A CPU would copy them out of
    their stacks for every token, which takes several times as long as using them."""

    @classmethod
    def of(cls, pretrained: Pretrained, predicts_first_token: bool = True) -> Self:
        """In float32, on one device."""
        pretrained.require_head()
        network = Network(pretrained.config, pretrained.tokenizer.vocab_size)
        mesh = make_mesh(MeshShape(), jax.local_devices()[:1])
        return cls(
            network=network,
            tokenizer=pretrained.tokenizer,
            params=network.place(pretrained.weight, mesh),
            mesh=mesh,
            compute=Compute(),
            opening=opening_token(pretrained.tokenizer, predicts_first_token),
            step=pretrained.step,
            by_layer=jax.default_backend() == "cpu",
        )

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
        return np.asarray(self._run(self._current_params, ids, 0, None)[0])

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
        special_tokens: SpecialTokens = "text",
    ) -> str:
        """The prompt and its continuation; from a masked model, the prompt with its masks filled.

        Temperature 0 takes the likeliest token. Generation ends early at the end token. With
        `parse`, the prompt may spell special tokens, and the continuation may have them.
        """
        sampling = Sampling(tokens, temperature, top_p, seed, special_tokens)
        return "".join(self.stream(prompt, sampling))

    def stream(self, prompt: str, sampling: Sampling) -> Iterator[str]:
        """The text of `generate`, in parts as it is written."""
        tokenizer = self.tokenizer
        text = _unframed_ids(prompt, tokenizer, self._causal, sampling.parses)
        ids = _framed(text, tokenizer, self._causal)
        if not self._causal:
            require_masks(prompt, tokenizer)
            choose = sampling.chooser(never=tokenizer.special_ids)
            logits_TV = self.logits(ids)[-1 - len(text) : -1]
            pairs = zip(text, logits_TV, strict=True)
            filled = [choose(logits) if id_ == tokenizer.mask else id_ for id_, logits in pairs]
            yield tokenizer.decode(filled)
            return
        if not prompt and self.opening is None:
            log.warning("this run never learned how a document starts. Give it a prompt.")
        never = () if sampling.parses else tokenizer.special_ids - {tokenizer.end}
        yield tokenizer.decode(text)
        continuation = self._continue(ids, sampling.tokens, sampling.chooser(never))
        yield from tokenizer.decode_stream(continuation, after=text)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        tokens: int = 1024,
        temperature: float = 0.8,
        top_p: float = 0.95,
        seed: int = 0,
        special_tokens: SpecialTokens = "text",
    ) -> str:
        """The assistant's next answer to `messages`, each of which has a `role` and `content`."""
        sampling = Sampling(tokens, temperature, top_p, seed, special_tokens)
        return "".join(Chat(self, sampling, messages, tools).answer())

    def _continue(self, prompt: list[int], tokens: int, choose: Choose) -> Iterator[int]:
        reader = _Reader(self, least_room=_padded(len(prompt) + tokens, least=128))
        return islice(reader.write(prompt, choose, {self.tokenizer.end}), tokens)

    @property
    def _causal(self) -> bool:
        return self.network.config.causal

    @property
    def _current_params(self) -> Params:
        return params_of(self.module) if "module" in vars(self) else self.params

    def _run(
        self, params: Params, ids: Any, start: int, caches: Stacks | None, by_layer: bool = False
    ) -> tuple[Array, Stacks | None]:
        """It uses the caches up."""
        compute = replace(_plain(self.compute), unroll=by_layer)
        forward = _compiled_forward(self.network, self.mesh, compute)
        result = forward(params, np.asarray(ids, np.int32), np.int32(start), caches)
        self.between_launches(result[0])
        return jax.block_until_ready(result)  # Or a long prompt would queue too many launches.


class Chat:
    """A conversation with a model, which keeps what it has read from one turn to the next."""

    def __init__(
        self,
        model: Model,
        sampling: Sampling,
        messages: Sequence[Message] = (),
        tools: list[dict[str, Any]] | None = None,
    ):
        self._template = ChatTemplate(model.tokenizer, datetime.datetime.now())
        if not model.network.config.causal:
            raise UserError("This model fills in masks, and cannot chat. Use jaxpt sample.")
        self.messages, self._tools = checked_messages(messages), tools
        self._model, self._sampling = model, sampling
        self._choose = sampling.chooser(never=())
        self._reader = _Reader(model, _CHAT_ROOM)
        self.written = 0
        """The tokens of the latest answer."""

    def say(self, text: str) -> Iterator[str]:
        """The answer to the user's next message."""
        self.messages.append({"role": "user", "content": text})
        return self.answer()

    def answer(self) -> Iterator[str]:
        """In parts as it is written. It joins the messages, even if it is broken off."""
        tokenizer, most = self._model.tokenizer, self._sampling.tokens
        stops = {tokenizer.end, *self._template.stop_ids, *tokenizer.source.stop_ids}
        prompt, self.written = self._prompt(), 0

        def ids() -> Iterator[int]:
            self._reader.set_bookmark(prompt[:-1])
            for token in islice(self._reader.write(prompt, self._choose, stops), most):
                self.written += 1
                yield token

        message = {"role": "assistant", "content": ""}
        self.messages.append(message)
        for part in tokenizer.decode_stream(ids()):
            message["content"] += part
            yield part

    def _prompt(self) -> list[int]:
        """Once the context is nearly full, the earliest turns go until half of it is free."""

        def ids() -> list[int]:
            return self._template.prompt(Conversation(self.messages, self._tools), parses=parses)

        if not self.messages:
            raise UserError("There is no message to answer.")
        parses, context = self._sampling.parses, self._model.network.max_positions
        prompt = ids()
        if len(prompt) + min(self._sampling.tokens, context // 4) <= context:
            return prompt
        count = len(self.messages)
        while len(prompt) > context // 2:
            turns = [n for n, message in enumerate(self.messages) if message["role"] == "user"]
            if len(turns) < 2:
                break
            del self.messages[turns[0] : turns[1]]
            prompt = ids()
        if dropped := count - len(self.messages):
            log.warning("the context is full, so the model forgets the first %d messages.", dropped)
        return prompt


class _Read(NamedTuple):
    ids: list[int]
    caches: Stacks | None


class _Reader:
    """Takes a model through texts, and reads only what is new in one that goes on from the last.

    A cache cannot be taken back by a token, since it may be a recurrent state. So a text that
    differs earlier is read from the bookmark, or else from its start.
    """

    def __init__(self, model: Model, least_room: int):
        self._model, self._context = model, model.network.max_positions
        self._room = min(least_room, self._context)
        self._last: _Read | None = None
        self._bookmark: _Read | None = None
        self._params: dict[str, Any] = dict(model._current_params)
        for name, weight in model.network.weights.items():
            if model.by_layer and weight.layers:
                self._params[name] = _views(self._params[name], model.mesh)

    def write(self, prompt: list[int], choose: Choose, stops: set[int]) -> Iterator[int]:
        """The tokens after a prompt, up to one of `stops`."""
        tokenizer, context = self._model.tokenizer, self._context
        if len(prompt) > context:
            log.warning(
                "the model sees only the last %d of the prompt's %d tokens.", context, len(prompt)
            )
        text = latest(prompt, context, tokenizer)
        while (chosen := choose(self._logits_after(text))) not in stops:
            yield chosen
            text = [*text, chosen]
            if len(text) > context:  # Start again from its later half.
                text = latest(text, context // 2, tokenizer)

    def set_bookmark(self, text: list[int]) -> None:
        """Read this much, and keep a copy. A template may rewrite the answer that comes next."""
        if 0 < len(text) < self._context and self._empty_caches() is not None:
            self._logits_after(text)
            self._bookmark = self._last and _Read(text, jax.tree.map(np.array, self._last.caches))

    def _logits_after(self, text: list[int]) -> np.ndarray:
        model, last = self._model, self._last
        self._last = None  # Its caches are used up below.
        if len(text) > self._room:
            self._room = min(self._context, _padded(len(text) + self._room // 2, self._room))
            last = self._bookmark = None
        known = (e for e in (last, self._bookmark) if e and text[:-1][: len(e.ids)] == e.ids)
        ids, caches = next(known, None) or ([], self._empty_caches())
        if caches is None:  # All of it again, padded so that few lengths compile.
            length = min(self._context, _padded(len(text), least=_PROMPT_CHUNK))
            padded = np.pad(text, (0, length - len(text)))
            logits_TV, _ = model._run(self._params, padded, 0, None, model.by_layer)
            return np.asarray(logits_TV)[len(text) - 1]
        read = len(ids)
        while read < len(text):
            size = _PROMPT_CHUNK if len(text) - read >= _PROMPT_CHUNK else 1
            chunk = text[read : read + size]
            logits_TV, caches = model._run(self._params, chunk, read, caches, model.by_layer)
            read += size
        self._last = _Read(text, caches)
        return np.asarray(logits_TV)[-1]

    def _empty_caches(self) -> Stacks | None:
        """On the mesh, as later ones are, or the second token would compile again."""
        caches = _empty_caches(self._model.network, self._room, self._model.compute.dtype)
        caches = _by_layer(caches) if self._model.by_layer else caches
        whole = placed(self._model.mesh)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, whole, lambda _: x.copy()), caches
        )


def _views(stack: Array, mesh: Mesh) -> ByLayer:
    """Of a CPU's array, without a copy."""
    return ByLayer(jax.device_put(list(np.asarray(stack)), placed(mesh), may_alias=True))


def _by_layer(stacks: Any) -> Any:
    return jax.tree.map(lambda stack: ByLayer(list(stack)), stacks)


def logits_from(
    model: Transformer, ids_T: Array, start: Array, caches: Stacks | None
) -> tuple[Array, Stacks | None]:
    """The logits of one text, or of its tokens from `start` on if `caches` have those before."""
    positions_BT = start + jnp.arange(len(ids_T))[None]
    x_BTD, extras = model.hidden_states(ids_T[None], positions_BT, 0 * positions_BT, caches=caches)
    return model.logits(x_BTD)[0], caches and {key: extras[key] for key in caches}


@functools.cache
def _compiled_forward(network: Network, mesh: Mesh, compute: Compute) -> Any:
    def forward(params: Params, ids_T: Array, start: Array, caches: Stacks | None) -> Any:
        logits_TV, caches = logits_from(network.bind(params, compute), ids_T, start, caches)
        return logits_TV, _by_layer(caches) if compute.unroll else caches

    whole = placed(mesh)
    placements = (whole if compute.unroll else network.shardings(mesh), whole, whole, whole)
    options = {"in_shardings": placements, "out_shardings": whole, "donate_argnums": 3}
    return compute.jit(mesh, forward, **options)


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


def prompt_ids(prompt: str, tokenizer: Tokenizer, causal: bool) -> list[int]:
    """A prompt as the model saw text in training. A masked model's may spell out masks."""
    return _framed(_unframed_ids(prompt, tokenizer, causal, parses=False), tokenizer, causal)


def _unframed_ids(prompt: str, tokenizer: Tokenizer, causal: bool, parses: bool) -> list[int]:
    """If it `parses`, a prompt may spell its own frame, which is dropped."""
    mask = None if causal else tokenizer.mask
    first, *rest = [prompt] if mask is None else re.split(_mask_pattern(tokenizer), prompt)
    ids = tokenizer.encode(first, parses=parses)
    for part in rest:
        ids += [cast(int, mask), *tokenizer.encode(part, parses=parses)]
    if parses and ids[:1] == [tokenizer.begin]:
        del ids[0]
    if parses and not causal and ids[-1:] == [tokenizer.end]:
        del ids[-1]
    return ids


def _framed(text: list[int], tokenizer: Tokenizer, causal: bool) -> list[int]:
    """With no begin token, only an empty text follows the end token, as in transformers."""
    ids = text if tokenizer.begin is None else [tokenizer.begin, *text]
    return ids if causal and ids else [*ids, tokenizer.end]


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
    if np.isnan(logits).any():
        raise RunError(
            "The model's logits are not numbers, so its weights are damaged or have diverged. "
            "Take an earlier step, or copy the model again."
        )
    logits = np.nan_to_num(logits.astype(np.float64), posinf=1e30, neginf=-1e30)
    logits[never] = -np.inf
    if temperature == 0:
        return int(logits.argmax())
    odds = np.exp((logits - logits.max()) / temperature)
    # Sorting is slow, and the rest together have less than the probability that is left out.
    likely = np.flatnonzero(odds >= (1 - top_p) * odds.mean())
    order = likely[np.argsort(-logits[likely], kind="stable")]
    mass = np.cumsum(odds[order])
    kept = mass[: np.searchsorted(mass, top_p * odds.sum()) + 1]
    return int(order[np.searchsorted(kept, rng.random() * kept[-1])])
