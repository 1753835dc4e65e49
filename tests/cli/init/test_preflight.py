"""`init` writes a job that trains, in the words that a user would choose, or it writes none."""

import json
import shutil
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
import transformers
from huggingface_hub.errors import RepositoryNotFoundError
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from accel_asr.data.manifests import read_manifest
from accel_asr.models.whisper.network import Network
from scripts import tones
from tests.data import layouts
from tests.models.pretrained.test_bases import (
    OLD,
    hub,  # noqa: F401
)
from tests.support import checked, command, events, refused, sets

QUICK = sets({"train.steps": 1, "log.trackers": [], "train.valid_at_start": False})


def drafted(*arguments, path="job.toml"):
    command("init", *arguments, "-o", path)
    return tomllib.loads(Path(path).read_text())


def not_drafted(*arguments):
    message = refused("init", *arguments)
    assert "No job was written" in message and not Path("job.toml").exists() and not Path("runs").exists()
    return message


def table(name, seconds, text="ab", folder=None, prefix=None):
    """A CSV of noise. Its paths start with `prefix`, which is by default the audio's folder."""
    folder = Path(folder or Path(name).stem)
    folder.mkdir(parents=True, exist_ok=True)
    prefix = f"{folder}/" if prefix is None else prefix
    random = np.random.default_rng(list(name.encode()))
    for number, length in enumerate(seconds):
        soundfile.write(folder / f"{number}.wav", random.normal(0, 0.1, int(length * 8000)), 8000)
    return layouts.table(Path(name), [("audio", "text"), *((f"{prefix}{n}.wav", text) for n in range(len(seconds)))])


def hearing(*languages):
    """The base model hears these in turn. Their tokens follow the start token, in Whisper's order."""
    places = (list(LANGUAGES).index(language) for language in languages)

    def odds(network, encoded, start, tokens):
        return (torch.tensor([tokens]) == start + 1 + next(places)).float()

    return mock.patch.object(Network, "language_probabilities", odds)


@pytest.mark.parametrize(
    ("seconds", "text", "arguments", "words"),
    [
        ([130], "ab", [], "longer than data.max_seconds = 120"),
        ([40], "ab", ["--family", "whisper"], "put a .srt or .vtt file beside"),
        ([40], "ab", ["--family", "whisper", "--set", "data.max_seconds=60"], "30 s that Whisper takes"),
        ([40], "ab", ["--family", "speech-llm"], "30 s that Whisper takes"),
        ([1] * 4 + [31] * 9, "ab", ["--family", "whisper"], "data.max_left_out"),
        ([0.01], "a", [], "25 ms"),
        ([0.3], "abc" * 20, [], "too short for CTC"),
        ([1] * 3, "", [], "Every training transcript is empty"),
        ([1] * 2, "ab", ["--set", "data.hold_out=0.9"], "held out"),
        ([1] * 3, "ab", ["--set", "data.valid=m.csv"], "also in a validation or test set"),
        ([1] * 3, "ab", ["--set", "data.test=gone.csv"], "gone.csv: cannot read"),
        ([1] * 3, "ab", ["--set", "data.hold_out_by=speaker"], 'has no "speaker"'),
        ([1] * 3, "ab", ["--set", "model.freeze=encodr"], "model.freeze"),
        ([1] * 3, "ab", ["--set", "model.init_from=gone"], "does not exist"),
        ([1] * 3, "ab", ["--set", "log.trackers=wand"], "log.trackers"),
        ([1] * 3, "ab", ["--set", "output_dir=."], "Choose another output_dir"),
        ([1] * 3, "ab", ["--family", "ctc", "--pretrained", "./gone"], "does not exist"),
    ],
    ids=range(17),
)
def test_no_job_is_written_that_would_be_refused(seconds, text, arguments, words, tmp_path, monkeypatch):
    # If the hub's cache has a family's default model, the message comes from that model, and is worded otherwise.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert words in not_drafted(table("m.csv", seconds, text), *arguments)


