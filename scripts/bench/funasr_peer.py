"""FunASR's own trainer, on its AISHELL-1 Conformer."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from funasr.bin import train_ds
from funasr.train_utils.trainer_ds import Trainer

from scripts.bench.material import CHARACTERS
from scripts.bench.meter import Meter, Setup, peers_workers

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def config(setup: Setup) -> dict[str, Any]:
    Path("tokens.json").write_text(json.dumps(["<blank>", "<s>", "</s>", *CHARACTERS, "<unk>"]))
    layers = {"attention_heads": 4, "linear_units": 2048, "dropout_rate": 0.1, "positional_dropout_rate": 0.1}
    manifest = f"{setup.folder}/train.jsonl"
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
        "specaug_conf": {  # masks only, as ours has no time warp
            "apply_time_warp": False,
            "freq_mask_width_range": [0, 30],
            "num_freq_mask": 2,
            "time_mask_width_range": [0, 40],
            "num_time_mask": 2,
        },
        "ctc_conf": {"dropout_rate": 0.0, "ctc_type": "builtin", "reduce": True, "ignore_nan_grad": False},
        "tokenizer": "CharTokenizer",
        "tokenizer_conf": {"token_list": "tokens.json", "unk_symbol": "<unk>"},
        "optim": "adam",
        "optim_conf": {"lr": 5e-4},
        "scheduler": "warmuplr",
        "scheduler_conf": {"warmup_steps": 30000},
        "train_conf": {"grad_clip": 5, "max_epoch": 3, f"use_{setup.precision}": True},
        "dataset": "AudioDataset",
        "dataset_conf": {
            "index_ds": "IndexDSJsonl",
            "batch_sampler": "EspnetStyleBatchSampler",
            "batch_type": "length",
            "batch_size": 100 * setup.batch,
            "num_workers": peers_workers(),
            "pin_memory": _DEVICE == "cuda",
        },
        "train_data_set_list": manifest,
        "valid_data_set_list": manifest,
        "output_dir": "run",
        "device": _DEVICE,
        "disable_update": True,
    }


def main() -> None:
    meter, frames = Meter(setup := Setup.given()), list[int]()
    train_epoch, forward_step, update_step = Trainer.train_epoch, Trainer.forward_step, Trainer.update_step

    def on_our_device(trainer: Any, **named: Any) -> None:
        trainer.device = _DEVICE
        train_epoch(trainer, **named)

    def forward(trainer: Any, model: Any, batch: Any, loss_dict: Any) -> None:
        loss_dict["clips"] = len(batch["speech"])
        frames.append(batch["speech"].shape[:2].numel())
        forward_step(trainer, model, batch, loss_dict)

    def update(trainer: Any, model: Any, *arguments: Any, loss_dict: Any) -> None:
        update_step(trainer, model, *arguments, loss_dict=loss_dict)
        if meter.step(loss_dict["clips"]):
            meter.figures["parameters"] = sum(one.numel() for one in model.parameters())
            meter.figures["padding"] = 1 - 2 * sum(row["source_len"] - 2 for row in setup.rows) / sum(frames)
            meter.leave()

    untimed: dict[str, Any] = dict.fromkeys(["validate_epoch", "save_checkpoint"], lambda *_, **__: None)
    with mock.patch.multiple(Trainer, train_epoch=on_our_device, forward_step=forward, update_step=update, **untimed):
        train_ds.main(**config(setup))


if __name__ == "__main__":
    main()
