"""The text of a web page, an e-book or a PDF. Each file is one document."""

import io
import posixpath
import re
import threading
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import IO
from urllib.parse import unquote
from xml.etree import ElementTree

from jaxpt.corpus.files import MAX_RECORD_BYTES, BadRecord, Input, decompressed
from jaxpt.corpus.readers import Bad, Document, encoding_fault
from jaxpt.errors import UserError

_CHARSET = re.compile(rb"""<(?:meta|\?xml)[^>]*(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.I)
# XHTML may close these at once. An HTML parser would take the rest of the page for their content.
_SELF_CLOSED = re.compile(r"<(title|script|style|textarea|iframe|nav|pre)\b[^<>]*/>", re.I)
_MENUS = {"nav": "nav", "div": "div[role=navigation]", "ul": "ul[role=navigation]"}
_PERMALINKS = "a.headerlink"  # The "¶" that Sphinx and MkDocs hide beside each heading.
_CELL_GAP = re.compile(r"(?<=\S) ?\t\t")

_PDFIUM = threading.Lock()  # It may be used by one thread at a time.
_EDGE_LINES = 2  # At the top and at the bottom of a page, so many may be a header or a footer.
_NEARBY_PAGES = 4
_PAGE_NUMBER = re.compile(r"(\d{1,5})|\b[ivxl]+\b")
# PDFium marks most of the hyphens that end a line, and joins the lines.
_BROKEN_WORD = re.compile(r"\b(\w+)(?:[\ufffe\x02]\n?|\xad\n|(?<=[^\W\d])-\n(?=[^\W\d]))(\w+)")
_WORD = re.compile(r"\w+(?:-\w+)?")
_PLAIN = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_PLAIN |= dict.fromkeys([*range(9), *range(11, 32), 0xAD, 0xFFFE], "")


def extracted(file: Input, number: int, stored: IO[bytes], format: str) -> Document | Bad:
    """Being one document, a file can be set aside even if it is damaged."""
    with decompressed(file, stored) as stream:
        may_be_large = format != "html" and not file.compression  # Its pictures are not unpacked.
        content = stream.read() if may_be_large else stream.read(MAX_RECORD_BYTES + 1)
    if not may_be_large:
        _require_within_limit(file, len(content))
    if format == "html" and not content.strip():
        return Document(number, 1, "")
    try:
        if format == "html":
            text = _html_text(content)
        else:
            text = _pdf_text(content) if format == "pdf" else _epub_text(file, content)
        if not text.strip():
            raise BadRecord("has no text, only markup or pictures")
    except BadRecord as cause:
        return Bad(number, 0, str(cause), "")
    return Document(number, 1, f"{text}\n")


def _require_within_limit(file: Input, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise UserError(
            f"{file.name}: unpacks to more than the limit of {MAX_RECORD_BYTES >> 20} MiB. Take it "
            "out, or convert it to plain text, which may have any size."
        )


def _damaged(format: str, why: object) -> BadRecord:
    return BadRecord(
        f"is damaged, or is no {format}: {str(why).rstrip('.')}. Copy or download it again"
    )


# HTML


def _html_text(content: bytes) -> str:
    """All that a reader sees, but for the menus. A guess at the main content would lose words."""
    from resiliparse.extract.html2text import extract_plain_text

    markup = _SELF_CLOSED.sub("", _decoded(content)).replace("</summary>", "</summary><br>")
    # A menu that was left unclosed holds the rest of the page.
    closed = [tag for tag in _MENUS if markup.count(f"<{tag}") == markup.count(f"</{tag}")]
    skipped = [_PERMALINKS, *(_MENUS[tag] for tag in closed)]
    text = extract_plain_text(markup, alt_texts=False, list_bullets=False, skip_elements=skipped)
    return _CELL_GAP.sub("\t", text).replace("\xad", "").strip("\n")


def _decoded(content: bytes) -> str:
    """As UTF-8, or else in the encoding that the page declares."""
    from resiliparse.parse.encoding import map_encoding_to_html5

    fault, declared = encoding_fault(content), _CHARSET.search(content)
    if not fault:
        return content.decode("utf-8-sig")
    encoding = map_encoding_to_html5(declared[1].decode()) if declared else None
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        raise BadRecord(fault) from None


# EPUB


def _epub_text(file: Input, content: bytes) -> str:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            chapters = _spine(file, archive)
            _require_within_limit(file, sum(archive.getinfo(name).file_size for name in chapters))
            if not _encrypted(file, archive).isdisjoint(chapters):
                raise BadRecord("is encrypted (DRM), so its text cannot be read")
            texts = [_html_text(archive.read(name)) for name in chapters]
    except KeyError as error:
        raise _damaged("EPUB", f"a part is missing: {error.args[0]}") from None
    except (zipfile.BadZipFile, zlib.error, SyntaxError, EOFError, NotImplementedError) as error:
        raise _damaged("EPUB", error) from None
    return "\n\n".join(filter(str.strip, texts))


def _spine(file: Input, archive: zipfile.ZipFile) -> list[str]:
    """The chapters' names in the archive, in the order in which they are read."""
    if any(entry.flag_bits & 1 for entry in archive.infolist()):
        raise BadRecord("is encrypted, so its text cannot be read")
    if (root := _xml(file, archive, "META-INF/container.xml").find(".//{*}rootfile")) is None:
        raise KeyError("its list of chapters")
    package = _xml(file, archive, path := root.attrib["full-path"])
    items = {item.get("id"): item.attrib for item in package.iterfind(".//{*}item")}
    spine = [items[each.get("idref")] for each in package.iterfind(".//{*}itemref")]
    return [
        posixpath.normpath(posixpath.join(posixpath.dirname(path), unquote(item["href"])))
        for item in spine
        if not item.get("media-type", "").startswith("image/")
    ]


def _encrypted(file: Input, archive: zipfile.ZipFile) -> set[str]:
    """Many a free book lists its fonts here."""
    if (name := "META-INF/encryption.xml") not in archive.namelist():
        return set()
    listed = _xml(file, archive, name).iterfind(".//{*}CipherReference")
    return {unquote(each.get("URI", "")) for each in listed}


def _xml(file: Input, archive: zipfile.ZipFile, name: str) -> ElementTree.Element:
    _require_within_limit(file, archive.getinfo(name).file_size)
    return ElementTree.fromstring(archive.read(name))


# PDF


def _pdf_text(content: bytes) -> str:
    pages = [list(filter(str.strip, text.splitlines())) for text in _pages(content)]
    # A scanned book often has one page of text, about the scanning.
    if 4 * (with_text := sum(map(bool, pages))) < len(pages):
        raise BadRecord(
            f"has no text on {len(pages) - with_text} of its {len(pages)} pages. If it is scanned, "
            "give it a text layer with an OCR program such as ocrmypdf"
        )
    text = "\n".join(line.rstrip() for page in _without_headers(pages) for line in page)
    return _rejoined(text).translate(_PLAIN)


def _pages(content: bytes) -> list[str]:
    import pypdfium2

    if b"%%EOF" not in content.rstrip(b"\0")[-4096:]:  # PDFium would give the pages that are left.
        raise _damaged("PDF", "its end is missing")
    texts = []
    with _PDFIUM:
        try:
            with closing(pypdfium2.PdfDocument(content)) as document:
                for page in document:
                    with closing(page), closing(page.get_textpage()) as layer:
                        texts.append(layer.get_text_range())
        except pypdfium2.PdfiumError as error:
            if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                raise BadRecord("is encrypted. Save a copy that needs no password") from None
            raise _damaged("PDF", error) from None
    return texts


def _without_headers(pages: list[list[str]]) -> list[list[str]]:
    """A header or a footer is a line at a page's edge that nearby pages have at theirs."""
    bodies = pages
    for _ in range(_EDGE_LINES):
        seen: dict[str, set[int]] = defaultdict(set)
        for number, lines in enumerate(bodies):
            for form in (form for line in lines[:1] + lines[-1:] for form in _forms(line, number)):
                seen[form].add(number)
        bodies = [_body(lines, number, seen, len(pages)) for number, lines in enumerate(bodies)]
    kept, whole = (sum(len(line) for lines in each for line in lines) for each in (bodies, pages))
    return bodies if 2 * kept > whole else pages  # Forms and slides repeat what is their text.


def _body(lines: list[str], number: int, seen: dict[str, set[int]], pages: int) -> list[str]:
    nearby = set(range(number - _NEARBY_PAGES, number + _NEARBY_PAGES + 1))
    least = 2 if pages <= 4 else 3

    def repeats(line: str) -> bool:
        return any(len(seen[form] & nearby) >= least for form in _forms(line, number))

    if lines and repeats(lines[0]):
        lines = lines[1:]
    return lines[:-1] if lines and repeats(lines[-1]) else lines


def _forms(line: str, page: int) -> Iterator[str]:
    """A line as it is, and with each number in turn taken for one that grows with the page's."""
    yield (line := line.strip())
    for found in _PAGE_NUMBER.finditer(line):
        offset = int(found[1]) - page if found[1] else ""
        yield f"{line[: found.start()]}\0{offset}\0{line[found.end() :]}"


def _rejoined(text: str) -> str:
    """A word that a line's end broke keeps its hyphen only if the text spells it so elsewhere, or
    if a name or a number follows it."""
    words = Counter(_WORD.findall(text.lower()))

    def whole(found: re.Match[str]) -> str:
        head, tail = found.groups()
        joined, hyphenated = head + tail, f"{head}-{tail}"
        is_compound = words[hyphenated.lower()] > words[joined.lower()]
        is_name = head[-1].islower() and tail[0].isupper() and not words[joined.lower()]
        return hyphenated if is_compound or is_name or tail[0].isdigit() else joined

    return _BROKEN_WORD.sub(whole, text)
