"""Held-out text: a fair sample of each source, which no source of the run trains on.

A source's division is settled once, and recorded as one of these settings:

- `scored` and `withheld`: the hashes of the stretches that it holds out, and of all that it does
  not train on. Every stretch with a hash under `below` is withheld.
- `windows` and `tokens`: so many tokens in evenly spread windows, where there is no list of
  stretches.
- `end`: its last so many tokens.
- `scored_spans` and `withheld_spans`: where such an end lies, once the source is read another way.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpt.corpus.store import HASHES, Stretches, TokenStore
from jaxpt.data.objectives import Batch, Objective
from jaxpt.data.packing import Packing
from jaxpt.data.sequences import (
    Division,
    SequenceAddress,
    Span,
    Text,
    TokenSequence,
    derive,
    read_sequences,
)
from jaxpt.devices.mesh import ceil_div
from jaxpt.errors import UserError
from jaxpt.system.console import log

Settings = dict[str, Any]

_WINDOW_TOKENS = 1024
_PHRASE_TOKENS = 8
_BYTES_PER_TOKEN = 4  # What `max_tokens` counts for, so that every tokenizer scores the same text.


def divide(
    stores: Mapping[str, TokenStore],
    holdout: float,
    max_tokens: int,
    settled: Mapping[str, Settings],
    parents: Sequence[Settings] = (),
) -> dict[str, Division]:
    """The sources that are `settled` stay as they are. The others fit in with them, and with what
    was held out from the model that the run starts from, which `parents` gives."""
    settings = dict(settled)
    sampled: dict[str, tuple[Stretches, np.ndarray, int]] = {}
    # Those with no list go first, so that the same tokens with a list can follow them.
    for name, store in sorted(stores.items(), key=lambda item: bool(item[1].stretches)):
        if name in settings:
            continue
        twins = (s for n, s in settings.items() if stores[n].fingerprint == store.fingerprint)
        most = max(1, int(store.tokens * holdout)) if holdout else 0
        if twin := next((each for each in twins if not is_by_content(each)), None):
            settings[name] = twin
        elif most and store.stretches and len(own := _lowest(store.stretches, holdout, max_tokens)):
            sampled[name] = (store.stretches, *_unseen_by(parents, store.stretches, own))
        else:
            tokens = 0 if store.is_chat else min(most, max_tokens)  # A window would cut them.
            settings[name] = {"windows": ceil_div(tokens, _WINDOW_TOKENS), "tokens": tokens}
    settings |= _fitted(sampled, stores, settings)
    return {name: division_of(store, settings[name]) for name, store in stores.items()}


def is_by_content(settings: Settings) -> bool:
    return "scored" in settings


def division_of(store: TokenStore, settings: Settings) -> Division:
    if is_by_content(settings):
        return _by_content(store, settings)
    if "scored_spans" in settings:
        withheld, held_out = Text(settings["withheld_spans"]), Text(settings["scored_spans"])
    elif "windows" in settings:
        count = settings["windows"]
        length = settings["tokens"] // max(count, 1)
        starts = [((2 * n + 1) * store.tokens // count - length) // 2 for n in range(count)]
        withheld = held_out = Text((start, start + length) for start in starts)
    else:
        withheld = held_out = Text([(store.tokens - settings["end"], store.tokens)])
    return Division(withheld.rest_of(store.tokens), held_out, settings)


def _by_content(store: TokenStore, settings: Settings) -> Division:
    hashes = _hashes(settings["withheld"])
    found = store.stretches.among(hashes) if store.stretches else None
    if found is None or not np.isin(hashes, found["hash"]).all():
        raise UserError(
            "data.sources: a source has the run's tokens, but does not list the stretches of text "
            "that the run holds out. Give the text as it was, or prepare that again."
        )
    scored = found[np.isin(found["hash"], _hashes(settings["scored"]))]
    scored = scored[np.sort(np.unique(scored["hash"], return_index=True)[1])]
    withheld, held_out = (Text(each[["start", "stop"]].tolist()) for each in (found, scored))
    return Division(withheld.rest_of(store.tokens), held_out, settings, int(scored["bytes"].sum()))


def end_moved(old: TokenStore, tokens: int, new: TokenStore) -> Settings:
    """Where the last `tokens` of `old` are in `new`, which is another reading of the same files."""
    withheld, scored, files, old_files = [], [], new.files(), old.files()
    added = [span for name, span in files.items() if name not in old_files]
    if added and old.stretches and new.stretches:  # A file that was skipped may have a copy.
        found = new.stretches.among(
            _overlapping(old.stretches, [(old.tokens - tokens, old.tokens)])
        )
        for low, high in added:
            own = found[(low <= found["start"]) & (found["start"] < high)]
            withheld += own[["start", "stop"]].tolist()
    for name, (first, stop) in old_files.items():
        if (start := max(first, old.tokens - tokens)) >= stop or name not in files:
            continue
        low, high = files[name]
        if start == first or high - low == stop - first:
            sure = possible = (low + start - first, high)
        else:
            growth = max(0, high - low - (stop - first))
            low = max(low, high - 2 * (stop - start) - growth)
            sure, possible = _found_again(old.read(start, stop), new.read(low, high), low)
        scored.append(sure)
        withheld.append(possible)
    return {"scored_spans": sorted(scored), "withheld_spans": sorted(withheld)}


def _found_again(old: np.ndarray, new: np.ndarray, offset: int) -> tuple[Span, Span]:
    """The part of `new` that is surely the text of `old`, and all that may be. They differ in
    marks such as separators, so the first phrase that occurs just once shows where it starts."""
    content, stop = new.tobytes(), offset + len(new)
    for skipped in range(0, min(len(old) - _PHRASE_TOKENS, 1024), 4):
        phrase = old[skipped : skipped + _PHRASE_TOKENS].tobytes()
        if 0 <= (at := content.find(phrase)) == content.rfind(phrase):
            if (last := content.rfind(old[-_PHRASE_TOKENS:].tobytes(), at)) >= 0:
                stop = offset + last // new.itemsize + _PHRASE_TOKENS
            start = offset + at // new.itemsize
            return (start, stop), (max(offset, start - 2 * skipped), stop)
    return (stop, stop), (offset, stop)


def tokens_to_score(division: Division, max_tokens: int) -> int:
    """What `max_tokens` comes to in a source's own tokens."""
    if not division.held_out_bytes:
        return max_tokens
    text_bytes = _BYTES_PER_TOKEN * max_tokens
    return ceil_div(text_bytes * division.held_out.tokens, division.held_out_bytes)


