"""Made-up documents, for measuring speed without a corpus or a tokenizer."""

import numpy as np
from upath import UPath

from jaxpt.corpus.ranges import Folder
from jaxpt.corpus.store import Shard, TokenStore
from jaxpt.data.objectives import TokenIds

_BEGIN, _END, _MASK = 2, 3, 4  # As in a BERT vocabulary.


def documents(tokens: int, vocab_size: int, mean_length: float) -> tuple[np.ndarray, np.ndarray]:
    """Ids by Zipf's law in documents of log-normal length, and where each document starts."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(mean_length) - 0.5, 1, int(2 * tokens / mean_length) + 9)
    starts = np.append(0, np.cumsum(lengths.astype(np.int64) + 2))
    starts = starts[starts < tokens - 2]
    ids = _MASK + ((vocab_size - _MASK) ** rng.random(tokens)).astype(np.uint32)
    ids[starts - 1], ids[starts] = _END, _BEGIN
    return ids, starts


def synthetic_source(
    folder: UPath, tokens: int, vocab_size: int, mean_length: float
) -> tuple[TokenStore, TokenIds]:
    """Written to `folder`, so that it is read as any source is."""
    ids, _ = documents(tokens, vocab_size, mean_length)
    (folder / "ids").write_bytes(ids.tobytes())
    shard = Shard(Folder(folder), "ids", tokens, ids.dtype, _END)
    special = TokenIds(vocab_size, _BEGIN, _END, _MASK, frozenset(range(_MASK + 1)))
    return TokenStore([shard], vocab_size, "synthetic", framed=True), special
