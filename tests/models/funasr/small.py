"""Small model folders, made by FunASR itself in the layout of its published ones."""

import contextlib
import copy
import io
import json
import logging

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers as hf
import yaml

from accel_asr.models.funasr import funasr_private
from tests.models.tiny import BYTES, SIZES
from tests.support import MICRO, write_job

BLOCKS = {"attention_heads": 2, "linear_units": 24, "num_blocks": 2}
SANM = {**BLOCKS, "output_size": 16, "kernel_size": 5, "input_layer": "pe"}
STACKED = {"frontend": "WavFrontend", "frontend_conf": {"n_mels": 20, "lfr_m": 7, "lfr_n": 3, "dither": 0.0}}
MASKS = {"apply_time_warp": False, "freq_mask_width_range": [0, 4], "time_mask_width_range": [0, 2]}
CHARACTERS = {"tokenizer": "CharTokenizer", "tokenizer_conf": {"unk_symbol": "<unk>"}}
CONFIGS = {
    "paraformer": {
        "model": "Paraformer",
        "model_conf": {"ctc_weight": 0.0, "lsm_weight": 0.1, "length_normalized_loss": True}
        | {"predictor_weight": 1.0, "predictor_bias": 1, "sampling_ratio": 0.75},
        "encoder": "SANMEncoder",
        "encoder_conf": SANM,
        "decoder": "ParaformerSANMDecoder",
        "decoder_conf": {**BLOCKS, "att_layer_num": 2, "kernel_size": 5, "sanm_shfit": 0},
        "predictor": "CifPredictorV2",
        "predictor_conf": {"idim": 16, "l_order": 1, "r_order": 1, "tail_threshold": 0.45},
        "specaug": "SpecAugLFR",
        "specaug_conf": {**MASKS, "lfr_rate": 6},
        **STACKED,
        **CHARACTERS,
    },
    "conformer": {
        "model": "Conformer",
        "model_conf": {"ctc_weight": 0.3, "lsm_weight": 0.1, "length_normalized_loss": False},
        "encoder": "ConformerEncoder",
        "encoder_conf": {**BLOCKS, "output_size": 16, "cnn_module_kernel": 5, "rel_pos_type": "latest"},
        "decoder": "TransformerDecoder",
        "decoder_conf": BLOCKS,
        "frontend": "WavFrontend",
        "frontend_conf": {"n_mels": 20, "dither": 0.0},
        "specaug": "SpecAug",
        "specaug_conf": MASKS,
        **CHARACTERS,
    },
    "sensevoice": {
        "model": "SenseVoiceSmall",
        "model_conf": {"length_normalized_loss": True},
        "encoder": "SenseVoiceEncoderSmall",
        "encoder_conf": {**SANM, "tp_blocks": 1},
        "tokenizer": "SentencepiecesTokenizer",
        "tokenizer_conf": {"bpemodel": None},
        **STACKED,
    },
    "nano": {
        "model": "FunASRNano",
        "model_conf": {"length_normalized_loss": False},
        "audio_encoder": "SenseVoiceEncoderSmall",
        "audio_encoder_conf": {**SANM, "freeze": False},
        "audio_adaptor": "Transformer",
        "audio_adaptor_conf": {"downsample_rate": 1, "ffn_dim": 24, "n_layer": 1, "use_low_frame_rate": True},
        "llm": "Qwen3",
        "llm_conf": {"init_param_path": "Qwen3", "freeze": True, "llm_dtype": "fp32"},
        "tokenizer": "HuggingfaceTokenizer",
        "tokenizer_conf": {"init_param_path": "${llm_conf.init_param_path}"},
        "dataset_conf": {"do_think": False},
        **STACKED,
    },
}
# FunASR's SenseVoice has these numbers built in.
TAGS = {24884: "zh", 24885: "en", 24993: "Speech", 24995: "BGM", 25001: "HAPPY", 25004: "NEUTRAL"}
TAGS |= {25016: "withitn", 25017: "woitn"}


def _characters(folder):
    (folder / "tokens.json").write_text(json.dumps(["<blank>", "<s>", "</s>", *"abcdefgh", "<unk>"]))
    return {"tokenizer_conf": {"token_list": "tokens.json"}}


def _pieces(folder):
    symbols = [f"<|{TAGS[number]}|>" if number in TAGS else f"#{number}" for number in range(3, max(TAGS) + 1)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abc de"]),
        model_prefix=str(folder / "spectok.bpe"),
        model_type="char",
        vocab_size=max(TAGS) + 7,
        user_defined_symbols=symbols,
        add_dummy_prefix=False,
        minloglevel=2,
    )
    return {"tokenizer_conf": {"bpemodel": "spectok.bpe.model"}}


def _qwen(folder):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(BYTES)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]}
    tokenizer = hf.TokenizersBackend(tokenizer_object=backend, **special)
    sizes = {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": len(tokenizer)}
    for thing in (tokenizer, hf.Qwen3Config(**sizes, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)):
        thing.save_pretrained(folder / "Qwen3")
    return {part: {"init_param_path": "Qwen3"} for part in ("llm_conf", "tokenizer_conf")}


def auto_model(folder, **more):
    """Returns FunASR's AutoModel for the folder, and undoes its changes to this process's logging."""
    funasr_private.import_funasr()
    import funasr

    handlers, threads = list(logging.root.handlers), torch.get_num_threads()
    with contextlib.redirect_stdout(io.StringIO()):
        quiet = {"disable_update": True, "disable_pbar": True, "log_level": "ERROR", "device": "cpu", "ncpu": threads}
        model = funasr.AutoModel(model=str(folder), **quiet, **more)
    logging.root.handlers[:] = handlers
    return model


def write_model(folder, name, changes=None):
    config = copy.deepcopy(CONFIGS[name])
    for section, values in (changes or {}).items():
        config[section] = {**config.get(section, {}), **values} if isinstance(values, dict) else values
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    listed = {"sensevoice": _pieces, "nano": _qwen}.get(name, _characters)(folder)
    random, width = np.random.default_rng(0), 20 * config["frontend_conf"].get("lfr_m", 1)
    shift, scale = (" ".join(f"{value:.5f}" for value in random.normal(mean, 0.01, width)) for mean in (-14, 0.3))
    rows = [f"<AddShift> {width} {width}", f"<LearnRateCoef> 0 [ {shift} ]"]
    rows += [f"<Rescale> {width} {width}", f"<LearnRateCoef> 0 [ {scale} ]"]
    (folder / "am.mvn").write_text("\n".join(["<Nnet>", *rows, "</Nnet>"]))
    listed |= {"init_param": "model.pt", "config": "config.yaml", "frontend_conf": {"cmvn_file": "am.mvn"}}
    (folder / "configuration.json").write_text(json.dumps({"file_path_metas": listed}))
    torch.save(auto_model(folder).model.state_dict(), folder / "model.pt")
    return folder


class Small:
    """Makes each model when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, name):
        return self.folder / name if (self.folder / name).exists() else write_model(self.folder / name, name)

    def job(self, folder, model, settings=None, name="job.toml"):
        """Writes a job of one epoch of 4 steps. `model` is a key of `CONFIGS`, a path or a hub id."""
        base = {key: value for key, value in MICRO.items() if not key.startswith("model.")}
        base |= {"train.epochs": 1, "data.batch_size": 6, "train.valid_at_start": False, "model.family": "funasr"}
        pretrained = self[model] if model in CONFIGS else model
        return write_job(folder, {**base, "model.pretrained": pretrained, **(settings or {})}, name, {})
