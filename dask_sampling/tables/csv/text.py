"""A file's bytes as blocks of lines, whatever its compression, encoding and line ends."""

from __future__ import annotations

import codecs
import importlib
import io
import math
import re
import unicodedata
import zlib
from collections.abc import Iterator
from typing import Any

from charset_normalizer import from_bytes

from dask_sampling.errors import Argument, ArgumentError, FormatError, Message, SamplingError

_BLOCK_BYTES = 1 << 20
_HEAD = 1 << 16
# Control characters, a blank file, or UTF-16 that could not be decoded as such.
_NO_TEXT = re.compile(r"[\x01-\x08\x0e-\x19]|^\0{8}|(?:\0[^\0]){4}")
_UNMARKED = ["utf_16_le", "utf_16_be"]
_UNICODE = ["utf_8", "utf_16", "utf_32", *_UNMARKED]
# Imported when needed, as Python can be built without the last two.
_UNPACKERS = {
    (b"\x1f\x8b",): "gzip",
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): "bz2",
    (b"\xfd7zXZ",): "lzma",
}
_NO_TABLES = {
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV.",
    b"ARROW1": "is a Feather file. Read it with pyarrow, and pass the column itself as labels.",
    b"\x80\x04\x95": "is a pickle, which could run code. Save the labels with numpy.save.",
    b"\x80\x05\x95": "is a pickle, which could run code. Save the labels with numpy.save.",
    b"\x93NUMPY": "is a compressed .npy file. Unpack it first.",
    b"\x89HDF": "is a compressed HDF5 file. Unpack it first.",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch it with `git lfs pull`.",
    b"<!DOCTYPE": "is a web page, not a table. Use the address of the raw file.",
    b"<!doctype": "is a web page, not a table. Use the address of the raw file.",
    b"<html": "is a web page, not a table. Use the address of the raw file.",
    b"<?xml": "is XML, not a table. Save it as CSV.",
    b'{"': "is JSON, not a table. Load it, and pass the list itself as labels.",
    b"{\n": "is JSON, not a table. Load it, and pass the list itself as labels.",
    b"[\n": "is JSON, not a table. Load it, and pass the list itself as labels.",
}


def require_known(encoding: str | None) -> None:
    try:
        if encoding is not None:
            "".encode(encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise ArgumentError(
            Message(Argument("encoding"), f" must be one such as 'cp1251', not {encoding!r}.")
        ) from error


def text_blocks(stream: io.RawIOBase, name: str, encoding: str | None) -> Iterator[str]:
    """Yield a stream's text in blocks of whole lines. The last may lack its line end."""
    rest, is_first = "", True
    for text in _decoded(_unpacked(stream, name), name, encoding):
        if is_first and _NO_TEXT.search(text[:_HEAD]):
            raise FormatError(
                f"{name} holds no labels that can be read: it is not HDF5, Zarr, Blosc2, .npy, "
                ".npz, Parquet or text, or it is truncated."
            )
        lines, end, rest = (rest + text.removeprefix("\ufeff" * is_first)).rpartition("\n")
        is_first = False
        yield lines + end
    yield rest


def lines_of(block: str) -> io.StringIO:
    """Return a block's lines, each with a line feed for its line end."""
    # Python's csv module on Windows writes "\r\r\n", which is one line end and not two.
    return io.StringIO(block.replace("\r\r\n", "\n"), newline=None)


def _unpacked(stream: io.RawIOBase, name: str) -> Iterator[bytes]:
    damage: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
    try:
        content: Any = io.BufferedReader(stream, 4 << 20)
        for magics, library in _UNPACKERS.items():
            if content.peek(8).startswith(magics):
                module = importlib.import_module(library)
                damage += (getattr(module, "LZMAError", OSError),)
                content = module.open(content)
                break
        for magic, what in _NO_TABLES.items():
            if content.peek(len(magic))[: len(magic)] == magic:
                raise FormatError(f"{name} {what}")
        yield from iter(lambda: content.read(_BLOCK_BYTES) + content.readline(), b"")
    except SamplingError:
        raise
    except damage as error:
        raise FormatError(
            f"{name} is truncated or corrupt: {error}. Copy or save it again."
        ) from error


def _decoded(blocks: Iterator[bytes], name: str, encoding: str | None) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    try:
        for number, block in enumerate(blocks):
            may_be_wide = number == 0 and b"\0" in block
            # The first letter that tells encodings apart may come anywhere in a file.
            if decoder is None and (may_be_wide or not block.isascii()):
                encoding = _guess(block, _UNICODE if may_be_wide else ["utf_8"])
                errors = "backslashreplace" if encoding == "cp1252" else "strict"
                decoder = codecs.getincrementaldecoder(encoding)(errors)
            yield decoder.decode(block) if decoder else block.decode()
        if decoder:
            yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        raise FormatError(
            Message(
                f"{name} is not {encoding} text throughout ({error}). Name the right ",
                Argument("encoding"),
                ", or save it again as UTF-8.",
            )
        ) from error


def _guess(block: bytes, encodings: list[str]) -> str:
    """Keep ``encodings`` few: labels are no prose, and some UTF-8 looks better as UTF-16."""
    # A full block stops at the first byte of a line feed, which in UTF-16 or 32 has more.
    whole = block + bytes(-len(block) % 4) if len(block) > _BLOCK_BYTES else block
    matches = from_bytes(
        whole, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    # Most bytes pass for UTF-16 in either order, but only the right one gives lines.
    fitting = (m for m in matches if m.encoding not in _UNMARKED or re.search("[\r\n]", str(m)))
    return next((match.encoding for match in fitting), "cp1252")


def trimmed(cell: str) -> str:
    """Return a cell without outer spaces, spelled so that labels that look the same are equal."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ")
        cell = re.sub(r"^\s*−(?=[0-9.]+\s*$)", "-", cell)
    return cell.strip().strip("\ufeff\u200b\x1a\0")
