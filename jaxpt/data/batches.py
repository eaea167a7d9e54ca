"""Sources, mixture and objective, put together as the run's batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from jaxpt.config.data import DataConfig
from jaxpt.config.plugins import is_registered
from jaxpt.config.timeline import Timeline
from jaxpt.corpus.inputs import RUN_FORMAT
from jaxpt.corpus.store import TokenStore
from jaxpt.data.batch import Batch
from jaxpt.data.held_out import HeldOutRows
from jaxpt.data.mixture import Draw, Mixture
from jaxpt.data.objectives import MaskedTokens, NextToken, Objective, PluginObjective, TokenIds
from jaxpt.data.order import derive
from jaxpt.data.rows import Cut, Rows, read_rows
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
        timeline: Timeline | None = None,
    ):
        """Without a `timeline`, every batch has `batch_size` rows."""
        self.timeline = timeline or Timeline.constant(batch_size, config.seq_len)
        self.mixture = Mixture(config.weights_by_stage(), self.timeline)
        self.objective = _objective(config, config.seq_len, stores, ids, run_format)
        is_plugin = is_registered("objective", config.objective)
        self._plugin = PluginObjective(config.objective, ids.vocab_size) if is_plugin else None
        cuts: dict[str, dict[int, Cut]] = {name: {} for name in stores}
        for _, same in groupby(self.timeline.shapes, lambda shape: shape.seq_len):
            start_step, _, seq_len = next(same)
            used = self.mixture.rows_used(start_step - 1)
            for name in stores:
                cuts[name][used[name]] = _objective(config, seq_len, stores, ids, run_format).cut
        self.sources = {
            name: Rows(store, derive(seed, name), holdout, cuts[name])
            for name, store in stores.items()
        }
        self._held_out: dict[tuple[str, int], HeldOutRows] = {}
        for name, rows in self.sources.items():
            if not rows.per_epoch:
                raise UserError(
                    f"data.sources.{name}: {config.sources[name].path} has {rows.tokens:,} tokens "
                    f"to train on, but one row needs {rows.window:,}. Add text, or lower "
                    "data.seq_len."
                )

    def rows(self, draws: Sequence[Draw]) -> list[Batch[np.ndarray]]:
        addresses = [self.sources[name].locate(index) for name, index in draws]
        rows = read_rows(addresses)
        if self._plugin:
            return [self._plugin(self.objective(row), row.seed) for row in rows]
        return list(map(self.objective, rows))

    def held_out(
        self, name: str, max_tokens: int, is_wanted: Callable[[int], bool] = lambda _: True
    ) -> Iterator[Batch[np.ndarray] | None]:
        if (key := (name, max_tokens)) not in self._held_out:
            self._held_out[key] = HeldOutRows(self.sources[name], self.objective, max_tokens)
        return self._held_out[key](is_wanted)


def _objective(
    config: DataConfig,
    seq_len: int,
    stores: Mapping[str, TokenStore],
    ids: TokenIds,
    run_format: int,
) -> Objective:
    if config.mask_rate is None:
        return NextToken(seq_len, config.mask_documents, ids if run_format > 1 else None)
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
    return MaskedTokens(seq_len, config.mask_documents, config.mask_rate, ids)
