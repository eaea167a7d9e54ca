"""Sources, mixture and objective, put together as the run's batches."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxpt.config.data import DataConfig
from jaxpt.corpus.inputs import RUN_FORMAT
from jaxpt.corpus.store import TokenStore
from jaxpt.data.batch import Batch
from jaxpt.data.mixture import Draw, Mixture
from jaxpt.data.objectives import MaskedTokens, NextToken, Objective, TokenIds
from jaxpt.data.order import derive
from jaxpt.data.rows import Rows
from jaxpt.errors import UserError


class Batches:
    def __init__(
        self,
        config: DataConfig,
        stores: Mapping[str, TokenStore],
        ids: TokenIds,
        *,
        batch_size: int,
        holdout: float,
        seed: int,
        run_format: int = RUN_FORMAT,
    ):
        self.batch_size = batch_size
        self.objective = _objective(config, stores, ids, run_format)
        self.mixture = Mixture(config.weights_by_stage(), batch_size)
        window, stride = self.objective.window, self.objective.stride
        self.sources = {
            name: Rows(store, derive(seed, name), holdout, window, stride)
            for name, store in stores.items()
        }
        for name, rows in self.sources.items():
            if not rows.per_epoch:
                raise UserError(
                    f"data.sources.{name}: {config.sources[name].path} has {rows.tokens:,} tokens "
                    f"to train on, but one row needs {window:,}. Add text, or lower data.seq_len."
                )

    def row(self, draw: Draw) -> Batch[np.ndarray]:
        name, index = draw
        return self.objective(self.sources[name][index])

    def most_segments(self, draws: Sequence[Draw]) -> int:
        """No row has more segments than this. Every host finds it, from the indexes alone."""
        documents = max(self.sources[name].documents(index) for name, index in draws)
        return documents + (self.objective.window < self.objective.seq_len)  # One for padding.

    def held_out(self, name: str, max_tokens: int) -> Iterator[Batch[np.ndarray]]:
        source = self.sources[name]
        return (
            self.objective(source.held_out_row(at)) for at in source.held_out_starts(max_tokens)
        )


def _objective(
    config: DataConfig, stores: Mapping[str, TokenStore], ids: TokenIds, run_format: int
) -> Objective:
    if config.mask_rate is None:
        return NextToken(config.seq_len, config.mask_documents, ids if run_format > 1 else None)
    if ids.mask is None or ids.begin is None:
        raise UserError(
            "tokenizer: the masked objective needs a mask token and a begin token, and this "
            "tokenizer lacks one. Use BERT's tokenizer, or set tokenizer.vocab_size."
        )
    for name, store in stores.items():
        if not store.framed:
            raise UserError(
                f"data.sources.{name}: the masked objective needs each document between a begin "
                "and an end token, and these are not. Prepare the text with `jaxpt prepare`."
            )
    return MaskedTokens(config.seq_len, config.mask_documents, config.mask_rate, ids)
