"""A new manifest format needs only its reader and a line in the table."""

from functools import partial
from pathlib import Path

from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.fields import parse_row
from accel_asr.data.manifests.formats import FORMATS
from accel_asr.data.manifests.reading import make_parts


def try_read_arrows(path, context):
    if path.suffix != ".arrows":
        return None
    return make_parts(context.read_lines(path), partial(parse_arrow_line, context.make_origin(path)))


def parse_arrow_line(origin, numbered_line):
    number, text = numbered_line
    transcript, source = text.split(" <- ")
    return [parse_row({"source": source, "target": transcript}, origin, number)]


def test_a_format_that_is_added_to_the_table_is_read(monkeypatch):
    monkeypatch.setitem(FORMATS, "arrows", try_read_arrows)
    Path("train.arrows").write_text("hello there <- a.wav\n\ngoodbye <- b.wav\n")
    rows = [(row.source, row.target, row.line) for row in read_manifest(Path("train.arrows"))]
    assert rows == [("a.wav", "hello there", 1), ("b.wav", "goodbye", 3)]
