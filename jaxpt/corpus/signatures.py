"""Files that are not what their names say, known by their first bytes."""

import re

from jaxpt.corpus.inputs import Input
from jaxpt.errors import UserError

_COMPRESSED = {
    rb"\x1f\x8b\x08": ("gzip", ".gz"),
    rb"\x28\xb5\x2f\xfd": ("zstd", ".zst"),
    rb"\xfd7zXZ\0": ("xz", ".xz"),
    rb"BZh\d1AY&SY": ("bzip2", ".bz2"),
}
_OTHER = {
    rb"version https://git-lfs\.github\.com/spec/": (
        "a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`"
    ),
    rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|word/|mimetype)|\xd0\xcf\x11\xe0": (
        "an office document or an e-book. Save it as plain text, or as CSV, in UTF-8"
    ),
    rb"PK\x03\x04": "a zip archive. Unpack it with `unzip`, and give the folder",
    rb".{257}ustar(\0|  \0)": "a tar archive. Unpack it with `tar -xf`, and give the folder",
    rb"7z\xbc\xaf|Rar!\x1a\x07|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 file. Unpack it first",
    rb"%PDF-\d": "a PDF. Extract its text, for example with `pdftotext`",
    rb"SQLite format 3\0": "an SQLite database. Export its text as CSV or JSON Lines",
    rb"\x93NUMPY": "a NumPy array. If it holds ids, write them to a train.bin with `tofile`",
}


def refuse_other_content(file: Input, head: bytes) -> None:
    """Stop at a file whose content, which starts with `head`, no reader here is meant for."""
    if file.rules.any_content_as_text:
        return
    for signature, cause in _OTHER.items():
        if re.match(signature, head, re.DOTALL):
            raise UserError(f"{file.name}: is {cause}.")
    for signature, (compression, suffix) in _COMPRESSED.items():
        if re.match(signature, head):
            fix = "Decompress it once" if file.compression else f"Add {suffix} to its name"
            raise UserError(f"{file.name}: holds {compression} data. {fix}.")


def refuse_misnamed(file: Input, head: bytes) -> None:
    """Stop at a file that failed to decompress because it is not compressed as its name says."""
    for signature, (compression, suffix) in _COMPRESSED.items():
        if re.match(signature, head):
            if compression == file.compression:
                return
            raise UserError(f"{file.name}: holds {compression} data. End its name in {suffix}.")
    refuse_other_content(file, head)
    if head.startswith(b"PAR1") or re.fullmatch(rb"[^\x00-\x08\x0e-\x1f]+", head):
        raise UserError(
            f"{file.name}: is not compressed; a browser may have unpacked it. "
            "Take the last extension off its name."
        )
