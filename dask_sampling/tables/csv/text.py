"""A file's bytes as blocks of lines, whatever its compression, encoding and line ends."""

from __future__ import annotations

import codecs
import importlib
import io
import itertools
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from dask_sampling.errors import Argument, ArgumentError, FormatError, Message, SamplingError

_BLOCK_BYTES = 1 << 20
_HEAD = 1 << 16
# Control characters, a blank file, or UTF-16 that could not be decoded as such.
_NO_TEXT = re.compile(r"[\x01-\x08\x0e-\x19]|^\0{8}|(?:\0[^\0]){4}")
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
#: Marks the text "NA" in quotes, which R writes for a label, where a bare NA is a missing one.
_QUOTED = "\ufdd0"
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
    with _unpacked(stream, name) as content:
        pieces = iter(partial(content.read, _BLOCK_BYTES), b"")
        blocks = _whole_lines(_decoded(pieces, name, encoding))
        first = next(blocks, "").removeprefix("\ufeff")
        if _NO_TEXT.search(first[:_HEAD]):
            raise _no_text(name)
        for block in itertools.chain([first], blocks):
            yield block.replace('"NA"', f'"NA{_QUOTED}"') if '"' in block else block


def _decoded(pieces: Iterator[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """Decode a file without holding all of it. ASCII says nothing of its encoding."""
    for piece in () if encoding else pieces:
        if piece.isascii() and b"\0" not in piece:
            yield piece.decode()
            continue
        import chardet

        piece += next(pieces, b"")  # The first letter that is not ASCII may be cut in two.
        found = chardet.detect(piece, include_encodings=_ENCODINGS, max_bytes=len(piece))
        if (encoding := found["encoding"]) is None:
            raise _no_text(name)
        pieces = itertools.chain([piece], pieces)
        break
    try:
        yield from codecs.iterdecode(pieces, encoding or "ascii")
    except UnicodeError as error:
        raise FormatError(
            Message(
                f"{name} is not {encoding} text throughout ({error}). Name the right ",
                Argument("encoding"),
                ", or save it again as UTF-8.",
            )
        ) from error


def _whole_lines(texts: Iterator[str]) -> Iterator[str]:
    rest: list[str] = []
    for text in texts:
        if end := text.rfind("\n") + 1:
            yield "".join([*rest, text[:end]])
            rest.clear()
        rest.append(text[end:])
    if any(rest):
        yield "".join(rest)


def _no_text(name: str) -> FormatError:
    return FormatError(
        f"{name} holds no labels that can be read: it is not HDF5, Zarr, Blosc2, .npy, .npz, "
        "Parquet or text, or it is truncated."
    )


@contextmanager
def _unpacked(stream: io.RawIOBase, name: str) -> Iterator[Any]:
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
        yield content
    except SamplingError:
        raise
    except damage as error:
        raise FormatError(
            f"{name} is truncated or corrupt: {error}. Copy or save it again."
        ) from error


def lines_of(block: str) -> io.StringIO:
    """Return a block's lines, each with a line feed for its line end."""
    # Python's csv module on Windows writes "\r\r\n", which is one line end and not two.
    return io.StringIO(block.replace("\r\r\n", "\n"), newline=None)


def trimmed(cell: str) -> str:
    """Return a cell without outer spaces, spelled so that labels that look the same are equal."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ").replace(_QUOTED, "")
        cell = re.sub(r"^\s*−(?=[0-9.]+\s*$)", "-", cell)
    return cell.strip().strip("\ufeff\u200b\x1a\0")
