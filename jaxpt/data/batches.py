"""Sources, mixture and objective, put together as the run's batches."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from jaxpt.config.data import DataConfig
from jaxpt.config.plugins import is_registered
from jaxpt.config.timeline import Timeline
from jaxpt.corpus.store import TokenStore
from jaxpt.data.batch import Batch
from jaxpt.data.held_out import HeldOutRows
from jaxpt.data.mixture import Draw, Mixture
from jaxpt.data.objectives import (
    MaskedTokens,
    NextToken,
    Objective,
    PluginObjective,
    TokenIds,
    cut_of,
)
from jaxpt.data.order import derive
from jaxpt.data.rows import Cut, Division, Position, Rows, Text, read_rows
from jaxpt.errors import UserError


class Batches:
    def __init__(
        self,
        config: DataConfig,
        stores: Mapping[str, TokenStore],
        ids: TokenIds,
        *,
        batch_size: int,
        seed: int,
        timeline: Timeline | None = None,
        divisions: Mapping[str, Division] | None = None,
        starts: Mapping[str, Position] | None = None,
        predicts_first_token: bool = True,
        fills_epoch_at: Collection[int] = (),
    ):
        """Without a `timeline`, every batch has `batch_size` rows. Without `divisions`, nothing is
        held out. A source that is not in `starts` begins the order that `seed` gives it."""
        self.timeline = timeline or Timeline.constant(batch_size, config.seq_len)
        self.mixture = Mixture(config.weights_by_stage(), self.timeline)
        self.objective = _objective(config, stores, ids, predicts_first_token)
        is_plugin = is_registered("objective", config.objective)
        self.plugin = PluginObjective(config.objective, ids.vocab_size) if is_plugin else None
        self.sources: dict[str, Rows] = {}
        for name, store in stores.items():
            whole = Division(Text([(0, store.tokens)]), Text([]), {})
            division = (divisions or {}).get(name, whole)
            start = (starts or {}).get(name, Position(derive(seed, name)))
            rows = rows_of(config, self.mixture, name, store, division, start, fills_epoch_at)
            self.sources[name] = rows
        self._held_out: dict[tuple[str, int], HeldOutRows] = {}

    def rows(self, draws: Sequence[Draw]) -> list[Batch[np.ndarray]]:
        addresses = [self.sources[name].locate(index) for name, index in draws]
        rows = read_rows(addresses)
        if self.plugin:
            return [self.plugin(self.objective(row), row.seed) for row in rows]
        return list(map(self.objective, rows))

    def held_out(
        self, name: str, max_tokens: int, is_wanted: Callable[[int], bool] = lambda _: True
    ) -> Iterator[Batch[np.ndarray] | None]:
        if (key := (name, max_tokens)) not in self._held_out:
            store, text = self.sources[name].store, self.sources[name].division.held_out
            self._held_out[key] = HeldOutRows(store, self.objective, max_tokens, text)
        return self._held_out[key](is_wanted)


def rows_of(
    config: DataConfig,
    mixture: Mixture,
    name: str,
    store: TokenStore,
    division: Division,
    start: Position,
    fills_epoch_at: Collection[int],
) -> Rows:
    """One source's rows, at each length that the run's steps have."""
    cuts: dict[int, Cut] = {}
    fills = set()
    for seq_len, same in groupby(mixture.timeline.shapes, lambda shape: shape.seq_len):
        step = next(same).start_step
        row = mixture.rows_used(step - 1)[name]
        cuts[row] = cut_of(seq_len, masked=config.mask_rate is not None)
        if step in fills_epoch_at:
            fills.add(row)
    tokens, window = division.training.tokens, max(cut.window for cut in cuts.values())
    if tokens < window:
        raise UserError(
            f"data.sources.{name}: {config.sources[name].path} has {tokens:,} tokens to train on, "
            f"but one row needs {window:,}. Add text, or lower data.seq_len."
        )
    return Rows(store, division, start, cuts, fills)


def _objective(
    config: DataConfig, stores: Mapping[str, TokenStore], ids: TokenIds, predicts_first_token: bool
) -> Objective:
    seq_len = config.seq_len
    if config.mask_rate is None:
        return NextToken(seq_len, config.mask_documents, ids if predicts_first_token else None)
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