def _lowest(stretches: Stretches, holdout: float, max_tokens: int) -> np.ndarray:
    """The lowest hashes, until they take their share from training or one more would be too much
    to score. There are none if they would take far more: the text is tiny, or copies of one page.
    """
    total = stretches.text_bytes
    share, most = max(1, int(total * holdout)), _BYTES_PER_TOKEN * max_tokens
    limit = 2 * HASHES * min(share, most) // total + 1
    while True:
        found = stretches.below(limit)
        hashes, firsts, copies = np.unique(found["hash"], return_index=True, return_counts=True)
        lengths = found["bytes"][firsts]
        taken = (lengths * copies).cumsum()
        count = min(taken.searchsorted(share) + 1, max(1, (lengths.cumsum() <= most).sum()))
        if count < len(hashes) or limit >= HASHES:
            break
        limit *= 4
    return hashes[:count] if 2 * taken[:count].max() <= total + share else hashes[:0]


def _unseen_by(
    parents: Sequence[Settings], stretches: Stretches, own: np.ndarray
) -> tuple[np.ndarray, int]:
    """A source's choice, given what a parent has trained on; and the hash below which it has all.

    If the source has text that the parent held out, then the parent has read others of its
    stretches, but none with a hash as low as those.
    """
    below, inherited = int(own[-1]) + 1, []
    for parent in filter(is_by_content, parents):
        if len(shared := stretches.among(_hashes(parent["withheld"]))):
            below = min(below, parent["below"])
            inherited.append(shared["hash"])
    return np.unique(np.concatenate([own[own < below], *inherited])), below


