"""What a plan chooses between: the scaling laws, a model for each width, and the text's size.

A `Design` is a shape and a number of tokens. The rest of its config follows from those two.
"""

import math
import os
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, ValidationError

from jaxpt.clean.job import Forecast, forecast
from jaxpt.config.data import SourceConfig, TokenizerConfig
from jaxpt.config.load import from_keys, load
from jaxpt.config.model import ModelConfig
from jaxpt.config.run import Config
from jaxpt.corpus.documents import Sample, draw
from jaxpt.corpus.index import Corpus
from jaxpt.corpus.sources import open_source, prepared_folder, text_of, tokenizer_for
from jaxpt.devices.machine import Machine
from jaxpt.errors import UserError
from jaxpt.model.network import Network
from jaxpt.runs.status import find_runs
from jaxpt.sizing.fitting import fit
from jaxpt.sizing.laws import PUBLISHED, SizeLaw
from jaxpt.system.files import locate, read_json, user_cache
from jaxpt.tokenizer import Tokenizer, load_tokenizer
from jaxpt.tokenizer.tokenizer import learn_vocabulary

RECIPE = "speedrun"
WIDTHS = [quarters * 2**power for power in range(3, 12) for quarters in (4, 5, 6, 7)]
_TUNED_TOKENS = 480_000  # The length of the runs that the recipe's rate was tuned on.
DECAY_TIMESCALE = 0.25
"""At the peak rate, weight decay alone would shrink a weight e-fold in this share of the run."""

MOST_EPOCHS = 16  # The law of the loss levels off where a real run overfits.

FITTED_TOKENS_FOR_BATCH = (2e9, 100e9)

_TOKENS_A_PARAMETER = 10
"""The recipe's best use of FLOPs. The published law, which is for AdamW, has 20."""
_LAW = PUBLISHED._replace(b=PUBLISHED.b * (_TOKENS_A_PARAMETER / 20) ** PUBLISHED.beta)
_WORTH_OF_THE_OUTPUT_MATRIX = 0.5  # Of each of its parameters, against one in a block.

_VOCAB_SIZES = [halves * 2**power for power in range(9, 17) for halves in (2, 3)][:-1]
LARGEST_TRIED = 2**15
# A larger vocabulary gives fewer tokens, but slower ones, in a model with more to remember by.
# Tokens that take 1% longer are worth it if they are this many per cent fewer.
_PRICE_OF_TIME = 0.28
_MOST_TOKENS_A_DIMENSION = 128  # A narrow model cannot tell more of them apart.

_EVALUATIONS = 4
_TOKENS_TO_FILL_AN_ACCELERATOR = 8192
_ENOUGH_STEPS = 1000
_SAMPLE_CHARACTERS = 4_000_000
_LEAST_OF_A_SOURCE = 500_000
_USUAL_CHARACTERS_PER_TOKEN = 3
_CHARACTERS_TO_LEARN_A_TOKEN = 200


class Evidence(NamedTuple):
    """The law that a model is sized by."""

    law: SizeLaw = _LAW
    fitted_parameters: tuple[float, float] = (100e3, 2e6)
    name: str = "the law of Muennighoff et al. (2023), adjusted to this recipe"
    tokenizer: TokenizerConfig | None = None
    """That of the user's ladder, in whose tokens its law counts."""

    @classmethod
    def of_ladder(cls, name: str) -> "Evidence":
        """The best variant's, from a folder of runs or from what `jaxpt fit --json` printed."""
        path = locate(name)
        found = read_json(path) if path.is_file() else fit(find_runs([name])).figures
        try:
            own = _FittedLadder.model_validate(found)
        except ValidationError:
            raise UserError(
                f"--law {name}: has no law of sizes. Give the folder of a jaxpt sweep --sizes, or "
                "what jaxpt fit --json printed for that."
            ) from None
        source = f"the law of {name}" + (f" with {own.name}" if own.name else "")
        return cls(SizeLaw(**dict(own.law)), own.fitted_on.parameters, source, own.tokenizer)

    def parameters_of(self, shape: "ModelShape") -> float:
        """As this law counts them."""
        if self.tokenizer:
            return shape.flops_per_token / 6
        return shape.parameters - (1 - _WORTH_OF_THE_OUTPUT_MATRIX) * shape.vocab_size * shape.width


class _FittedLadder(BaseModel):
    """What a plan takes of the figures of `jaxpt fit`."""

    class Law(BaseModel, allow_inf_nan=False):
        floor: NonNegativeFloat
        a: PositiveFloat
        alpha: Annotated[float, Field(ge=0.01, le=2)]
        b: PositiveFloat
        beta: Annotated[float, Field(ge=0.01, le=2)]

    class Ranges(BaseModel):
        parameters: tuple[PositiveFloat, PositiveFloat]

    name: str
    law: Law
    fitted_on: Ranges
    tokenizer: TokenizerConfig


def best_batch_tokens(tokens: float) -> float:
    """Li et al. (2025), "Step Law": the best batch depends on the run's length alone."""
    return 0.58 * tokens**0.571


