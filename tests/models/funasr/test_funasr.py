"""Compares the `funasr` family with FunASR itself, on the same files.

These tests share one file, because each process takes seconds to import FunASR.
"""

import json
import logging
import re
import shutil
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml

from accel_asr.data.manifests import read_manifest
from accel_asr.job.source import JobSource
from accel_asr.models.funasr import frontend, funasr_private
from accel_asr.models.resolution import resolve_job
from accel_asr.training.lr_schedule import learning_rate
from scripts import tones
from tests.launching import run_on_ranks, task
from tests.models.funasr.small import CONFIGS, auto_model, write_model
from tests.models.pretrained.test_bases import hub  # noqa: F401 - a fixture
from tests.models.support import by_the_card, inputs_of, trained, transcripts, untrained
from tests.support import (
    LEARNT,
    ROOT,
    assert_identical,
    checked,
    command,
    edit_rows,
    events,
    losses,
    refused,
    sets,
    state,
    tensors,
    write_easy_corpus,
    write_job,
)

pytestmark = [pytest.mark.funasr, pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*CUDA")]

FILES = [f"valid/{number}.wav" for number in range(4)]
DATASETS = {"sensevoice": ("SenseVoiceCTCDataset", "IndexDSJsonl"), "nano": ("FunASR", "FunASR")}
LORA = {"model.lora": {"rank": 2, "dropout": 0.1}}


def as_chats(rows):
    def chat(number, row):
        asked = f"{['语音转写：', 'Write it down: '][number % 2]}<|startofspeech|>!{row['source']}<|endofspeech|>"
        turns = {"system": "Be brief." * (number % 3), "user": asked + "!" * (number == 2), "assistant": row["target"]}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return {"messages": messages, "speech_length": 200, "text_length": 5}

    return [chat(number, row) for number, row in enumerate(rows)]


def with_tags(rows):
    rows[0] |= {"text_language": "<|en|>", "emo_target": "<|HAPPY|>"}
    rows[1] |= {"event_target": "<|BGM|>", "with_or_wo_itn": "<|withitn|>"}


def transcribe_with_funasr(folder, files):
    model = auto_model(folder)
    results = (model.generate(file, max_length=20) for file in files)
    return [" ".join(re.sub(r"<\|.*?\|>", "", result[0]["text"]).split()) if result else "" for result in results]


def last_token_always_firing():
    """In FunASR, rounding alone decides whether a Paraformer's last token fires. This makes it fire, as we do."""
    from funasr.models.paraformer import cif_predictor

    fire = cif_predictor.cif_wo_hidden_v1
    return mock.patch.object(
        cif_predictor, "cif_wo_hidden_v1", lambda weights, *more, **named: fire(weights * 1.00001, *more, **named)
    )


@pytest.mark.parametrize("predictor", ["CifPredictor", "CifPredictorV2"])
@pytest.mark.matrix
def test_a_paraformers_loss_does_not_jump_with_rounding(tmp_path, small, predictor):
    family, network = untrained(
        small.job(tmp_path, write_model(tmp_path / "model", "paraformer", {"predictor": predictor}))
    )
    inputs = inputs_of(family, read_manifest(tmp_path / "valid.jsonl"))
    nudged_losses = []
    for _ in range(8):
        network.funasr_model.predictor.cif_output.bias.data += 1e-6
        torch.manual_seed(1)
        nudged_losses.append(network(**inputs).loss.item())
    assert nudged_losses == pytest.approx(nudged_losses[:1] * 8, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, None) for name in CONFIGS),
        ("paraformer", {"model_conf": {"ctc_weight": 0.3, "length_normalized_loss": False, "predictor_bias": 0}}),
        ("conformer", {"model_conf": {"length_normalized_loss": True}}),
    ],
)
def test_the_loss_is_the_models_own_through_its_data_set_and_front_end(tmp_path, small, name, changes):
    folder = write_model(tmp_path / "model", name, changes) if changes else small[name]
    job = small.job(tmp_path, folder)
    edit_rows(tmp_path / "valid.jsonl", {"nano": as_chats, "sensevoice": with_tags}.get(name, list))
    family, network = untrained(job)
    inputs = inputs_of(family, read_manifest(tmp_path / "valid.jsonl"))
    torch.manual_seed(1)  # the sampler and the language's query are random, in validation too
    ours = network(**inputs).loss / family.count(inputs)
    ours.backward()

    model, (dataset_name, index) = auto_model(folder), DATASETS.get(name, ("AudioDataset", "IndexDSJsonl"))
    parts = {part: model.kwargs[part] for part in ("frontend", "tokenizer")}
    settings = {"batch_type": "example", "batch_size": 10**6, **model.kwargs.get("dataset_conf", {})}
    dataset = funasr_private.registered_classes("dataset")[dataset_name]("valid.jsonl", index, **parts, **settings)
    batch = dataset.collator([dataset[row] for row in range(7)])
    torch.manual_seed(1)
    with last_token_always_firing():
        theirs, _, weight = model.model(**batch)
    theirs.backward()
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-4)
    gradients = [{key: parameter.grad for key, parameter in side.named_parameters()} for side in (network, model.model)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    by_tokens = int((batch["labels_ids"] >= 0).sum()) if name == "nano" else None
    assert family.count(inputs) == (by_tokens or (7 if name == "sensevoice" else weight.item()))


@pytest.mark.parametrize(
    "conf",
    [
        {"lfr_m": 7, "lfr_n": 6},
        {"lfr_m": 5, "lfr_n": 1, "fs": 8000, "window": "povey", "n_mels": 40},
        {"lfr_m": 4, "lfr_n": 3, "window": "hanning", "frame_length": 32, "frame_shift": 8},
    ],
)
def test_batched_features_are_those_of_its_front_end_at_any_length(conf):
    settings, random = frontend.FrontendSettings(dither=0, **conf), np.random.default_rng(0)
    sizes = [
        settings.frame_samples + settings.hop_samples * frames + int(random.integers(settings.hop_samples))
        for frames in range(40)
    ]
    waves = torch.nn.utils.rnn.pad_sequence([torch.tensor(random.normal(0, 0.1, n)).float() for n in sizes], True)
    ours = frontend.Frontend(settings, None)(waves, torch.tensor([settings.count_frames(size) for size in sizes]))
    theirs = funasr_private.registered_classes("frontend")["WavFrontend"](dither=0, **conf)(waves, sizes)
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


def test_dither_is_as_strong_as_funasrs_and_repeats_in_decoding():
    silence, frames = torch.zeros(2, 48_000), torch.tensor([298, 298])
    ours = frontend.Frontend(frontend.FrontendSettings(), None)
    theirs = funasr_private.registered_classes("frontend")["WavFrontend"]()(silence, [48_000] * 2)[0]
    torch.testing.assert_close(ours(silence, frames)[0].mean((0, 1)), theirs.mean((0, 1)), atol=0.4, rtol=0)
    assert not torch.equal(*ours(silence, frames)[0]) and torch.equal(*ours.eval()(silence, frames)[0])


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.usefixtures("uncut_loops")
def test_a_folder_transcribes_as_in_funasr_whatever_shares_the_batch(tmp_path, small, name):
    # A random Conformer's search runs as long as its audio.
    tones.write_corpus(tmp_path / "valid.jsonl", ["a", "be"] if name == "conformer" else tones.texts(4, 1))
    files = sorted(map(str, Path("valid").iterdir()))
    ours, theirs = transcripts(small[name], files), transcribe_with_funasr(small[name], files)
    assert all(ours)
    # A random Nano never ends, and the two sides have other limits.
    assert [text[: len(other) - 1] for text, other in zip(ours, theirs, strict=True)] == [text[:-1] for text in theirs]
    assert name == "nano" or ours == theirs


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["paraformer", "sensevoice"])
def test_an_example_learns_from_its_config_alone_and_funasr_gives_the_same_transcripts(tmp_path, small, name):
    write_easy_corpus(tmp_path, longest=2)
    settings = {**LEARNT, "optim.lr": 3e-3, "model.config": {"encoder_conf": {"num_blocks": 2}}}
    command("train", small.job(tmp_path, ROOT / f"examples/funasr/{name}.yaml", settings))
    assert events(tmp_path / "run", "valid")[-1]["cer"] < 40
    command("export", "run", "-o", "out")
    ours = transcripts("run", FILES)
    assert ours == transcribe_with_funasr(tmp_path / "out", FILES) == transcripts("out", FILES)
    if name == "sensevoice":
        assert (
            transcripts("run", FILES, "--set", "decode.tags=true")[0]
            == f"<|zh|><|NEUTRAL|><|Speech|><|woitn|>{ours[0]}"
        )


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("paraformer", {"model.config": {"frontend_conf": {"dither": 1.0}}, "train.precision": "bf16"}),
        ("conformer", {"data.workers": 1}),
        ("sensevoice", LORA),
        pytest.param("nano", LORA, marks=pytest.mark.matrix),
    ],
)
def test_it_resumes_exactly_averages_and_exports_whole(tmp_path, small, name, more):
    folder = shutil.copytree(small[name], tmp_path / "model")
    job = small.job(tmp_path, folder, {"train.valid_every": 2, "optim.lr": 0.01, **more})
    command("train", job)
    command("train", job, "--set", "output_dir=broken", stop_at=1)
    before = auto_model(folder).model.state_dict()
    shutil.rmtree(folder)
    command("resume", "--ckpt", "broken")
    assert_identical(tmp_path / "run", tmp_path / "broken")
    assert state(tmp_path / "broken/average")["blend"]["considered"] == [2, 4]

    command("export", "broken", "--format", "funasr", "-o", "out")
    after = auto_model(tmp_path / "out").model.state_dict()
    assert after.keys() == before.keys() == torch.load("out/model.pt")["state_dict"].keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    scoring = ["valid.jsonl", "--json", *sets({"data.batch_size": 6, "decode.method": "greedy"})]
    ours, theirs = (json.loads(command("evaluate", model, *scoring).out) for model in ("broken", "out"))
    assert changed and ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    if name == "nano":
        assert all(".lora_" in key for key in tensors(tmp_path / "run") if key.startswith("llm."))
        assert "llm.model.layers.0.self_attn.q_proj.weight" in changed and "llm.model.norm.weight" not in changed
    elif name == "conformer":
        assert by_the_card(tmp_path / "out", FILES[0]) == transcripts("broken", FILES)[0]


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["ddp", "fsdp", "zero2", "zero3"])
def test_two_ranks_give_the_result_of_one_process(tmp_path, small, config):
    shared = {"optim.name": "sgd", "optim.lr": 0.02, "data.batch_size": 4, "train.batches_per_step": 2}
    cases = {name: (name, {}) for name in CONFIGS} | {"nano": ("nano", {**LORA, "train.gradient_checkpointing": True})}
    cases["fixed"] = ("conformer", {"model.batch_norm": "fixed"})
    cases["unsampled"] = ("paraformer", {"model.config": {"model_conf": {"sampling_ratio": 0.0}}})
    tasks = {}
    for case, (name, more) in cases.items():
        job = small.job(tmp_path, name, {**shared, **more, "output_dir": case}, f"{case}.toml")
        command("train", job, *sets({"output_dir": f"{case}-alone"}))
        tasks[f"{case} begun"], tasks[case] = task("train", job, stop_at=2), task("resume", "--ckpt", case)
    results = run_on_ranks(tmp_path, config, tasks)
    for case in cases:
        run, alone = tmp_path / case, tmp_path / f"{case}-alone"
        assert results[case].code == 0, results[f"{case} begun"].text + results[case].text
        assert losses(run) == pytest.approx(losses(alone), rel=1e-4), case
        torch.testing.assert_close(tensors(run), tensors(alone), rtol=1e-3, atol=1e-4)
    assert any("running_mean" in key for key in tensors(tmp_path / "conformer"))
    for model, event in (("conformer/checkpoints/step-00000003", "valid"), ("conformer/average", "average")):
        saved = json.loads(command("evaluate", model, "valid.jsonl", "--json", "--set", "decode.method=greedy").out)
        assert saved["loss"] == pytest.approx(events(tmp_path / "conformer", event)[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["conformer", "paraformer"])
def test_a_ctc_head_beside_a_decoder_takes_hotwords(tmp_path, small, name):
    hotwords = sets({"decode.hotwords": ["b e d"], "decode.hotword_weight": 30})  # each letter is a word here
    job, model = small.job(tmp_path, name), small[name]
    if name == "paraformer":
        assert "needs a CTC head" in refused("train", job, *hotwords)
        head = {"model.config": {"model_conf": {"ctc_weight": 0.3}}, "model.pretrained": model / "config.yaml"}
        command("train", small.job(tmp_path, name, head))
        model = "run"
    (plain,), (favoured,) = transcripts(model, FILES[:1]), transcripts(model, FILES[:1], *hotwords)
    assert "bed" in favoured.lower() and "bed" not in plain.lower()


def test_sensevoice_takes_hotwords(tmp_path, small):
    write_job(tmp_path)
    (plain,) = transcripts(small["sensevoice"], FILES[:1])
    hotword = "#" + plain.rpartition("#")[2]  # one of the pieces that it runs together
    hotwords = sets({"decode.hotwords": [hotword], "decode.hotword_weight": 30})
    assert transcripts(small["sensevoice"], FILES[:1], *hotwords)[0].split()[0] == hotword != plain


def test_funasrs_own_run_is_translated_and_each_of_its_files_warm_starts_a_job(tmp_path, small):
    funasr_private.import_funasr()
    from funasr.bin import train_ds
    from funasr.train_utils.trainer_ds import Trainer

    write_job(tmp_path)
    config = {**CONFIGS["paraformer"], "output_dir": "exp", "device": "cpu", "disable_update": True, "ncpu": 1}
    config |= {"tokenizer_conf": {"token_list": str(small["paraformer"] / "tokens.json")}}
    config |= {"train_data_set_list": "train.jsonl", "valid_data_set_list": "valid.jsonl", "dataset": "AudioDataset"}
    config["dataset_conf"] = {"index_ds": "IndexDSJsonl", "batch_size": 11, "num_workers": 0, "pin_memory": False}
    config["train_conf"] = {"max_epoch": 2, "avg_nbest_model": 2}
    train_epoch = Trainer.train_epoch

    def on_the_cpu(trainer, **named):
        trainer.device = "cpu"
        train_epoch(trainer, **named)

    with mock.patch.object(Trainer, "train_epoch", on_the_cpu), mock.patch.object(logging, "basicConfig"):
        train_ds.main(**config, optim_conf={"lr": 1e-3})

    for name in ("model.pt", "model.pt.ep1", "model.pt.avg2"):
        settings = {"model.init_from": f"exp/{name}", "optim.lr": 0.0, "output_dir": f"from-{name}"}
        command("train", small.job(tmp_path, Path("exp/config.yaml"), settings))
        wanted = torch.load(f"exp/{name}", weights_only=False)["state_dict"]
        torch.testing.assert_close(tensors(tmp_path / f"from-{name}"), dict(wanted), rtol=0, atol=0)
    command("init", "exp/config.yaml", "-o", "moved.toml")
    assert not checked("moved.toml")["problems"]
    assert "Finished at step 4" in command("train", "moved.toml").out


@pytest.mark.parametrize("schedule", ["warmuplr", "noamlr"])
def test_a_translated_schedule_is_funasrs_step_for_step(tmp_path, schedule):
    funasr_private.import_funasr()
    from funasr.schedulers import scheduler_classes

    conf = {"warmup_steps": 30} | ({"model_size": 256} if schedule == "noamlr" else {})
    config = {**CONFIGS["conformer"], "optim_conf": {"lr": 0.7}, "scheduler": schedule, "scheduler_conf": conf}
    Path("train.yaml").write_text(yaml.safe_dump(config))
    command("init", "train.yaml")
    settings, optimizer = resolve_job(JobSource(Path("job.toml"))).optim, torch.optim.SGD([torch.zeros(1)], 0.7)
    with warnings.catch_warnings(action="ignore"):
        theirs = scheduler_classes[schedule](optimizer, **conf)
        for step in range(1, 200):
            assert learning_rate(settings, step, 199) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9)
            theirs.step()


