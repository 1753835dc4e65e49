"""A hostile or broken manifest takes bounded time and memory."""

import gzip
import json
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.formats import json_stream, jsonl
from accel_asr.data.manifests.reading import MAX_LINE_CHARACTERS, ManifestOptions, ReadContext
from tests.support import checked, refused


def write_bomb(path, start, unit, count):
    """Members of a gzip file may follow each other, so one is compressed and then repeated."""
    Path(path).write_bytes(gzip.compress(start) + gzip.compress(unit * 1_000_000, 1) * (count // 1_000_000))


@pytest.mark.parametrize(
    ("start", "unit", "count", "message"),
    [
        (b'[{"source": "a.wav", "target": [', b"{},", 10**8, "the row is over 1,000,000 characters"),
        (b'[{"source": "', b"a", 10**9, "the row is over 1,000,000 characters"),
        (b'{"source": "a.wav", "target": "a"}\n', b"\n", 10**9, "lines are blank"),
        (b"", b" ", 10**9, "starts with 1,048,576 blank characters"),
        (b"[", b"{},", 10**8, "reading stopped after"),
        (b'{"source": "a.wav", "target": "a"}\n', b"\xff\n", 10**8, "reading stopped after"),
    ],
)
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_quickly(start, unit, count, message):
    write_bomb("bomb.json.gz", start, unit, count)
    started = time.process_time()
    assert any(message in problem["reason"] for problem in checked("bomb.json.gz")["problems"])
    assert time.process_time() - started < 20


@pytest.mark.parametrize("blanks", [16_380, 16_384, 50_000])
def test_rows_after_a_long_blank_start_are_read(blanks):
    Path("late.jsonl").write_text(" " * blanks + '\n{"source": "a.wav", "target": "a"}\n')
    assert [utterance.target for utterance in read_manifest(Path("late.jsonl"))] == ["a"]


def test_a_json_list_is_not_held_in_memory():
    write_bomb("bomb.json.gz", b'[{"source": "a.wav", "target": [', b"{},", 10**8)
    tracemalloc.start()
    try:
        refused("pack", "bomb.json.gz", "-o", "shards")
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@given(st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=3), max_size=2)), st.sampled_from([None, 1]))
def test_a_json_list_gives_the_rows_that_json_does_wherever_its_blocks_end(rows, indent):
    (path := Path("rows.json")).write_text(json.dumps(rows, indent=indent))
    with mock.patch.object(json_stream, "MAX_LINE_CHARACTERS", 200):
        row_texts = list(jsonl.read_row_texts(path, ReadContext(ManifestOptions())))
    assert [json.loads(text) for _, text in row_texts] == rows
    assert all("{" in path.read_text().split("\n")[line - 1] for line, _ in row_texts)


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_line_of_exactly_the_limit_is_read_and_a_longer_one_is_not(ending):
    row = '{"source": "a.wav", "target": "a"}'
    Path("a.jsonl").write_bytes((row.ljust(MAX_LINE_CHARACTERS) + ending).encode())
    assert len(read_manifest(Path("a.jsonl"))) == 1
    Path("a.jsonl").write_bytes((row.ljust(MAX_LINE_CHARACTERS + 1) + ending).encode())
    assert "over 1,000,000 characters" in refused("pack", "a.jsonl", "-o", "shards")