def best_vocab_size(parameters: float) -> float:
    """Through the optima of Tao et al. (2024): 43,000 at 3B parameters, and 216,000 at 70B."""
    return 43_000 * (parameters / 3e9) ** 0.5


def rate_factor(times_as_many_tokens: float) -> float:
    """Bjorck et al. (2024): at one batch size, a longer run wants a lower learning rate."""
    return times_as_many_tokens**-0.32


@dataclass(frozen=True)
class ModelShape:
    width: int
    vocab_size: int

    @property
    def seq_len(self) -> int:
        """GPT-2's 1,024 at a width of 768. Attention then takes under a fifth of the FLOPs."""
        return min(max(2 ** int(math.log2(1.5 * self.width)), 64), 4096)

    @property
    def keys(self) -> dict[str, int]:
        """The depth is near that of the published models: 16 at 1,024 and 42 at 4,096."""
        head_size = 32 if self.width < 256 else 64 if self.width < 2048 else 128
        heads = max(n for n in range(1, self.width // head_size + 1) if self.width % (2 * n) == 0)
        keys = {"layers": max(2, round(self.width**0.7 / 8)), "width": self.width, "heads": heads}
        if head_size < 128:
            return keys
        return keys | {"kv_heads": heads // 4, "mlp_width": 3 * self.width}

    @property
    def parameters(self) -> int:
        """Without the input embeddings: the laws were fitted on models with one table."""
        return network_of(self).parameters - self.vocab_size * self.width

    @property
    def flops_per_token(self) -> float:
        return network_of(self).flops_per_token(self.seq_len, self.seq_len)

    def cost(self, on_cpu: bool) -> float:
        """A token's time, in FLOPs.

        A CPU multiplies by the large output matrix faster than by the blocks' small ones, but is
        slow over each logit. These terms fit timings at widths of 48 to 160, to within 8%.
        """
        if not on_cpu:
            return _flops_of_blocks(self.width) + 6 * self.width * self.vocab_size
        return _flops_of_blocks(self.width) + 600_000 + self.vocab_size * (290 + 1.4 * self.width)


@cache
def _flops_of_blocks(width: int) -> float:
    shape = ModelShape(width, _VOCAB_SIZES[0])
    return shape.flops_per_token - 6 * width * shape.vocab_size


def shape_of(width: int, lengths: dict[int, float], on_cpu: bool) -> ModelShape:
    """With the best vocabulary. `lengths` has the text's relative length in each one's tokens."""

    def price(size: int) -> float:
        return lengths[size] * ModelShape(width, size).cost(on_cpu) ** _PRICE_OF_TIME

    cheapest = min(min(lengths, key=price), _MOST_TOKENS_A_DIMENSION * width)
    wanted = max(cheapest, best_vocab_size(_flops_of_blocks(width) / 6))
    return ModelShape(width, min(lengths, key=lambda size: abs(math.log(size / wanted))))


@cache
def recipe() -> Config:
    return load(RECIPE)


@cache
def network_of(shape: ModelShape) -> Network:
    given = recipe().model.model_dump(exclude_unset=True)
    model = ModelConfig.model_validate(given | shape.keys | {"max_positions": shape.seq_len})
    return Network(model, shape.vocab_size)


class Text:
    """How many tokens the sources hold: guesses, until `tokenize_sample` has seen a tokenizer."""

    def __init__(self, sources: dict[str, SourceConfig], tokenizer_path: str | None):
        self.sources, self._samples = sources, dict[str, Sample]()
        self._corpora: dict[str, Corpus] = {}
        at_hand = {name: each for name, each in sources.items() if not each.tokens}
        prepared = (each.path for each in at_hand.values() if prepared_folder(each))
        self.tokenizer_path = tokenizer_path or next(prepared, None)
        self._given = load_tokenizer(self.tokenizer_path) if self.tokenizer_path else None
        self.sizes = {name: each.tokens or 0 for name, each in sources.items()}
        for name, source in at_hand.items():
            self.sizes[name] = self._first_size(name, source)

    @property
    def tokens(self) -> int:
        return sum(self.sizes.values())

    def lengths(self) -> dict[int, float]:
        """By the size of the vocabulary, how many tokens unseen text makes, in any unit.

        The sizes are those that the text has enough words to fill.
        """
        if self._given:
            return {self._given.vocab_size: 1}
        characters = sum(each.corpus_characters for each in self._samples.values())
        most = (characters or self.tokens) / _CHARACTERS_TO_LEARN_A_TOKEN
        sizes = [size for size in _VOCAB_SIZES if size <= most]
        tried = [size for size in sizes[::2] if size <= LARGEST_TRIED]
        if len(tried) < 2:
            return {_VOCAB_SIZES[0]: 1}
        found = [self._length(size) if self._samples else _usual_length(size) for size in tried]
        between = np.exp(np.interp(np.log(sizes), np.log(tried), np.log(found)))
        return dict(zip(sizes, between.tolist(), strict=True))

    def tokenize_sample(self, vocab_size: int) -> None:
        """A tokenizer that is trained for this stays in the cache, where the run finds it."""
        if not self._samples:
            return
        sources = list(self.sources.values())
        tokenizer = self._given or tokenizer_for(sources, vocab_size, user_cache())
        self.sizes |= {name: _tokens_in(each, tokenizer) for name, each in self._samples.items()}

    def forecasts(self) -> dict[str, Forecast]:
        """What cleaning would remove, of each source that is text."""
        return {
            name: forecast(corpus, _bytes_in(self._samples[name]))
            for name, corpus in self._corpora.items()
        }

    def _first_size(self, name: str, source: SourceConfig) -> int:
        if corpus := text_of(source, user_cache()):
            if corpus.is_chat:
                raise UserError(
                    f"{source.path}: holds conversations, which a context that is planned for text "
                    "would cut short. Plan the text alone, then train that run on them with "
                    "init_from and a longer data.seq_len."
                )
            self._corpora[name] = corpus
            characters = max(_SAMPLE_CHARACTERS // len(self.sources), _LEAST_OF_A_SOURCE)
            self._samples[name] = sample = draw(corpus, characters)
            return sample.corpus_characters // _USUAL_CHARACTERS_PER_TOKEN
        if not self._given:
            raise UserError(f"{source.path}: holds tokens. Name their tokenizer, with --tokenizer.")
        return open_source(source, self._given, user_cache()).tokens

    def _length(self, vocab_size: int) -> int:
        texts = [text for each in self._samples.values() for text in each.texts]
        seen = (text for n, text in enumerate(texts) if n % 10)
        return sum(map(len, learn_vocabulary(seen, vocab_size).encode_batch(texts[::10])))


def _usual_length(vocab_size: int) -> float:
    """Of text that is not at hand. Each doubling adds about as much to a token's bytes."""
    return 1 / math.log2(vocab_size / 16)


def _bytes_in(sample: Sample) -> float:
    text = "".join(sample.texts)
    return sample.corpus_characters * len(text.encode()) / len(text)


def _tokens_in(sample: Sample, tokenizer: Tokenizer) -> int:
    framing = 1 + (tokenizer.begin is not None)
    tokens = sum(len(ids) + framing for ids in tokenizer.encode_batch(sample.texts))
    return tokens * sample.corpus_characters // sum(map(len, sample.texts))


def batch_size_for(shape: ModelShape, tokens: float, machine: Machine) -> int:
    """The law's batch size, or more if the devices would idle and the run has steps to spare."""
    to_fill = _TOKENS_TO_FILL_AN_ACCELERATOR * machine.count * (machine.chip.platform != "cpu")
    wanted = max(best_batch_tokens(tokens), min(to_fill, tokens / _ENOUGH_STEPS))
    return machine.count * 2 ** max(0, round(math.log2(wanted / shape.seq_len / machine.count)))


@dataclass(frozen=True)
class Design:
    shape: ModelShape
    batch_size: int
    steps: int

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.shape.seq_len

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens

    @property
    def evaluated_tokens(self) -> int:
        """In each evaluation."""
        return round(min(max(self.tokens // 200, 30_000), 1_000_000), -4)

    @property
    def work(self) -> float:
        """The tokens trained on and those evaluated, which cost a third as much."""
        return self.tokens + _EVALUATIONS * self.evaluated_tokens / 3

    @property
    def rates(self) -> dict[str, float]:
        """For the recipe's base width and batch. The optimizer scales them from there."""
        optimizer = recipe().optimizer
        lr = optimizer.lr * rate_factor(self.tokens / _TUNED_TOKENS)
        decay = (optimizer.base_batch_tokens or 0) / (lr * DECAY_TIMESCALE * self.tokens)
        return {"lr": float(f"{lr:.2g}"), "weight_decay": float(f"{min(decay, 0.1):.2g}")}

    def keys(self, text: Text, run_dir: str) -> dict[str, Any]:
        path, sizes = text.tokenizer_path, text.sizes
        sources = {
            name: source.model_dump(exclude_defaults=True)
            | ({"weight": float(f"{sizes[name] / text.tokens:.3g}")} if len(sizes) > 1 else {})
            for name, source in text.sources.items()
        }
        return {
            "extends": RECIPE,
            "run_dir": run_dir,
            "tokenizer": {"path": path} if path else {"vocab_size": self.shape.vocab_size},
            "data": {"seq_len": self.shape.seq_len, "sources": sources},
            "model": self.shape.keys,
            "train": {"steps": self.steps, "batch_size": self.batch_size},
            "optimizer": self.rates,
            "eval": {
                "every": math.ceil(self.steps / _EVALUATIONS),
                "max_tokens": self.evaluated_tokens,
                "holdout": holdout(text.tokens),
                "prompts": [""],
            },
            "log": {"every": 10 if self.steps < 2000 else 50},
        }

    def config(self, text: Text) -> Config:
        """To be fitted and timed, which needs no folder."""
        return from_keys(self.keys(text, run_dir=os.devnull))


def holdout(tokens: int) -> float:
    return 0.05 if tokens < 1e6 else 0.01 if tokens < 1e9 else 0.001