def test_a_folder_as_windows_saves_it_gives_the_same_model(tmp_path, small):
    write_job(tmp_path)
    folder = shutil.copytree(small["paraformer"], tmp_path / "saved")
    (folder / "configuration.json").unlink()
    (folder / "tokens.txt").write_text("\n".join(json.loads((folder / "tokens.json").read_text())))
    (folder / "tokens.json").unlink()
    for path in (folder / name for name in ("tokens.txt", "am.mvn", "config.yaml")):
        path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    scores = [
        json.loads(command("evaluate", model, "valid.jsonl", "--json").out) for model in (folder, small["paraformer"])
    ]
    assert scores[0] | {"model": ""} == scores[1] | {"model": ""}


def test_its_own_adapters_are_merged_and_a_published_nano_may_lack_its_ctc_parts(tmp_path, small):
    write_job(tmp_path)
    folder = write_model(tmp_path / "tuned", "nano", {"llm_conf": {"use_lora": True, "lora_conf": {"r": 2}}})
    weights = torch.load(folder / "model.pt")
    torch.save({key: tensor + 0.1 * key.endswith("lora_B") for key, tensor in weights.items()}, folder / "model.pt")
    theirs = transcribe_with_funasr(folder, FILES)
    with (folder / "config.yaml").open("a") as file:
        file.write("ctc_decoder: Transformer\nctc_tokenizer_conf: {vocab_path: absent.tiktoken}\n")
    assert [text[:8] for text in transcripts(folder, FILES)] == [text[:8] for text in theirs]


