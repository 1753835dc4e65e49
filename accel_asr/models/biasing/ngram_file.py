"""Opens an n-gram model with KenLM, and lists its words, which KenLM's Python package cannot do."""

import bz2
import gzip
import itertools
import lzma
import mmap
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from accel_asr.errors import UserError, import_extra

UNKNOWN = "<unk>"
END = "</s>"

_SPECIAL_WORDS = {UNKNOWN, "<UNK>", "<s>", END}
_BINARY_START = b"mmap lm "
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_HEADER_BYTES = 1 << 16  # an ARPA file's list of words starts within these
_UNIGRAMS = b"\\1-grams:"
_DATA_LINE = re.compile(rb"\\data\\\s+ngram")  # a title may come before it
_NGRAM_HEADING = re.compile(rb"\\(\d)-grams:")


class NgramFile(NamedTuple):
    """An opened language model."""

    model: Any  # a `kenlm.Model`
    new_context: Callable[[], Any]  # makes a `kenlm.State`, for the model to write into
    words: list[str]  # without <s>, </s> and <unk>


def open_ngram_file(path: Path) -> NgramFile:
    """Opens an ARPA file, which may be compressed, or a binary file of KenLM's."""
    kenlm = import_extra("kenlm", "kenlm")
    config = kenlm.Config()
    config.show_progress = False
    config.arpa_complain = kenlm.ARPALoadComplain.NONE
    with tempfile.TemporaryDirectory() as folder:
        try:
            readable_path, encoded_words = _prepare(path, Path(folder, "plain.arpa"))
            words = [word.decode() for word in encoded_words]
        except UnicodeDecodeError:
            raise UserError(f"{path}: the words of decode.lm are not UTF-8. Build it from UTF-8 text.") from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise UserError(f"{path}: cannot read decode.lm: {getattr(error, 'strerror', None) or error}.") from None
        try:
            model = kenlm.Model(os.fsencode(readable_path), config)
        except (OSError, UnicodeDecodeError) as error:  # the latter if KenLM's message quotes bytes that are no text
            # KenLM's message starts with a place in its own source code, which ends in one of these ways.
            cause = " ".join(str(error).split()).rpartition("Exception. ")[2].rpartition("'. ")[2].removesuffix(")")
            raise UserError(f"{path}: KenLM cannot load decode.lm: {cause}") from None
    return NgramFile(model, kenlm.State, [word for word in words if word not in _SPECIAL_WORDS])


def _prepare(path: Path, copy: Path) -> tuple[Path, list[bytes]]:
    """Returns a file that KenLM takes, and the words. That file is `copy` for an ARPA file in another form."""
    opener = _OPENERS.get(path.suffix.lower())
    with (opener or open)(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
        if header.startswith(_BINARY_START) and opener is None:
            return path, _read_binary_words(path)
        start = _DATA_LINE.search(header)
        if start is None or _UNIGRAMS not in header:
            raise UserError(
                f"{path}: decode.lm is neither an ARPA file nor a binary file of KenLM's. "
                "To make one from text, run KenLM's lmplz."
            )
        if opener is None and not header[: start.start()].strip() and b"\t" in header and b"\r" not in header:
            return path, _read_unigrams(path)
        file.seek(start.start())
        with copy.open("wb") as plain:
            plain.writelines(_to_plain_arpa(file))
    return copy, _read_unigrams(copy)


def _to_plain_arpa(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the lines with a tab between their fields. Other toolkits write spaces there, which KenLM refuses."""
    order = 0
    for line in lines:
        fields = line.split()
        if heading := _NGRAM_HEADING.match(line):
            order = int(heading[1])
        if order and len(fields) > order:
            yield b"\t".join([fields[0], b" ".join(fields[1 : order + 1]), *fields[order + 1 :]]) + b"\n"
        else:
            yield b" ".join(fields) + b"\n"


def _read_unigrams(path: Path) -> list[bytes]:
    """Reads the first section, whose lines have a log-probability, a word and perhaps a back-off weight."""
    with path.open("rb") as file:
        file.seek(file.read(_HEADER_BYTES).index(_UNIGRAMS) + len(_UNIGRAMS))
        rows = (line.split() for line in itertools.takewhile(lambda line: not line.startswith(b"\\"), file))
        return [row[1] for row in rows if len(row) > 1]


def _read_binary_words(path: Path) -> list[bytes]:
    """A binary file ends with its words. <unk> is the first, and a zero byte follows each."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(UNKNOWN.encode() + b"\0")
        if start < 0:
            raise UserError(f"{path}: decode.lm is cut short, or was built without its words (build_binary -v).")
        return content[start:].split(b"\0")[:-1]