def _fitted(
    sampled: Mapping[str, tuple[Stretches, np.ndarray, int]],
    stores: Mapping[str, TokenStore],
    settled: Mapping[str, Settings],
) -> dict[str, Settings]:
    """Each new source withholds what any source scores, and scores nothing that is trained on."""
    if not sampled:
        return {}
    chosen = np.unique(np.concatenate([hashes for _, hashes, _ in sampled.values()]))
    trained = np.empty(0, np.int64)
    for name, settings in settled.items():
        withheld = _hashes(settings.get("withheld", ""))
        if stretches := stores[name].stretches:
            trained = np.union1d(trained, np.setdiff1d(stretches.among(chosen)["hash"], withheld))
    others = [_hashes(settings.get("scored", "")) for settings in settled.values()]
    for name, settings in settled.items():
        if ("end" in settings or "scored_spans" in settings) and (own := stores[name].stretches):
            held_out = division_of(stores[name], settings).held_out
            others.append(_overlapping(own, held_out.spans(0, held_out.tokens)))
    scored = np.concatenate([np.setdiff1d(chosen, trained), *others])
    return {
        name: {
            "below": min(below, int(np.intersect1d(own, trained).min(initial=below))),
            "scored": _packed(np.setdiff1d(own, trained)),
            "withheld": _packed(np.unique(stretches.among(scored)["hash"])),
        }
        for name, (stretches, own, below) in sampled.items()
    }


def _overlapping(stretches: Stretches, spans: Iterable[Span]) -> np.ndarray:
    """The hashes of those that have tokens in any of these spans. It reads their whole list."""
    every = stretches.below(HASHES)
    overlaps = np.zeros(len(every), bool)
    for start, stop in spans:
        overlaps |= (every["start"] < stop) & (start < every["stop"])
    return every["hash"][overlaps]


def _packed(hashes: np.ndarray) -> str:
    return b64encode(hashes.astype("<i8").tobytes()).decode()


def _hashes(packed: str) -> np.ndarray:
    return np.frombuffer(b64decode(packed), "<i8")


class HeldOutSequences:
    """The sequences of a text to score: all of them, or evenly spaced ones if that is too many."""

    def __init__(
        self, store: TokenStore, objective: Objective, max_tokens: int, text: Text | None = None
    ):
        """Without a `text`, the whole store is scored."""
        is_set, text = text is None, text or Text([(0, store.tokens)])
        window, stride = objective.cut.window, objective.cut.stride

        def chosen(whole: int) -> list[int]:
            count = min(whole, ceil_div(max_tokens, stride))
            return [n * whole // count for n in range(count)]

        if store.is_chat:
            packing = Packing(store, text, window)
            if packing.too_long and is_set:
                log.warning("eval.sets: %s", packing.left_out())
            spans = [packing.spans(n) for n in chosen(packing.sequences)]
        else:
            every = range(0, text.tokens - (window - stride), stride)
            starts = [every[n] for n in chosen(len(every))]
            spans = [text.spans(start, min(start + window, text.tokens)) for start in starts]
        self._addresses = [SequenceAddress(store, s, derive("held out", s[0][0])) for s in spans]
        self._objective = objective
        self._read: dict[int, TokenSequence] = {}

    def __call__(self, is_wanted: Callable[[int], bool]) -> Iterator[Batch[np.ndarray] | None]:
        """None stands for each whose number is not wanted. The others are read only once."""
        numbers = range(len(self._addresses))
        unread = [n for n in numbers if is_wanted(n) and n not in self._read]
        self._read |= zip(unread, read_sequences([self._addresses[n] for n in unread]), strict=True)
        return (self._objective(self._read[n]) if is_wanted(n) else None for n in numbers)
