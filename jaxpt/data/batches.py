"""Sources, mixture and objective, put together as the run's batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jaxpt.config.data import DataConfig
from jaxpt.corpus.inputs import RUN_FORMAT
from jaxpt.corpus.store import TokenStore
from jaxpt.data.batch import Batch
from jaxpt.data.mixture import Draw, Mixture
from jaxpt.data.objectives import MaskedTokens, NextToken, Objective, TokenIds
from jaxpt.data.order import derive
from jaxpt.data.rows import Row, Rows, Span, read_rows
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
        self._held_out: dict[str, dict[Span, Row]] = {name: {} for name in stores}
        for name, rows in self.sources.items():
            if not rows.per_epoch:
                raise UserError(
                    f"data.sources.{name}: {config.sources[name].path} has {rows.tokens:,} tokens "
                    f"to train on, but one row needs {window:,}. Add text, or lower data.seq_len."
                )

    def rows(self, draws: Sequence[Draw]) -> list[Batch[np.ndarray]]:
        addresses = [self.sources[name].locate(index) for name, index in draws]
        return list(map(self.objective, read_rows(addresses)))

    def held_out(
        self, name: str, max_tokens: int, is_wanted: Callable[[int], bool] = lambda _: True
    ) -> Iterator[Batch[np.ndarray] | None]:
        """None stands for each row whose number is not wanted. The others are read only once."""
        addresses, read = self.sources[name].held_out_rows(max_tokens), self._held_out[name]
        wanted = {n: each for n, each in enumerate(addresses) if is_wanted(n)}
        unread = [each for each in wanted.values() if each.spans[0] not in read]
        read |= zip((each.spans[0] for each in unread), read_rows(unread), strict=True)
        return (
            self.objective(read[each.spans[0]]) if n in wanted else None
            for n, each in enumerate(addresses)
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
