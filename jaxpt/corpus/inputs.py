"""The files of a corpus, and what their names say that they hold."""

from posixpath import splitext
from typing import NamedTuple

from upath import UPath

from jaxpt.config.data import TextFormat

MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
UNFINISHED = "unfinished.jaxpt"

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bzip2"}
FORMATS: dict[str, TextFormat] = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ".tex", ".raw"], "text"),
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "jsonl"),
    ".parquet": "parquet",
}
# These often hold labels or statistics beside a corpus, so in a folder the name proves less.
TABLES: dict[str, TextFormat] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".arrow": "arrow",
    ".feather": "arrow",
}
TOKEN_SUFFIXES = (".bin", ".ds")
# Notes and books: a chapter may be called testing.md.
PROSE_SUFFIXES = (".md", ".rst", ".tex")
_OTHER = """
    py pyi pyx ipynb c h cc cpp cxx hpp cu cs java kt scala go rs rb php pl lua swift m r jl hs js
    mjs jsx ts tsx vue css scss sh bash zsh bat cmd ps1 sql mk cmake gradle proto patch diff
    html htm xhtml xml svg rtf ps eps bib sty cls aux toc srt vtt
    yaml yml toml ini cfg conf env properties plist lock dvc url lnk desktop pem key crt
    log out err bak old orig rej swp tmp temp part partial incomplete crdownload aria2 torrent
    md5 sha1 sha256 sha512 sum crc sig asc metadata index idx map vocab model tiktoken
    pdf doc docx odt ppt pptx xls xlsx ods epub mobi azw3 djvu
    zip tar tgz 7z rar lz4 jar whl iso db sqlite sqlite3 orc avro tfrecord mds h5 hdf5
    bin ds dat npy npz pkl pickle pt pth ckpt safetensors onnx pyc so o a dll exe class
    jpg jpeg png gif bmp tif tiff webp ico mp3 wav flac ogg mp4 mov avi mkv ttf otf woff woff2
"""
OTHER_SUFFIXES = frozenset(f".{name}" for name in _OTHER.split())
"""Of files that a folder holds for another purpose. They are read only if a path names them."""


class Rules(NamedTuple):
    """How a source is read. A stored run may have some of these set, to keep its batches."""

    lists_every_file: bool = False
    """Every split of a dataset, a file once for each link, and a glob's finds in hidden folders."""
    lists_by_name: bool = False
    """No unknown extension, every split that a glob matches, and shards that are left over."""
    tables_as_text: bool = False
    any_content_as_text: bool = False
    """Also a Git LFS pointer, for example."""
    strict_json: bool = False
    """A line with NaN in any field is a bad record."""
    narrow_ids: bool = False
    """Bare ids have 16 bits."""
    tsv_quotes_join_rows: bool = False
    first_arrow_stream_only: bool = False
    separators_as_text: bool = False
    any_tokenizer: bool = False
    """Also one that does not suit the text or the ids."""


DEFAULT_RULES = Rules()


class Input(NamedTuple):
    """One file of a corpus."""

    name: str
    """As the user would write it."""
    path: UPath
    size: int
    chosen: bool
    """Whether a path or a glob named it, rather than a folder above it."""
    rules: Rules = DEFAULT_RULES
    version: str | None = None
    """A remote file's generation, ETag or hash, if its listing has one."""
    named: bool = False
    """Whether a path named this very file."""

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(splitext(self.name)[1].lower())

    @property
    def stem(self) -> str:
        """The name without the extensions of its format and its compression."""
        return splitext(splitext(self.name)[0] if self.compression else self.name)[0]

    @property
    def suffix(self) -> str:
        """The extension before that of the compression, in lower case."""
        stem, suffix = splitext(self.name.lower())
        return splitext(stem)[1] if suffix in COMPRESSIONS else suffix

    @property
    def named_format(self) -> TextFormat | None:
        table = None if self.rules.tables_as_text else TABLES.get(self.suffix)
        return FORMATS.get(self.suffix, table)


class Listing(NamedTuple):
    name: str
    files: list[Input]
    skipped: list[str]
