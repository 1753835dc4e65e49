"""The benchmark's peer for the Conformer: FunASR's own trainer, with the model of its AISHELL-1 recipe."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from funasr.bin import train_ds
from funasr.train_utils.trainer_ds import Trainer

from scripts.bench.material import CHARACTERS, FRAMES_PER_SECOND
from scripts.bench.meter import ENDLESS_EPOCHS, Meter, Setup, count_parameters, count_peer_workers

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TOKEN_FILE = "tokens.json"
_FRAMES_LOST_PER_CLIP = 2  # a 25 ms window every 10 ms gives this many frames fewer than the manifest's `source_len`


def build_config(setup: Setup) -> dict[str, Any]:
    """Returns FunASR's training configuration, with the contents of its YAML file."""
    layers = {"attention_heads": 4, "linear_units": 2048, "dropout_rate": 0.1, "positional_dropout_rate": 0.1}
    manifest = str(setup.manifest)
    return {
        "model": "Conformer",
        "model_conf": {"ctc_weight": 0.3, "lsm_weight": 0.1, "length_normalized_loss": False},
        "encoder": "ConformerEncoder",
        "encoder_conf": {
            **layers,
            "output_size": 256,
            "num_blocks": 12,
            "attention_dropout_rate": 0.0,
            "input_layer": "conv2d",
            "pos_enc_layer_type": "rel_pos",
            "selfattention_layer_type": "rel_selfattn",
            "activation_type": "swish",
            "macaron_style": True,
            "use_cnn_module": True,
            "cnn_module_kernel": 15,
        },
        "decoder": "TransformerDecoder",
        "decoder_conf": {**layers, "num_blocks": 6},
        "frontend": "WavFrontend",
        "frontend_conf": {"fs": 16000, "window": "hamming", "n_mels": 80, "dither": 0.0, "lfr_m": 1, "lfr_n": 1},
        "specaug": "SpecAug",
        "specaug_conf": {  # only masks, since our SpecAugment has no time warp
            "apply_time_warp": False,
            "freq_mask_width_range": [0, 30],
            "num_freq_mask": 2,
            "time_mask_width_range": [0, 40],
            "num_time_mask": 2,
        },
        "ctc_conf": {"dropout_rate": 0.0, "ctc_type": "builtin", "reduce": True, "ignore_nan_grad": False},
        "tokenizer": "CharTokenizer",
        "tokenizer_conf": {"token_list": _TOKEN_FILE, "unk_symbol": "<unk>"},
        "optim": "adam",
        "optim_conf": {"lr": 5e-4},
        "scheduler": "warmuplr",
        "scheduler_conf": {"warmup_steps": 30000},
        "train_conf": {"grad_clip": 5, "max_epoch": ENDLESS_EPOCHS, f"use_{setup.precision}": True},
        "dataset": "AudioDataset",
        "dataset_conf": {
            "index_ds": "IndexDSJsonl",
            "batch_sampler": "EspnetStyleBatchSampler",
            "batch_type": "length",
            "batch_size": FRAMES_PER_SECOND * setup.batch,
            "num_workers": count_peer_workers(),
            "pin_memory": _DEVICE == "cuda",
        },
        "train_data_set_list": manifest,
        "valid_data_set_list": manifest,
        "output_dir": "run",
        "device": _DEVICE,
        "disable_update": True,
    }


def main() -> None:
    """Runs FunASR's training, with some methods of its `Trainer` wrapped so that they report to a `Meter`."""
    setup = Setup.from_command_line()
    meter = Meter(setup)
    padded_frames: list[int] = []  # of each batch
    real_frames: list[int] = []
    train_epoch = Trainer.train_epoch
    forward_step = Trainer.forward_step
    update_step = Trainer.update_step

    def train_epoch_on_our_device(trainer: Any, **kwargs: Any) -> None:
        trainer.device = _DEVICE
        train_epoch(trainer, **kwargs)

    def counted_forward_step(trainer: Any, model: Any, batch: Any, loss_dict: Any) -> None:
        clips, frames, _features = batch["speech"].shape
        loss_dict["clips"] = clips  # `update_step` gets this dict too, but not the batch
        padded_frames.append(clips * frames)
        real_frames.append(int(batch["speech_lengths"].sum()))
        forward_step(trainer, model, batch, loss_dict)

    def metered_update_step(trainer: Any, model: Any, *args: Any, loss_dict: Any) -> None:
        update_step(trainer, model, *args, loss_dict=loss_dict)
        clips = loss_dict["clips"]
        audio_seconds = (real_frames[-1] + _FRAMES_LOST_PER_CLIP * clips) / FRAMES_PER_SECOND
        if meter.record_step(clips, audio_seconds):
            padding = 1 - sum(real_frames) / sum(padded_frames)
            meter.report_and_exit({"parameters": count_parameters(model), "padding": padding})

    def skip(*args: Any, **kwargs: Any) -> None:
        """Replaces validation and saving, which are not part of what is timed."""

    Path(_TOKEN_FILE).write_text(json.dumps(["<blank>", "<s>", "</s>", *CHARACTERS, "<unk>"]))
    with mock.patch.multiple(
        Trainer,
        train_epoch=train_epoch_on_our_device,
        forward_step=counted_forward_step,
        update_step=metered_update_step,
        validate_epoch=skip,
        save_checkpoint=skip,
    ):
        train_ds.main(**build_config(setup))


if __name__ == "__main__":
    main()