@pytest.mark.matrix
@pytest.mark.parametrize("name", CONFIGS)
def test_it_decodes_in_bf16_on_a_cpu(tmp_path, small, name):
    small.job(tmp_path, name)
    exact, half = (
        json.loads(
            command("evaluate", small[name], "valid.jsonl", "--json", *sets({"decode.precision": precision})).out
        )
        for precision in ("fp32", "bf16")
    )
    assert half["loss"] == pytest.approx(exact["loss"], rel=0.05) and half["loss"] != exact["loss"]


def test_a_paraformer_takes_silence_in_the_last_row(tmp_path, small):
    family, network = untrained(small.job(tmp_path, "paraformer"))
    tones.write_corpus(tmp_path / "quiet.jsonl", ["abcde abcde", *[""] * 30])
    utterances = read_manifest(tmp_path / "quiet.jsonl")
    assert all(network(**inputs_of(family, [utterances[0], silent])).loss.isfinite() for silent in utterances[1:])


def test_rows_that_funasr_would_misread_are_named(tmp_path, small):
    def spoil(rows):
        rows[0]["target"], rows[1]["emo_target"], rows[2]["target"] = "a, b", "<|BORED|>", "<|en|>a"
        rows[3]["target"], rows[4]["language"] = "abcde" * 9, "en-GB"

    job = small.job(tmp_path, "sensevoice")
    edit_rows(tmp_path / "train.jsonl", spoil)
    reasons = {problem["line"]: problem["reason"] for problem in checked(job)["problems"]}
    wanted = {1: '"a,"', 2: '"emo_target" that the model lacks', 3: "a tag in the text", 4: "too short"}
    assert reasons.keys() == wanted.keys() and all(wanted[line] in reasons[line] for line in wanted)
    assert 1 not in {problem["line"] for problem in checked(job, "--set", "model.allow_unknown=true")["problems"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.pretrained": "paraformer-zh", "model.hub": "ms"}, "speech_paraformer-large"),
        ({"model.config": {"model": "SeacoParaformer"}}, "speech_paraformer-large"),
        ({"model.pretrained": "iic/SenseVoiceSmall"}, "set model.hub"),
        ({"model.config": {"model": "ParaformerStreaming"}}, "those that train are"),
        ({"model.config": {"encoder": "SanmEncoder"}}, 'Did you mean "SANMEncoder"'),
        ({"model.config": {"encoder_conf": {"depth": 3}}}, "depth"),
        ({"model.config": {"encoder_conf": {"num_blocks": 3}}}, "would stay random"),
        ({"model.config": {"frontend_conf": {"snip_edges": False}}}, "frontend_conf.snip_edges"),
        ({"model.config": {"frontend_conf": {"cmvn_file": "gone.mvn"}}}, "gone.mvn, which does not exist"),
        ({"model.config": {"train_conf": {"max_epoch": 3}}}, "not a key of the network"),
        ({"model.emotion": "HAPPY"}, "no effect on a Paraformer"),
        ({"decode.tags": True}, "no effect on a Paraformer"),
        ({"model.batch_norm": "fixed"}, "no batch normalisation"),
        ({"decode.method": "beam"}, "has only auto, greedy"),
        ({"checkpoint.metric": "tag_acc"}, "this model has only"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_fetched_or_written(tmp_path, small, settings, message):
    with mock.patch("socket.socket.connect", side_effect=AssertionError):
        assert message in refused("train", small.job(tmp_path, "paraformer", settings))
    assert not (tmp_path / "run/job.toml").exists()


def test_a_models_code_runs_only_when_asked_for(tmp_path, small):
    folder = shutil.copytree(small["paraformer"], tmp_path / "model")
    config = {**CONFIGS["paraformer"], "model": "Mine", "trust_remote_code": True}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    code = ["from funasr.models.paraformer.model import Paraformer, tables", "open('ran', 'w').close()"]
    code += ["class Mine(Paraformer): pass", "tables.model_classes['Mine'] = Mine"]
    (folder / "model.py").write_text("\n".join(code))
    job, trust = small.job(tmp_path, folder), ["--set", "model.trust_remote_code=true"]
    assert "model.trust_remote_code" in refused("train", job) and not Path("ran").exists()
    command("train", job, *trust)
    Path("ran").unlink()
    assert "model.trust_remote_code" in refused("transcribe", "run", FILES[0]) and not Path("ran").exists()
    command("export", "run", "-o", "out", *trust)
    assert Path("out/model.py").exists() and "trust_remote_code" not in Path("out/config.yaml").read_text()


def test_a_hubs_language_model_is_pinned_and_modelscope_is_asked_only_by_name(tmp_path, small, hub):  # noqa: F811
    hub(small["nano"], "acme/nano", "a" * 40)
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        command("train", small.job(tmp_path, "acme/nano", {"model.hub": "hf"}))
        assert state(tmp_path / "run")["excluded"]["pinned"] and not (tmp_path / "run/base").exists()
        assert trained(tmp_path / "run")[0].bases == [{"name": "acme/nano", "revision": "a" * 40}]
    with mock.patch("modelscope.snapshot_download", autospec=True, return_value=str(small["paraformer"])) as download:
        transcripts("paraformer", FILES[:1], "--set", "model.hub=ms")
    assert download.call_args.args[0].startswith("iic/speech_paraformer-large")
