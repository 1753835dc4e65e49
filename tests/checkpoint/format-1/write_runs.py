"""Writes the stored runs in this folder. It needs the code of commit db4fdbc (release 0.1.0), not today's.

For each job, it trains once without a break and records the losses in `unbroken-losses.json`. It then trains again
and stops halfway, in the middle of an epoch. All audio is generated, and all base models are random.

It was run on a CPU as follows, and is kept as a record. Do not write these runs again.

    mkdir /tmp/release && git archive db4fdbc | tar -x -C /tmp/release
    cd /tmp && PYTHONPATH=/tmp/release python REPOSITORY/tests/checkpoint/format-1/write_runs.py
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers as hf
import yaml
from tests.families import tiny
from tests.funasr import small
from transformers.models.whisper.tokenization_whisper import LANGUAGES

import accel_asr
from scripts import tones
from tests.support import command, events, state, write_job

# Stored jobs hold absolute paths, so the runs are written in a neutral place and then moved here.
WORK = Path("/tmp/format-1")
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}

COMMON = {
    "data.train": "train.jsonl",
    "data.valid": "valid.jsonl",
    "data.test": "valid.jsonl",
    "train.epochs": 3,
    "train.log_every": 1,
    "train.threads": 1,
    "log.trackers": [],
}
CONFORMER = {
    "model.width": 4,
    "model.heads": 1,
    "model.feed_forward": 4,
    "model.layers": 1,
    "model.kernel": 3,
    "model.subsampling_channels": 2,
    "model.mel_bins": 16,
}
# The run in `run/` has sharded optimizer files, a base of excluded tensors, and an average.
MAIN_JOB = {
    **CONFORMER,
    "data.batch_size": 2,
    "model.freeze": "encoder.subsampling",
    "optim.warmup_steps": 2,
    "optim.lr": 0.02,
    "train.epochs": 4,
    "checkpoint.exclude": "encoder.subsampling",
    "checkpoint.max_shard_size": "3KB",
}
# The other runs validate on a set that shares a row with the training set, as release 0.1.0 allowed.
# Their learning rate is high, so that a wrong optimizer state shows in the next losses.
FAMILY_COMMON = {"data.valid": "overlap.jsonl", "data.test": "overlap.jsonl", "data.batch_seconds": 0.9}
FAMILY_COMMON |= {"optim.lr": 0.01}
LORA = {"rank": 2, "dropout": 0.1}
FAMILY_JOBS = {
    "conformer": {**CONFORMER, "model.layers": 2, "model.vocabulary": "bpe", "model.intermediate_ctc": 0.3},
    "whisper": {
        "model.family": "whisper",
        "model.pretrained": "bases/whisper",
        "model.language": "en",
        "data.train": ["train.jsonl", "recordings"],
        "data.batch_seconds": 2,
        "data.max_seconds": 2,
    },
    "ctc": {"model.family": "ctc", "model.pretrained": "bases/wav2vec2"},
    "speech-llm": {
        "model.family": "speech-llm",
        "model.encoder": "bases/whisper",
        "model.llm": "bases/llama",
        "model.projector_width": 8,
        "model.lora": LORA,
    },
    "funasr-paraformer": {"model.family": "funasr", "model.pretrained": "bases/paraformer.yaml"},
    "funasr-sensevoice": {"model.family": "funasr", "model.pretrained": "bases/sensevoice.yaml"},
}


def write_audio():
    tones.write_corpus(WORK / "train.jsonl", ["ab", "c", "de", "a e", "bb", "cd"])
    tones.write_corpus(WORK / "valid.jsonl", ["ba", "d"])
    shared_row = (WORK / "train.jsonl").read_text().splitlines(keepends=True)[2]
    (WORK / "overlap.jsonl").write_text((WORK / "valid.jsonl").read_text() + shared_row)

    cues = tones.write_recording(WORK / "recordings/talk.wav", ["ab", "cd e", "ea", "bc d", "da"], [0.2] * 5)
    blocks = []
    for number, (start, end, text) in enumerate(cues, 1):
        times = f"00:00:{start:06.3f} --> 00:00:{end:06.3f}".replace(".", ",")
        blocks.append(f"{number}\n{times}\n{text}\n")
    (WORK / "recordings/talk.srt").write_text("\n".join(blocks))


def write_whisper(folder):
    """Writes a Whisper with an encoder window of 2 s, and with timestamp tokens."""
    end = len(tiny.BYTES)
    special = ["startoftranscript", *list(LANGUAGES)[:99], "translate", "transcribe", "startoflm", "startofprev"]
    special += ["nospeech", "notimestamps"]
    vocabulary = {piece: number for number, piece in enumerate([*tiny.BYTES, "<|endoftext|>"])}
    tokenizer = hf.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in special]})
    tokenizer.add_tokens([f"<|{number * 0.02:.2f}|>" for number in range(101)])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = hf.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=40,
        d_model=8,
        max_source_positions=100,
        max_target_positions=64,
        decoder_start_token_id=end + 1,
        suppress_tokens=None,
        begin_suppress_tokens=None,
        dropout=0.1,
        init_std=0.1,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], end),
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    extractor = hf.WhisperFeatureExtractor(40, chunk_length=2)
    tiny.save(folder, hf.WhisperForConditionalGeneration(config), tokenizer, extractor)


def write_llama(folder):
    vocabulary = {piece: number for number, piece in enumerate(tiny.BYTES)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = hf.TokenizersBackend(tokenizer_object=backend, eos_token="<|end|>")
    config = hf.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, initializer_range=0.15, **SIZES)
    tiny.save(folder, hf.LlamaForCausalLM(config).bfloat16(), tokenizer)


def write_funasr_config(name):
    """Writes a config with no weights beside it, because FunASR's weights are a pickle."""
    config = json.loads(json.dumps(small.CONFIGS[name]))
    config["frontend_conf"] = {"n_mels": 8, "lfr_m": 3, "lfr_n": 2}  # dither is on by default
    config["encoder_conf"] |= {"output_size": 8, "linear_units": 8}
    if name == "paraformer":
        config["decoder_conf"] |= {"linear_units": 8, "num_blocks": 1, "att_layer_num": 1}
        config["predictor_conf"]["idim"] = 8
    (WORK / f"bases/{name}.yaml").write_text(yaml.safe_dump(config))


