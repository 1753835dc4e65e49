"""A key that does nothing gets a warning that names it, and no other key does."""

import re
import shutil
from pathlib import Path

import pytest

from accel_asr.job.source import JobSource, to_toml
from accel_asr.models.ineffective_keys import ineffective_key_warnings
from accel_asr.models.resolution import resolve_job
from tests.support import ROOT, command, refused, sets, write_job

MODELS = {
    "conformer": {},
    "whisper": {"model.pretrained": "whisper"},
    "ctc": {"model.pretrained": "ctc"},
    "transducer": {"model.pretrained": "ctc"},
    "speech-llm": {"model.encoder": "whisper", "model.llm": "llm"},
    "funasr": {"model.pretrained": "funasr"},
}
NO_VALIDATION = {"data.valid": {}}


def named_in(text):
    return sorted(re.findall(r"(\S+) has no effect \w", text))


def ineffective_keys(family, settings):
    """Returns the keys that get a warning. The job's stored form, which lists every key, must get the same ones."""
    for name in ("whisper", "ctc", "llm", "funasr"):
        Path(name).mkdir(exist_ok=True)
        Path(name, "model.safetensors").touch()
    text = 'output_dir = "run"\ndata.train = "a.jsonl"\ndata.valid = "b.jsonl"\ntrain.epochs = 2'
    overrides = sets({"model.family": family, **MODELS[family], **settings})[1::2]
    job = resolve_job(JobSource(Path("job.toml"), overrides, text=text))
    stored = resolve_job(JobSource(Path("job.toml"), text=to_toml(job)))
    warnings = list(ineffective_key_warnings(job, None))
    assert warnings == list(ineffective_key_warnings(stored, None))
    return named_in(" ".join(warnings))


# The family, the settings that take the effect away, and the keys that lose it.
CASES = [
    ("conformer", {"augment.enabled": False}, {"augment.speeds": [1.1], "augment.time_masks": 4}),
    ("funasr", {"augment.enabled": False}, {"augment.speeds": [0.9], "model.config.specaug_conf.lfr_rate": 6}),
    ("ctc", {"augment.time_masks": 0}, {"augment.time_width": 5, "augment.time_share": 0.3}),
    ("whisper", {"augment.frequency_masks": 0}, {"augment.frequency_width": 5}),
    ("conformer", {"augment.frequency_width": 0}, {"augment.frequency_masks": 5}),
    ("conformer", {"augment.time_share": 0}, {"augment.time_masks": 5}),
    ("conformer", NO_VALIDATION, {"checkpoint.average_best": 2, "checkpoint.keep_best": 4}),
    ("conformer", NO_VALIDATION, {"decode.valid_method": "beam", "train.valid_at_start": True}),
    ("conformer", {"checkpoint.keep_best": 0}, {"checkpoint.keep_last": 5}),
    ("conformer", {"data.batch_seconds": "auto"}, {"train.try_batches": False}),
    ("conformer", {"optim.lr": 0}, {"optim.schedule": "linear", "optim.weight_decay": 0.1}),
    ("conformer", {"decode.method": "greedy"}, {"decode.beam": 3, "decode.ctc_weight": 0.2}),
    ("conformer", {"model.ctc_weight": 1}, {"model.decoder_layers": 5, "model.label_smoothing": 0.2}),
    ("conformer", {"model.ctc_weight": 0}, {"decode.ctc_weight": 0.2}),
    ("conformer", {"model.subsampling": 1}, {"model.subsampling_channels": 8}),
    ("whisper", {"model.full_share": 1}, {"model.margin_seconds": 2}),
    ("whisper", {"model.timestamp_share": 0}, {"model.cut_share": 0.5}),
    ("ctc", {"model.freeze": "encoder"}, {"model.train_feature_encoder": True}),
]


@pytest.mark.parametrize(("family", "cause", "keys"), CASES, ids=lambda value: str(value)[:40])
def test_a_key_is_named_only_where_it_has_no_effect(family, cause, keys):
    assert ineffective_keys(family, {**cause, **keys}) == sorted(keys)
    assert ineffective_keys(family, keys) == []
    assert ineffective_keys(family, cause) == []


def test_the_keys_of_an_effect_that_is_off_are_named():
    keys = {"augment.noise_snr": [0, 5], "augment.noise_share": 1, "augment.impulses": "rirs"}
    assert ineffective_keys("ctc", keys) == sorted(keys)
    assert ineffective_keys("ctc", {**keys, "augment.noise": "noise", "augment.reverb": 0.1}) == []


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("settings", [{}, {"augment.enabled": False, **NO_VALIDATION}, {"model.init_from": "earlier"}])
def test_defaults_never_warn(family, settings):
    assert ineffective_keys(family, settings) == []


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.stem)
def test_no_example_has_an_ineffective_key(path):
    job = resolve_job(JobSource(path))
    assert list(ineffective_key_warnings(job, None)) == []


def test_the_keys_for_fetching_a_model_are_named_where_nothing_reads_them():
    keys = {"model.hub": "hf", "model.trust_remote_code": True}
    assert ineffective_keys("funasr", keys) == sorted(keys)
    assert ineffective_keys("funasr", {**keys, "model.pretrained": "acme/model"}) == []
    Path("funasr/model.py").touch()
    assert ineffective_keys("funasr", keys) == ["model.hub"]
    assert ineffective_keys("funasr", {"model.config.llm_conf.llm_dtype": "bf16"}) == [
        "model.config.llm_conf.llm_dtype"
    ]

    assert ineffective_keys("speech-llm", {"model.allow_pickle": True}) == ["model.allow_pickle"]
    Path("pickled").mkdir()
    assert ineffective_keys("speech-llm", {"model.allow_pickle": True, "model.llm": "pickled"}) == []


