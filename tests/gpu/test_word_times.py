"""Word times and forced alignment on CUDA, in half precision."""

import json

import pytest

from tests.support import command, read_rows


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", ["conformer", "whisper", "ctc", "tdt", "sensevoice"])
def test_words_and_an_audit(tmp_path, tiny, small, case):
    settings = {"train.steps": 1, "train.epochs": None, "train.valid_at_start": False, "data.valid": None}
    command("train", (small if case == "sensevoice" else tiny).job(tmp_path, case, settings))
    for precision in ("bf16", "fp16"):
        on_cuda = ("--set", "train.device=cuda", "--set", f"decode.precision={precision}")
        found = json.loads(command("transcribe", "run", "valid/0.wav", "--words", "--json", *on_cuda).out)
        assert "".join(word["word"] for word in found["words"]) == found["text"].replace(" ", "")
        assert (
            "Rechecking" in command("audit", "run", "valid.jsonl", "-o", "audit", *on_cuda).err or case == "sensevoice"
        )
        assert all(0 <= row["score"] <= 1 for row in read_rows("audit/ranked.jsonl"))