def test_the_rows_are_checked_against_a_model_that_is_available(tiny):
    manifest = table("m.csv", [3], "xyz")
    assert "longer than the 2 s that Whisper takes" in not_drafted(manifest, "--pretrained", tiny["whisper"])
    kept = ("--pretrained", tiny["wav2vec2"], "--set", "model.vocabulary=keep")
    assert "outside the vocabulary" in not_drafted(manifest, *kept)
    shutil.copytree(tiny["wav2vec2"], "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "has no model.safetensors" in not_drafted(manifest, "--pretrained", "hollow")


@pytest.mark.parametrize("seconds", [[1], [1, 3], [3, 1]])
def test_the_only_usable_utterance_is_trained_on_and_not_held_out(tiny, seconds):
    drafted(table("m.csv", seconds), "--pretrained", tiny["whisper"], "--set", "model.language=en")
    command("train", "job.toml", *QUICK)
    assert events(Path("runs/m"), "epoch")[0]["utterances"] == 1


def test_a_new_job_does_not_take_the_folder_of_another_jobs_run(tmp_path):
    drafted(table("m.csv", [0.5]))
    command("train", "job.toml", *QUICK)
    Path("job.toml").unlink()
    assert "another job" in refused("init", "m.csv", "--set", "output_dir=runs/m")
    assert drafted("m.csv")["output_dir"] == "runs/m-2"


def test_the_language_that_whisper_detects_is_written(tmp_path, tiny):
    manifest = tones.write_corpus(tmp_path / "m.jsonl", ["ab"])
    model = drafted(manifest, "--pretrained", tiny["whisper-30"])["model"]
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(tiny["whisper-30"])
    processor = transformers.AutoProcessor.from_pretrained(tiny["whisper-30"])
    token = processor.tokenizer.convert_tokens_to_ids
    features = processor(soundfile.read("m/0.wav")[0], sampling_rate=16_000, return_tensors="pt").input_features
    logits = reference(features, decoder_input_ids=torch.tensor([[token("<|startoftranscript|>")]])).logits[0, 0]
    first = token("<|en|>")
    assert token(f"<|{model['language']}|>") == first + logits[first : first + 99].argmax()


def test_init_takes_a_clear_language_despite_strays_and_says_so(tiny):
    arguments = table("m.csv", [0.5] * 12), "--pretrained", tiny["whisper"]
    with hearing(*["en"] * 10, "zh", "zh"):
        assert "en in 10 and zh in 2" in not_drafted(*arguments)
    with hearing(*["en"] * 9, "zh", "ja", "nl"):
        said = command("init", *arguments).out
    assert 'language = "en"' in said and "Warning: Every row is trained as en, though Whisper heard en in 9" in said


def test_init_asks_for_the_language_when_the_clips_disagree(tiny):
    arguments = table("m.csv", [0.5] * 6), "--pretrained", tiny["whisper"]
    with hearing("en", "zh", "en", "en", "zh", "en"):
        message = not_drafted(*arguments)
    assert "en in 4 and zh in 2 of 6 clips" in message and "--set model.language=" in message
    with hearing():
        model = drafted(*arguments, "--set", "model.language=rw")["model"]
    assert (model["language"], model["borrow_language"]) == ("rw", {"rw": "sw"})


def with_languages(*languages):
    table("m.csv", [0.5] * len(languages))
    rows = [{"source": f"m/{number}.wav", "target": "ab", "language": name} for number, name in enumerate(languages)]
    return layouts.lines(Path("m.jsonl"), rows)


def test_a_few_rows_do_not_give_their_language_to_all_others(tiny):
    base = "--pretrained", tiny["whisper"], "--set", "data.hold_out=0"
    manifest = with_languages("zh", None, None, None)
    with hearing(*["de"] * 6):
        assert drafted(manifest, *base)["model"]["language"] == "de"
        lines = Path("job.toml").read_text().splitlines()
        Path("job.toml").write_text("\n".join(line for line in lines if not line.startswith("language")))
        assert "language: de, zh, as Whisper heard in 3 of 3" in command("train", "job.toml", *QUICK).out
    with hearing():
        assert drafted(with_languages("zh", "zh", "zh", None), *base, path="most.toml")["model"]["language"] == "zh"


def test_only_a_language_that_whisper_lacks_borrows_a_token(tiny):
    names = "eng", "deu_Latn", "ger", "Français", "Farsi", "nob", "swh", "Kinyarwanda"
    arguments = with_languages(*names), "--pretrained", tiny["whisper"], "--set", "data.hold_out=0"
    assert '"Germann" is not known as a language' in not_drafted(*arguments, "--set", "model.language=Germann")
    assert drafted(*arguments)["model"]["borrow_language"] == {"Kinyarwanda": "ha"}
    assert "language: de, en, fa, fr, ha, no, sw" in command("train", "job.toml", *QUICK).out


@pytest.mark.parametrize("arguments", [["bad.jsonl"], ["m.csv", "--set", "data.valid=bad.jsonl"]])
def test_no_job_is_written_for_a_set_with_only_damaged_audio(arguments):
    table("m.csv", [0.5])
    soundfile.write("bad.flac", np.random.default_rng(0).normal(0, 0.1, 80_000), 8000)
    content = Path("bad.flac").read_bytes()
    Path("bad.flac").write_bytes(content[:30_000] + bytes(9000) + content[39_000:])
    layouts.lines(Path("bad.jsonl"), [{"source": "bad.flac", "target": "ab"}])
    assert "bad.jsonl:1: " in not_drafted(*arguments)


def test_an_english_only_whisper_needs_no_language(tiny):
    settings = shutil.copytree(tiny["whisper"], Path("english")) / "generation_config.json"
    changed = {"is_multilingual": False, "_from_model_config": False}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | changed))
    with hearing():
        assert "language" not in command("init", table("m.csv", [0.5]), "--pretrained", "english").out


