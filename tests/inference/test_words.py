"""`transcribe --words`, and the subtitles that are made from the words."""

import json
from pathlib import Path

import pytest
import torch

import accel_asr
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.formats.subtitles import read_subtitles
from scripts import tones
from tests.models.support import inputs_of, untrained
from tests.support import TOY_CODE, command, refused, sets, toy_job, write_job

SENTENCES = ["abc de ", "bad cab ace ", "dec "]  # the model writes a space only for its tone


def test_each_word_lies_where_it_is_spoken_also_in_later_pieces(listener):
    cues = tones.write_recording(Path("long.wav"), SENTENCES * 4, [0.4, 1.0, 0.7] * 4)
    short_pieces = sets({"decode.max_seconds": 3, "decode.piece_seconds": 3})
    found = json.loads(command("transcribe", listener, "long.wav", "--words", "--json", *short_pieces).out)
    expected = []
    for start, _, text in cues:
        for word in text.split():
            word_start = start + text.index(word) * tones.LETTER_SECONDS
            expected.append((word, word_start, word_start + len(word) * tones.LETTER_SECONDS))
    assert [word["word"] for word in found["words"]] == [word for word, _, _ in expected] == found["text"].split()
    for word, (_, start, end) in zip(found["words"], expected, strict=True):
        assert (word["start"], word["end"]) == pytest.approx((start, end), abs=0.1) and 0.5 < word["confidence"] <= 1
    assert 0.5 < found["confidence"] <= 1
    assert "words" not in json.loads(command("transcribe", listener, "long.wav", "--json").out)

    (transcript,) = accel_asr.transcribe(listener, "long.wav", words=True, settings={"decode.max_seconds": 3})
    text, first_word, *_ = command("transcribe", listener, "long.wav", "--words", *short_pieces).out.splitlines()
    assert text == transcript.text == found["text"]
    assert first_word.split()[::3] == [f"{transcript.words[0].start:.2f}", "abc"]


def test_subtitles_of_a_model_without_timestamps_follow_its_words(listener):
    cues = tones.write_recording(Path("talk.wav"), SENTENCES[:2], [0.5, 2.0])
    command("transcribe", listener, "talk.wav", "--format", "srt", "-o", "out")
    written = read_subtitles(Path("out/talk.srt")).cues
    assert [cue.text for cue in written] == ["abc de", "bad cab ace"]
    assert [cue.start for cue in written] == pytest.approx([start for start, _, _ in cues], abs=0.1)


@pytest.mark.parametrize("case", ["conformer", "ctc", "granite-ctc-lora", "whisper-lora", "tdt", "rnnt", "sensevoice"])
def test_words_leave_the_text_as_it_is_and_a_reference_aligns_whole(tmp_path, tiny, small, case):
    family, model = untrained((small if case == "sensevoice" else tiny).job(tmp_path, case))
    utterances = read_manifest(tmp_path / "train.jsonl")[:4]
    settings = family.Decode(method="greedy")
    with torch.no_grad():
        plain = family.decode(model, inputs_of(family, utterances), settings)
        timed = family.decode_with_words(model, inputs_of(family, utterances), settings)
        aligned = [] if case == "sensevoice" else family.align(model, inputs_of(family, utterances))
        alone = [family.align(model, inputs_of(family, [utterance]))[0] for utterance in utterances[: len(aligned)]]
    assert [transcript.text for transcript in timed] == [getattr(text, "text", text) for text in plain]
    for transcript in [*timed, *aligned]:
        assert "".join(word.word for word in transcript.words) == transcript.text.replace(" ", "")
        assert all(0 <= word.start <= word.end <= 1 and 0 <= word.confidence <= 1 for word in transcript.words)
    for utterance, together, single in zip(utterances, aligned, alone, strict=False):
        assert together.text.lower() == utterance.target
        assert together.confidence == pytest.approx(single.confidence, rel=0.01)


def test_a_model_without_word_times_says_so(tmp_path):
    command("train", write_job(tmp_path, {"model.ctc_weight": 0.0, "train.epochs": 1, "data.valid": None}))
    assert "gives no word times" in refused("transcribe", "run", "train/0.wav", "--words")
    assert "gives no word times" in refused("align", "run", "train.jsonl", "-o", "aligned.jsonl")
    command("transcribe", "run", "train/0.wav", "--format", "srt")
    assert "gives no confidence" in refused("label", "run", "train", "-o", "labelled.jsonl", "--min-confidence", 0.9)
    assert "gives no confidence" in command("label", "run", "train/0.wav", "-o", "labelled.jsonl").err

    command("train", toy_job(tmp_path, {"output_dir": "own", "train.epochs": 1}))
    assert "gives no word times" in refused("transcribe", "own", "train/0.wav", "--words", *TOY_CODE)
    command("audit", "own", "valid.jsonl", "-o", "audit", *TOY_CODE)
    assert len(Path("audit/ranked.jsonl").read_text().splitlines()) == 7