def write_bases():
    torch.manual_seed(0)
    write_whisper(WORK / "bases/whisper")
    write_llama(WORK / "bases/llama")
    tiny.SIZES |= SIZES
    tiny.CONVOLUTIONS["conv_dim"] = (4, 4, 4)
    tiny.raw(WORK / "bases/wav2vec2")
    write_funasr_config("paraformer")
    write_funasr_config("sensevoice")


def write_run(job_name, run_name, settings):
    """Writes a job and its stopped run. Returns the losses of the unbroken run, by the event that logged them."""
    job = write_job(WORK, {"output_dir": run_name, **settings}, job_name, COMMON)
    run = WORK / run_name
    command("train", job)
    losses = {event: [line["loss"] for line in events(run, event)] for event in ("train", "valid", "test")}
    halfway = len(losses["train"]) // 2
    if halfway in [line["step"] for line in events(run, "epoch")]:
        halfway += 1
    shutil.rmtree(run)

    command("train", job, stop_at=halfway)
    assert 0 < state(run)["position"] < state(run)["epoch_batches"]
    return losses


def main():
    assert Path(accel_asr.__file__).with_name("loop.py").exists(), f"{accel_asr.__file__} is not release 0.1.0"
    print(f"Writing with {accel_asr.__file__}")
    os.environ["ACCELERATE_USE_CPU"] = "1"
    WORK.mkdir()
    write_audio()
    write_bases()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ACCEL_ASR_CACHE"] = cache
        losses = {"run": write_run("job.toml", "run", MAIN_JOB)}
        command("average-best", WORK / "run")
        for name, settings in FAMILY_JOBS.items():
            losses[name] = write_run(f"{name}.toml", name, {**FAMILY_COMMON, **settings})
    (WORK / "unbroken-losses.json").write_text(json.dumps(losses, indent=1) + "\n")
    shutil.copytree(WORK, Path(__file__).parent, ignore=shutil.ignore_patterns(".lock"), dirs_exist_ok=True)
    shutil.rmtree(WORK)  # a stored run looks for its data beside itself only if the stored paths are gone


if __name__ == "__main__":
    main()