def test_without_the_base_the_job_is_written_and_says_what_is_missing(tiny, hub):  # noqa: F811
    (hub(tiny["whisper"], "acme/described", OLD) / "model.safetensors").unlink()
    for name in ("absent", "described"):
        arguments = "--family", "whisper", "--pretrained", f"acme/{name}", "-o", f"{name}.toml"
        assert "has no model.language" in command("init", table("m.csv", [0.5]), *arguments).out
        assert "language" not in Path(f"{name}.toml").read_text()


def test_a_model_that_the_hub_does_not_have_is_refused():
    answer = RepositoryNotFoundError("404", response=mock.MagicMock(headers={}))
    with mock.patch("huggingface_hub.snapshot_download", side_effect=answer):
        assert "acme/wisper" in not_drafted(table("m.csv", [0.5]), "--family", "whisper", "--pretrained", "acme/wisper")


def test_a_split_vote_does_not_pass_silently_in_train_or_check(tmp_path, tiny):
    tones.write_corpus(tmp_path / "train.jsonl", tones.texts(6))
    job = tiny.job(tmp_path, "whisper", {"model.language": None, "data.valid": None, "train.epochs": 2})
    with hearing("en", "zh", "de", "de", "zh", "de"):
        assert "de in 3, zh in 2 and en in 1 of 6 clips" in refused("train", job)
    with hearing("zh", "de", "de", "de", "zh", "de"):
        assert "de in 4 and zh in 2" in checked(job, "--quick")["warnings"][0]
    with hearing("zh", "de", "de", "de", "zh", "de"):
        assert "Warning: Every row is trained as de." in command("train", job, stop_at=1).out
    with hearing():
        assert "language: de" in command("train", job).out


@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ("data.test=b.csv", 'test = "../b.csv"'),
        ("data.valid=b.csv", 'valid = "../b.csv"'),
        ("data.valid.noisy=b.csv", 'valid = {noisy = "../b.csv"}'),
        ('data.test={x="b.csv", "y z"="c.csv"}', 'test = {x = "../b.csv", "y z" = "../c.csv"}'),
        ('data.train=["a.csv", "b.csv"]', 'train = ["../a.csv", "../b.csv"]'),
        ('data.train=["a.csv", {path="b.csv", weight=2}]', 'train = ["../a.csv", {path = "../b.csv", weight = 2}]'),
        ('data.train={path="b.csv", audio_root="."}', 'train = {path = "../b.csv", audio_root = ".."}'),
        ("output_dir=out", 'output_dir = "../out"'),
        ("train.valid_every=5", "valid_every = 5"),
        ("model.family=Conformer", 'family = "conformer"'),
    ],
    ids=range(10),
)
def test_an_override_is_written_in_the_form_that_the_user_gave(tmp_path, setting, line):
    for name in "abc":
        table(f"{name}.csv", [0.5] * 2)
    job = drafted("a.csv", "--set", setting, path="jobs/job.toml")
    text = Path("jobs/job.toml").read_text()
    assert line in text.splitlines() and str(tmp_path) not in text and "[data." not in text
    assert ("hold_out" in job["data"]) == (not setting.startswith("data.valid"))


