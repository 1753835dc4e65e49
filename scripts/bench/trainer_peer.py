"""The benchmark's peer for Whisper: transformers' Seq2SeqTrainer, whose loader workers compute the features."""

from typing import Any

import soundfile
import torch
import transformers

from scripts.bench.material import SAMPLE_RATE
from scripts.bench.meter import ENDLESS_EPOCHS, Meter, Setup, count_parameters, count_peer_workers

_PADDED_CLIP_SECONDS = 30  # the feature extractor pads every clip to this
_IGNORED_LABEL = -100  # transformers computes no loss for this label


class MeterCallback(transformers.TrainerCallback):
    """Reports each step of the Trainer to a `Meter`, and ends the process after the last turn."""

    def __init__(self, setup: Setup) -> None:
        rows = setup.read_rows()
        self._meter = Meter(setup)
        self._batch_size = setup.batch
        self._epoch_clips = len(rows)
        self._clips_done = 0
        self._mean_seconds = sum(row["duration"] for row in rows) / len(rows)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        # A callback does not see the batch. Every batch is full, but for an epoch's last.
        clips_left_in_epoch = self._epoch_clips - self._clips_done % self._epoch_clips
        clips = min(self._batch_size, clips_left_in_epoch)
        self._clips_done += clips
        # Each clip is padded to 30 s and so costs the same. It therefore counts as one of the mean length.
        if self._meter.record_step(clips, clips * self._mean_seconds):
            padding = 1 - self._mean_seconds / _PADDED_CLIP_SECONDS
            self._meter.report_and_exit({"padding": padding, "parameters": count_parameters(kwargs["model"])})


def main() -> None:
    setup = Setup.from_command_line()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(setup.model)
    tokenizer = transformers.WhisperTokenizer.from_pretrained(setup.model, language="zh", task="transcribe")
    tokenizer.pad_token = tokenizer.eos_token

    def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
        waves = [soundfile.read(row["source"], dtype="float32")[0] for row in rows]
        text = tokenizer([row["target"] for row in rows], padding=True, return_tensors="pt")
        labels = text.input_ids.masked_fill(text.attention_mask == 0, _IGNORED_LABEL)
        return {
            "input_features": extractor(waves, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features,
            "labels": labels[:, 1:],  # the model puts the start token in front by itself
        }

    arguments = transformers.Seq2SeqTrainingArguments(
        output_dir="run",
        per_device_train_batch_size=setup.batch,
        num_train_epochs=ENDLESS_EPOCHS,
        bf16=setup.precision == "bf16",
        fp16=setup.precision == "fp16",
        tf32=True if transformers.utils.is_torch_tf32_available() else None,
        use_cpu=not torch.cuda.is_available(),
        dataloader_num_workers=count_peer_workers(),
        dataloader_persistent_workers=True,
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
    )
    # With a GPU, transformers would fetch kernels from the hub, and the benchmark has no network.
    model = transformers.WhisperForConditionalGeneration.from_pretrained(setup.model, use_kernels=False)
    transformers.Seq2SeqTrainer(model, arguments, collate, setup.read_rows(), callbacks=[MeterCallback(setup)]).train()


if __name__ == "__main__":
    main()
