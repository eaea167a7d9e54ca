"""What is held against a document on its own: junk, another language, an evaluation's text, and
the lines at its edges that many others have too.

No rule asks for English, for sentences or for spaces between words, as those made for web pages do.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from jaxpt.clean.words import SHINGLE, Sketches, Words
from jaxpt.config.data import ReadOptions
from jaxpt.corpus.documents import fragments, read_documents
from jaxpt.corpus.hub import list_named
from jaxpt.corpus.index import grouped, index_corpus
from jaxpt.corpus.readers import Bad, all_rows
from jaxpt.errors import UserError
from jaxpt.system.console import for_sharing, log


class Cut(NamedTuple):
    """Characters to be taken out of a document that stays."""

    start: int
    stop: int
    reason: str
    against: str | None = None
    """The place of the evaluation's item that they quote."""


def merged(cuts: Iterable[Cut]) -> list[Cut]:
    """In order, and with those that overlap as one."""
    apart: list[Cut] = []
    for cut in sorted(cuts, key=lambda cut: cut.start):
        if apart and cut.start < apart[-1].stop:
            apart[-1] = apart[-1]._replace(stop=max(cut.stop, apart[-1].stop))
        else:
            apart.append(cut)
    return apart


def without(text: str, cuts: Sequence[Cut], filler: str = "") -> str:
    """With a `filler` for each character that is cut, the others keep their positions."""
    parts, at = list[str](), 0
    for cut in cuts:
        parts += (text[at : cut.start], filler * (cut.stop - cut.start))
        at = cut.stop
    return "".join([*parts, text[at:]])


# Code, markup and tables

_SIGNS_OF_CODE = (
    *(" = ", "()", "{\n", "}\n", ");\n", "):\n", ">\n", "|\n"),
    *("\nimport ", "\n#include", "\n#define", "\n# ", "\n//", "\n * "),
)