def test_the_sets_that_overrides_name_count_beside_those_that_are_found(tiny):
    for name, count in (("train", 3), ("dev", 2), ("more", 4)):
        table(f"{name}.csv", [0.5] * count)
    valid = drafted("train.csv", "--set", "data.valid.more=more.csv", path="a.toml")["data"]["valid"]
    assert valid == {"dev": "dev.csv", "more": "more.csv"}
    assert drafted("train.csv", "--set", "data.hold_out=0.3", path="b.toml")["data"].keys() == {"train", "hold_out"}
    assert "# 4 utterances" in command("init", "train.csv", "--set", "data.train=more.csv", "-o", "c.toml").out
    model = drafted("train.csv", *sets({"model.pretrained": tiny["wav2vec2"], "model.lora.rank": 4}))["model"]
    assert (model["family"], model["lora"]) == ("ctc", {"rank": 4})


@pytest.mark.parametrize("form", ["csv", "jsonl"])
@pytest.mark.parametrize("is_link", [False, True])
def test_audio_in_a_folder_of_any_name_beside_the_manifest_is_found(tmp_path, is_link, form):
    Path("corpus").mkdir()
    manifest = table("corpus/m.csv", [0.5] * 3, folder="disk/far" if is_link else "corpus/prises", prefix="")
    if is_link:
        Path("corpus/prises").symlink_to(tmp_path / "disk/far")
    if form == "jsonl":
        manifest = layouts.lines(Path("corpus/m.jsonl"), [{"source": f"{n}.wav", "target": "a"} for n in range(3)])
        assert "corpus/prises" in checked(manifest)["problems"][0]["reason"]
    assert drafted(manifest)["data"]["audio_root"] == "corpus/prises"
    assert checked("job.toml")["problems"] == []


def test_folders_with_the_same_file_names_are_not_mistaken_for_each_other(tmp_path):
    for folder in ("clean", "noisy"):
        manifest = table("m.csv", [0.5] * 3, folder=folder, prefix="")
    assert "could be in any of" in not_drafted(manifest)
    for name in ("train", "test"):
        table(f"{name}.csv", [0.5] * 3, prefix="")
    drafted("train.csv")
    checked("job.toml", "--clean", "out.jsonl")
    for name, folders in (("out.jsonl", {"train"}), ("out-test.jsonl", {"test"})):
        assert {row.path.parent.name for row in read_manifest(Path(name))} == folders


def test_a_found_root_does_not_hide_the_audio_of_a_set_that_needs_none():
    table("m.csv", [0.5] * 3, folder="clips", prefix="")
    drafted("m.csv", "--set", f"data.test={table('other.csv', [0.5] * 2)}")
    assert checked("job.toml")["utterances"] == 5


@pytest.mark.parametrize("data", ["corpus/train.csv", "corpus"])
def test_the_keys_for_reading_reach_every_read(tmp_path, data):
    for name in ("train", "test"):
        manifest = table(f"{name}.csv", [1] * 3, "été", "corpus/enregistrements" if name == "train" else "more", "")
        text = manifest.read_text().replace("audio,text", "Fichier,Texte").replace(",", ";")
        if name == "test":
            text = text.replace("\n0", f"\n{tmp_path}/more/0").partition("\n1")[0]
        Path(f"corpus/{name}.csv").write_text(text, "cp1252")
    keys = sets({"data.encoding": "cp1252", "data.audio_column": "Fichier", "data.text_column": "Texte"})
    assert checked(data, *keys)["utterances"] == (4 if data == "corpus" else 3)
    job = drafted(data, *keys)["data"]
    assert (job["audio_root"], job["test"]) == ("corpus/enregistrements", "corpus/test.csv")
    assert checked("job.toml", "--clean", "clean.jsonl")["utterances"] == 4
    command("check", "clean.jsonl", *keys, "--clean", "again.jsonl")
    assert [row.target for row in read_manifest(Path("again.jsonl"))] == ["été"] * 2


@pytest.mark.parametrize(
    ("setting", "scale"),
    [
        ("seed=1", {"decoder": 0.3}),
        ("optim.lr_scale.encoder=0.5", {"encoder": 0.5}),
        ("optim.lr=1e-5", None),
        ("model.freeze=decoder", None),
        ("model.lora=true", None),
        ("model.language=tw", None),
    ],
)
def test_whispers_decoder_is_slowed_only_in_a_plain_tune_of_a_known_language(tiny, setting, scale):
    settings = "--set", "model.language=en", "--set", setting
    job = drafted(table("m.csv", [0.5] * 4), "--pretrained", tiny["whisper"], *settings)
    assert job.get("optim", {}).get("lr_scale") == scale
