"""Reads a user's text file, whole or line by line."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from moiety.errors import Error

# A byte that did not decode, or NUL: UTF-16 and UTF-32 without a byte order mark can pass for UTF-8.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def text_lines(source: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers from 1. Only LF, CRLF and CR end one."""
    text = io.TextIOWrapper(source, "utf-8", "surrogateescape")
    try:
        for number, line in enumerate(text, 1):
            if _NOT_TEXT.search(line):
                raise Error(
                    f"{name} is not UTF-8 text at line {number}; convert it with `iconv -f ENCODING -t UTF-8`, or "
                    "unpack or export it if it is compressed or a table such as Parquet"
                )
            line = line.removesuffix("\n").removeprefix("\ufeff")  # Files that were concatenated keep their marks.
            if line.strip():
                yield number, line
    finally:
        if not source.closed:
            text.detach()  # Or it would close the source.


def read_text(path: Path) -> str:
    """Without its byte order mark and its blank lines."""
    try:
        with path.open("rb") as file:
            return "\n".join(line for _, line in text_lines(file, str(path)))
    except OSError as error:
        raise Error(f"cannot read {path}: {error}") from None
