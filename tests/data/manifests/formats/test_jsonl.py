import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.fields import MAX_TRANSCRIPT_CHARACTERS
from accel_asr.data.manifests.reading import MAX_LINE_CHARACTERS
from accel_asr.errors import UserError

FIRST = '{"key": "a", "source": "a.wav", "target": "héllo"}'
CLEAN = f'{FIRST}\n{{"key": "b", "source": "b.wav", "target": "", "offset": 1.5, "mood": "glad"}}\n'


def read(folder, content):
    (folder / "m.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.key, row.path, row.target, row.offset, row.extra) for row in read_manifest(folder / "m.jsonl")]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n \n\n"),
        CLEAN.replace("\n", "\n\ufeff").strip(),
        CLEAN.replace('"source"', '"Source"').replace('"key"', '"KEY"'),
        CLEAN.replace("1.5", '"1.5"'),
    ],
)
def test_a_manifest_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == [
        ("a", tmp_path / "a.wav", "héllo", None, {}),
        ("b", tmp_path / "b.wav", "", 1.5, {"mood": "glad"}),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"key": "b", "source": "b.wav"', "not JSON"),
        ('["b.wav", "hi"]', "not a JSON object"),
        ('{"key": "b", "source": "b.wav", "said": "hi"}', 'data.text_column = "said".*key, source, said'),
        ('{"wav": "b.wav", "text": "hi", "sentence": "Hi."}', "could both be the transcript"),
        ('{"wav": "b.wav", "txt": "hi", "start": 2, "end": 1}', "before the start"),
        ('{"wav": "sox b.wav -t wav - |", "txt": "hi"}', "data.allow_pipes"),
        ('{"messages": [{"role": "user", "content": "hi"}]}', "should hold one"),
        (json.dumps({"source": "b.wav", "target": "x" * (MAX_TRANSCRIPT_CHARACTERS + 1)}), "transcript is over"),
        ('{"source": "b.wav", "target": "x", "target": "y"}', "given twice"),
        ('{"source": "b.wav", "target": ["x"]}', "should be text"),
        ('{"source": "b.wav", "target": "x", "offset": -1}', "from 0 up"),
        ('{"source": "b.wav", "target": "x", "duration": NaN}', "from 0 up"),
        ('{"source": "https://example.invalid/b.wav", "target": "x"}', "is a URL"),
        ("[" * 100_000, "nested too deeply"),
        ("x" * (MAX_LINE_CHARACTERS + 5), "characters long"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(UserError, match=rf"m\.jsonl:3: .*{message}"):
        read(tmp_path, f"{FIRST}\n\n{line}\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_never_misread(tmp_path, encoding):
    with pytest.raises(UserError, match=r"m\.jsonl:1: this is not UTF-8"):
        read(tmp_path, CLEAN.encode(encoding))


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")), min_size=1), st.booleans())
def test_every_row_is_read_with_its_text(tmp_path, texts, escaped):
    rows = [
        json.dumps({"key": n, "source": "a.wav", "target": text}, ensure_ascii=escaped) for n, text in enumerate(texts)
    ]
    assert [row[2].split() for row in read(tmp_path, "\n".join(rows))] == [text.split() for text in texts]