def test_commands_that_load_a_model_name_what_they_do_not_read(finished, tiny):
    keys = {"decode.valid_method": "beam", "decode.ctc_weight": 0.2, "decode.piece_seconds": 20}
    causes = {"decode.method": "greedy", "decode.max_seconds": 10}
    assert named_in(command("evaluate", "run", "valid.jsonl", *sets({**keys, **causes})).err) == sorted(keys)

    keys = {"model.allow_pickle": True, "decode.max_seconds": 60}
    assert named_in(command("transcribe", tiny["whisper"], "valid/0.wav", *sets(keys)).err) == sorted(keys)
    keys = {"decode.normalize": "none"}
    assert named_in(command("export", tiny["whisper"], "-o", "out", *sets(keys)).err) == sorted(keys)
    assert 'no key "hub"' in refused("transcribe", tiny["whisper"], "valid/0.wav", "--set", "model.hub=hf")


@pytest.mark.funasr
@pytest.mark.matrix
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*CUDA")
def test_a_funasr_folder_warns_of_hub_and_trust_remote_code(tmp_path, small):
    keys = {"model.hub": "ms", "model.trust_remote_code": True}
    folder = shutil.copytree(small["paraformer"], tmp_path / "model")
    assert named_in(command("train", small.job(tmp_path, folder, keys)).err) == sorted(keys)
    assert named_in(command("transcribe", folder, "valid/0.wav", *sets(keys)).err) == sorted(keys)
    assert named_in(command("transcribe", "run", "valid/0.wav", *sets(keys)).err) == ["model.hub"]


def test_train_names_the_keys_that_its_data_and_its_machine_leave_ineffective(tmp_path):
    keys = {"data.gap_share": 0.5, "data.join": True, "data.find_speech": False, "data.subtitles": False}
    keys |= {"data.allow_pipes": True, "train.patience": 2, "train.stall_minutes": 3, "train.tf32": False}
    keys |= {"checkpoint.exclude": "auto", "optim.schedule": "linear"}
    keys |= {"data.audio_column": "Fichier", "data.text_column": "Texte"}
    job = write_job(tmp_path, {**keys, "train.epochs": 2, "optim.warmup_steps": 16})
    assert named_in(command("train", job, stop_at=1).err) == sorted(keys)

    keys = {"decode.normalize": "none", "data.audio_root": "."}
    assert named_in(command("transcribe", "run", "valid/0.wav", *sets(keys)).err) == sorted(keys)


def test_check_and_init_name_the_keys_that_the_data_leaves_ineffective(tmp_path, tiny):
    keys = {"data.gap_share": 0.5, "data.text_column": "Texte"}
    assert named_in(command("check", write_job(tmp_path, keys), "--quick").out) == sorted(keys)
    keys["model.prompt_share"] = 0.9
    whisper = "--pretrained", tiny["whisper"], "--set", "model.language=en", "-o", "new.toml"
    assert named_in(command("init", "train.jsonl", *whisper, *sets(keys)).out) == sorted(keys)
    assert named_in(command("check", "new.toml", "--quick").out) == sorted(keys)


def test_windows_that_were_joined_before_leave_the_keys_for_joining_ineffective(tmp_path):
    write_job(tmp_path)
    Path("cues.csv").write_text("audio,start,end,text\nvalid/0.wav,0,0.1,a\n")
    keys = sets({"data.max_gap_seconds": 0.1, "data.find_speech": False})
    assert not named_in(command("check", "cues.csv", "--clean", "windows.jsonl", *keys).out)
    assert "data.max_gap_seconds" in named_in(command("check", "windows.jsonl", *keys).out)


def test_a_resume_does_not_warn_of_what_the_first_launch_filled_in(tmp_path):
    job = write_job(tmp_path, {"data.valid": None, "train.epochs": 1, "data.audio_root": "."})
    assert not named_in(command("train", job, stop_at=1).err + command("train", job).err)


def test_a_vocabulary_that_comes_with_init_from_leaves_its_size_ineffective(tmp_path):
    settings = {"model.vocabulary": "bpe", "model.vocabulary_size": 14, "train.epochs": None, "train.steps": 1}
    job = write_job(tmp_path, settings)
    assert not named_in(command("train", job).err)
    said = command("train", job, *sets({"output_dir": "next", "model.init_from": "run"})).err
    assert named_in(said) == ["model.vocabulary_size"]


@pytest.mark.parametrize(
    ("case", "ineffective", "effective"),
    [
        ("whisper", {"model.prompt_share": 0.1, "model.borrow_language": {"rw": "sw"}}, {"model.layerdrop": 0.1}),
        ("ctc-lora", {"model.train_feature_encoder": True}, {"model.dropout": 0.2}),
        ("speech-llm", {"model.dropout": 0.2, "model.layerdrop": 0.1}, {}),
        ("speech-llm-lora", {"model.layerdrop": 0.1}, {"model.dropout": 0.2}),
    ],
)
def test_train_names_the_keys_that_its_model_leaves_ineffective(tmp_path, tiny, case, ineffective, effective):
    job = tiny.job(tmp_path, case, {**ineffective, **effective, "train.valid_at_start": False})
    assert named_in(command("train", job, stop_at=1).err) == sorted(ineffective)