def is_code(text: str) -> bool:
    """Or markup, or a table: a text whose lines need each other."""
    middle = max(0, len(text) // 2 - 1024)
    text = f"\n{text[middle : middle + 2048]}\n".replace("\r", "")
    lines = max(text.count("\n"), len(text) / 80)
    return sum(map(text.count, _SIGNS_OF_CODE)) > max(1, lines / 8)


# Junk

_ENCODED = re.compile(r"(?=[A-Za-z+/=_-]{0,59}\d)[A-Za-z0-9+/=_-]{60,}")


def junk(texts: Sequence[str], words: Words, sketches: Sketches) -> dict[int, str]:
    """What is wrong with each text that plainly teaches nothing, by its number."""
    sizes, found = np.array([len(text) for text in texts]), {}
    shingles = words.counts[sketches.texts] - SHINGLE + 1
    for number in sketches.texts[sketches.variety() < shingles / 10].tolist():
        if not is_code(texts[number]):
            found[number] = "repeats the same few words"
    has_long_words = (words.letters > 16 * words.counts) & (words.letters >= 100)
    for number in np.flatnonzero(has_long_words).tolist():
        if len(set(text := texts[number].strip())) <= 2:
            found[number] = "repeats one character"
        elif sum(map(len, _ENCODED.findall(text))) > 0.9 * len(text):
            found[number] = "is encoded data, such as base64"
    for number in np.flatnonzero(words.letters < sizes / 20).tolist():
        if words.letters[number] < sum(map(len, texts[number].split())) / 20:
            found[number] = "has hardly a letter or a digit"
    for number in np.flatnonzero(words.damaged > np.maximum(sizes / 10, 3)).tolist():
        found[number] = "is full of control or replacement characters"
    return found


# Languages

UNKNOWN, NO_LANGUAGE = "und", "zxx"  # As in ISO 639.
_LEAST_CHANCE = 0.3
# ISO 639 counts these within the language, and the identifier takes some Mandarin for Wu.
_VARIETIES = {"zh": ["wuu", "yue"], "ar": ["ary", "arz"], "no": ["nn"]}


@cache
def identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def known_languages(given: Iterable[str]) -> tuple[str, ...]:
    codes = sorted({code.strip().lower() for each in given for code in each.split(",")})
    for code in codes:
        if code not in (known := sorted(identifier().labels)):
            raise UserError(f"--language {code}: is not one of these codes: {' '.join(known)}.")
    return (*codes, *(variety for code in codes for variety in _VARIETIES.get(code, [])))


def language_of(excerpt: str) -> str:
    code, chance = identifier().classify(" ".join(excerpt.split()))
    return NO_LANGUAGE if is_code(excerpt) else code if chance >= _LEAST_CHANCE else UNKNOWN


def other_language(text: str, wanted: Collection[str]) -> str | None:
    """A text's language, if it is clearly none of those `wanted`. One that is too short to tell
    stays, and so does code. A text that seems foreign gets a second and longer look."""
    for excerpts in (3, 16):
        ranking = identifier().rank(_excerpts(text, excerpts))
        (code, chance), own = ranking[0], sum(each for name, each in ranking if name in wanted)
        if chance < _LEAST_CHANCE or own > chance / 10 or code == NO_LANGUAGE:
            return None
    return None if is_code(text) else code


def _excerpts(text: str, count: int, characters: int = 200) -> str:
    """From all over a text, so that a preface does not decide."""
    text = text.strip()
    if len(text) > count * characters:
        starts = ((2 * n + 1) * (len(text) - characters) // (2 * count) for n in range(count))
        text = " ".join(text[start : start + characters] for start in starts)
    return " ".join(text.split())


# Contamination

_NGRAM = 13
# The fewest words that give an item away: of a question with an answer, of a text, and of a line.
_SHORTEST_PAIR, _SHORTEST_TEXT, _SHORTEST_LINE = 4, 6, 8
_LABEL = re.compile(r"^\w+:", re.MULTILINE)  # As in "Question:".
_REST_OF_LINE = 200
_FILTER_BITS = 24


class Item(NamedTuple):
    """A part of an evaluation, in each form in which a document may have it."""

    place: str
    texts: list[str]
    pairs: Sequence[str] = ()
    """Its question with each of its answers."""

    @classmethod
    def of_question(cls, place: str, query: str, answers: Sequence[str]) -> "Item":
        bare = _LABEL.sub("", query)
        return cls(place, [bare], [f"{q} {answer}" for q in (query, bare) for answer in answers])


def items_in(path: str) -> Iterator[Item]:
    """The documents of a text, or the records of a benchmark, whatever their keys."""
    corpus = index_corpus(list_named([path], None, scored=True), ReadOptions())
    for _, group in groupby(corpus.spans, lambda span: span.number):
        spans = list(group)
        file, format = spans[0].file, spans[0].format
        name = for_sharing(file.name)
        if format != "text" and not spans[0].is_typeset:
            for row in all_rows(file, format, []):
                if isinstance(row, Bad):
                    raise UserError(f"{file.name}:{row.line}: {row.cause}. Fix the line.")
                yield _item_of(f"{name}:{row.line}", row.fields)
        else:
            for document in read_documents(spans, corpus.options):
                place = name if format == "text" else f"{name}:{document.line}"
                yield Item(place, list(fragments(document.text, 1 << 20)))


def _item_of(place: str, fields: dict[str, Any]) -> Item:
    match fields:
        case {"query": str() as query, "choices": list() as choices}:
            return Item.of_question(place, query, choices)
        case {"text": str() as text}:
            return Item(place, [text])
    return Item(place, [text for text in _strings(fields) if "://" not in text or " " in text])


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def phrases_of(name: str, items: Iterable[Item]) -> pa.Table:
    """The `hash` of each run of words that gives an item away, and that item's `place`."""

    def weight(item: Item) -> int:
        return 64 + sum(map(len, [*item.texts, *item.pairs]))

    tables, count, found = [], 0, 0
    for batch in grouped(items, weight, 1 << 18):
        hashes, numbers = _phrases(batch)
        places = pa.array([item.place for item in batch])
        tables.append(pa.table({"hash": hashes, "place": places.take(numbers)}))
        count, found = count + len(batch), found + len(np.unique(numbers))
    if not found:
        raise UserError(f"--against {name}: has no text of {_SHORTEST_TEXT} words or more.")
    if found < count:
        message = "%s: %d of its %d items have too few words to be looked for."
        log.warning(message, name, count - found, count)
    return pa.concat_tables(tables)


def _phrases(items: list[Item]) -> tuple[np.ndarray, np.ndarray]:
    """Every n-gram of a long text, and the whole of a short text or line; and whose each is."""
    forms: list[Any] = []
    for number, item in enumerate(items):
        lines = [line for text in item.texts if "\n" in text for line in text.split("\n")]
        forms += [(text, number, _SHORTEST_PAIR) for text in item.pairs]
        forms += [(text, number, _SHORTEST_TEXT) for text in item.texts]
        forms += [(line, number, _SHORTEST_LINE) for line in lines]
    texts, numbers, shortest = ([form[column] for form in forms] for column in range(3))
    words, hashes, owners = Words(texts), [], []
    lengths = np.minimum(words.counts, _NGRAM) * (words.counts >= shortest)
    for length in range(_SHORTEST_PAIR, _NGRAM + 1):
        ngrams, is_whole = words.ngrams(length)
        chosen = np.flatnonzero(is_whole & (lengths[words.owners[: len(ngrams)]] == length))
        hashes.append(ngrams[chosen])
        owners.append(words.owners[chosen])
    return np.concatenate(hashes), np.array(numbers, int)[np.concatenate(owners)]


class Evaluations:
    """Finds the phrases of `phrases_of` in documents."""

    def __init__(self, phrases: pa.Table):
        self._hashes, firsts = np.unique(phrases["hash"].to_numpy(), return_index=True)
        self._places = phrases["place"].take(firsts)
        self._may_have = np.zeros(1 << _FILTER_BITS, bool)  # Spares nearly every n-gram the search.
        self._may_have[self._hashes >> 64 - _FILTER_BITS] = True

    def quotations(self, words: Words) -> dict[int, list[Cut]]:
        """By the number of each text that has any."""
        found: dict[int, list[Cut]] = {}
        for length in range(_SHORTEST_PAIR, _NGRAM + 1):
            ngrams, is_whole = words.ngrams(length)
            firsts = np.flatnonzero(self._may_have[ngrams >> 64 - _FILTER_BITS] & is_whole)
            nearest = self._hashes.searchsorted(ngrams[firsts]) % len(self._hashes)
            is_same = self._hashes[nearest] == ngrams[firsts]
            firsts, places = firsts[is_same], self._places.take(nearest[is_same]).to_pylist()
            columns = (
                each.tolist() for each in (words.owners[firsts], *words.spans(firsts, length))
            )
            for owner, start, stop, place in zip(*columns, places, strict=True):
                found.setdefault(owner, []).append(Cut(start, stop, "contaminated", place))
        return {number: merged(cuts) for number, cuts in found.items()}


def to_ends_of_lines(text: str, cut: Cut) -> Cut:
    """If those are near. What is left of a quotation's lines is seldom worth having."""
    before = text.rfind("\n", max(0, cut.start - _REST_OF_LINE), cut.start)
    after = text.find("\n", cut.stop, cut.stop + _REST_OF_LINE)
    return cut._replace(start=before + 1 or cut.start, stop=after + 1 or cut.stop)


# Boilerplate. A document's end is treated as the start of its text in reverse.

_OWN_LINES = 2  # A title or a date may stand outside a header, or within it.
_OUTER_LINES, _OUTER_CHARACTERS = 5, 512
_EDGE_CHARACTERS = 1 << 15  # Project Gutenberg's licence has 19,000.
_SHORTEST_BOILERPLATE = 20
_SHORTEST_MENU = 4  # Lines.
_LINE = re.compile(r"\S(?:.*\S)?")
_PART_OF_THE_TEXT = re.compile(
    r"""
    ^ (\# | // | /?\* | import\  | from\ \S+\ import\ )     # Code.
    | \(\) | \ =\                                           # A call or an assignment.
    | [:;,{}：] $                                           # A speaker, or what leads on.
    | \b (\d{1,3} | [A-Za-z] | [IVXL]+) \W* $               # "Chapter 3", "The answer is B."
    """,
    re.VERBOSE,
)


def _edges(text: str, characters: int) -> tuple[str, str]:
    return text.lstrip()[:characters], text.rstrip()[: -characters - 1 : -1]


def _line_hashes(text: str) -> Iterator[int]:
    return map(xxh3_64_intdigest, map(str.encode, filter(None, map(str.strip, text.split("\n")))))


def _outer_hashes(edge: str) -> list[int]:
    return list(islice(_line_hashes(edge[:_OUTER_CHARACTERS]), _OUTER_LINES))


def outer_lines(text: str) -> list[int]:
    """The hashes of the first and the last few lines. If it has boilerplate, one of them is."""
    head, tail = _edges(text, _OUTER_CHARACTERS)
    return list({*_outer_hashes(head), *_outer_hashes(tail)})


def edge_lines(text: str, recurring_outer: Collection[int]) -> set[int]:
    """The hashes of the lines that may be boilerplate, going by which outer lines recur."""
    found: set[int] = set()
    for edge in _edges(text, _EDGE_CHARACTERS):
        outer = _outer_hashes(edge)
        recurring = [each for each in outer if each in recurring_outer]
        goes_deeper = recurring and len(outer) - len(recurring) <= _OWN_LINES
        found.update(_line_hashes(edge) if goes_deeper else recurring)
    return found


def boilerplate(text: str, repeated: Collection[int], *, may_be_code: bool) -> list[Cut]:
    """The runs of `repeated` lines at a text's edges, unless it is code or has nothing else."""
    head, tail = _edges(text, _EDGE_CHARACTERS)
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    spans = [(start + a, start + b) for a, b in _repeated_runs(head, repeated, direction=1)]
    spans += [(end - b, end - a) for a, b in _repeated_runs(tail, repeated, direction=-1)]
    cuts = merged(_with_blank_lines(text, *span) for span in spans)
    rest = without(text, cuts)
    return cuts if cuts and rest.strip() and not (may_be_code and is_code(rest)) else []


def _repeated_runs(
    edge: str, repeated: Collection[int], direction: int
) -> Iterator[tuple[int, int]]:
    """A run reaches only as far as its last line that could not be the text's own."""

    def is_repeated(line: re.Match[str]) -> bool:
        return xxh3_64_intdigest(line[0].encode()) in repeated

    own = 0
    for is_run, lines in groupby(_LINE.finditer(edge), is_repeated):
        if not is_run:
            if (own := own + len(list(islice(lines, _OWN_LINES + 1)))) > _OWN_LINES:
                return
            continue
        run = list(lines)
        texts = [line[0][::direction] for line in run]
        while run and not (_stands_alone(texts[-1]) or _is_menu(texts[-_SHORTEST_MENU:])):
            del run[-1], texts[-1]
        if sum(len(line[0].encode()) for line in run) >= _SHORTEST_BOILERPLATE:
            yield run[0].start(), run[-1].end()


@lru_cache(maxsize=4096)
def _stands_alone(line: str) -> bool:
    """As a notice does, and a name, a heading or a brace does not."""
    words = Words([line]).counts[0]
    return words >= (5 if line.isupper() else 3) and not _PART_OF_THE_TEXT.search(line)


def _is_menu(lines: list[str]) -> bool:
    """Each is a word or two, as a speaker's name is. But no play opens with so many in a row."""
    return len(set(lines)) == _SHORTEST_MENU and not any(
        _stands_alone(line) or _PART_OF_THE_TEXT.search(line) for line in lines
    )


def _with_blank_lines(text: str, start: int, stop: int) -> Cut:
    before, after = len(text[:start].rstrip()), len(text) - len(text[stop:].lstrip())
    start = text.find("\n", before) + 1 if before else 0
    return Cut(start, text.rfind("\n", 0, after) + 1 if after < len(text) else after, "boilerplate")
