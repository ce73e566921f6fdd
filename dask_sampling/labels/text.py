"""A file's bytes as lines of text, whatever its compression, encoding and line ends."""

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
from typing import Any

from dask_sampling.errors import FormatError, SamplingError

_HEAD_BYTES = 1 << 16
_BLOCK_CHARACTERS = 1 << 18
# Imported when needed, as Python can be built without the last two.
_UNPACKERS = {
    (b"\x1f\x8b",): "gzip",
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): "bz2",
    (b"\xfd7zXZ",): "lzma",
}
# UTF-32 comes first, as its little-endian mark starts like that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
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


@contextmanager
def open_text(stream: io.RawIOBase, name: str, encoding: str | None) -> Iterator[Iterator[str]]:
    """Yield the lines of a stream. Pass cells through `repaired` before they are used."""
    damage: tuple[type[Exception], ...] = (OSError, EOFError, UnicodeError, zlib.error)
    try:
        content: Any = io.BufferedReader(stream, 4 << 20)
        for magics, library in _UNPACKERS.items():
            if content.peek(8).startswith(magics):
                module = importlib.import_module(library)
                damage += (getattr(module, "LZMAError", OSError),)
                content = module.open(content)
                break
        head = content.read(_HEAD_BYTES)
        content.seek(0)
        encoding = encoding or _encoding(head, name)
        # Python's csv module on Windows writes "\r\r\n", which is one line end and not two.
        newline = "\n" if "\r\r\n" in head.decode(encoding, "ignore") else None
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        with io.TextIOWrapper(content, encoding, errors, newline) as text:
            # Over a stream written in Python, lines are several times quicker to cut from blocks.
            blocks = iter(lambda: text.read(_BLOCK_CHARACTERS) + text.readline(), "")
            yield itertools.chain.from_iterable(map(io.StringIO, blocks))
    except SamplingError:
        raise
    except damage as error:
        raise FormatError(
            f"{name} is truncated or corrupt: {error}. Copy or save it again."
        ) from error


def _encoding(head: bytes, name: str) -> str:
    for magic, what in _NO_TABLES.items():
        if head.startswith(magic):
            raise FormatError(f"{name} {what}")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for encoding in ("utf-16-le", "utf-16-be") if b"\0" in head else ():
        text = head.decode(encoding, "ignore")
        # Without a mark, UTF-16 shows by a zero in each line end, and in most other characters.
        if 5 * head.count(0) > len(head) and re.search("[\r\n]", text) and min(text) >= "\t":
            return encoding
    if not re.search(b"[\x01-\x08\x0e-\x19]", head) and (head.strip(b"\0") or not head):
        return "utf-8-sig"
    raise FormatError(
        f"{name} holds no labels that can be read: it is not HDF5, Zarr, Blosc2, .npy, .npz, "
        "Parquet or text."
    )


def repaired(cell: str) -> str:
    """Return a cell without outer spaces, read as Windows-1252 if it was not UTF-8.

    Deciding cell by cell takes one pass, and suits a file that two programs have added to.
    """
    if not cell.isascii():
        try:
            cell.encode()
        except UnicodeEncodeError:
            cell = cell.encode(errors="surrogateescape").decode("cp1252", "backslashreplace")
        # Labels that look the same must be one cluster.
        cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ")
        cell = re.sub(r"^\s*−(?=[0-9.]+\s*$)", "-", cell)
    return cell.strip().strip("\ufeff\u200b\x1a\0")
