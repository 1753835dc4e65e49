"""Makes the inputs of transformers' CTC models and transducers, and runs those models on a padded micro-batch.

Some of the models read samples (wav2vec2, HuBERT), and others read filter-bank features (w2v-BERT, Parakeet).
"""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment
from accel_asr.models.pretrained.transformers_private import count_output_frames

_MIN_SECONDS = 0.1  # shorter audio is padded to this, since the convolutions fail on much less
_SAMPLES_INPUT = "input_values"  # the input name of the models that read samples


class EncoderCollator:
    """Turns waves into a model's inputs, and predicts how many frames the model gives for each."""

    def __init__(self, model: Any, extractor: Any) -> None:
        """`model` needs no weights. `extractor` is its feature extractor."""
        self.sample_rate: int = extractor.sampling_rate
        self._extractor = extractor
        self._min_samples = round(_MIN_SECONDS * self.sample_rate)

        @functools.cache
        def measure_frames(samples: int) -> int:
            """Returns the frame count by running the feature extractor, which is too slow to do for every row."""
            noise = np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)
            _, mask = self._extract(noise)
            return int(count_output_frames(model, mask.sum()[None]))

        # The frame count is a step function of the wave's length, and rises by one every `_hop` samples. A binary
        # search between one and two seconds finds two consecutive rises. Their distance is the hop, and the first is
        # the anchor that `count_frames` counts from. For example, wav2vec2 rises to 50 frames at 16,080 samples (the
        # anchor) and to 51 at 16,400, so its hop is 320.
        lengths = range(self.sample_rate, 2 * self.sample_rate)
        self._anchor_frames = measure_frames(lengths[0]) + 1
        self._anchor_samples = lengths[bisect.bisect_left(lengths, self._anchor_frames, key=measure_frames)]
        next_rise = lengths[bisect.bisect_left(lengths, self._anchor_frames + 1, key=measure_frames)]
        self._hop = next_rise - self._anchor_samples

    @property
    def frame_seconds(self) -> float:
        """The time from one of the model's output frames to the next."""
        return self._hop / self.sample_rate

    def count_frames(self, samples: int) -> int:
        """Returns how many output frames the model gives for a wave of that many samples."""
        samples = max(samples, self._min_samples)
        return max(1, self._anchor_frames + (samples - self._anchor_samples) // self._hop)

    def collate(self, waves: Sequence[Wave]) -> Inputs:
        """Returns the inputs for `EncoderRunner`. Each wave is normalised alone, so its neighbours cannot affect it."""
        values, masks = zip(*map(self._extract, waves), strict=True)
        return {
            "values": pad_sequence(list(values), batch_first=True),  # (batch, samples) or (batch, frames, features)
            "mask": pad_sequence(list(masks), batch_first=True),
            "input_lengths": [len(row) for row in values],  # each row's length in "values"
            "frames": [self.count_frames(len(wave)) for wave in waves],  # each row's length in the model's output
        }

    def _extract(self, wave: Wave) -> tuple[Tensor, Tensor]:
        """Returns the model's input for one wave, and its attention mask."""
        wave = np.pad(wave, (0, max(0, self._min_samples - len(wave))))
        batch = self._extractor([wave], sampling_rate=self.sample_rate, return_attention_mask=True, return_tensors="pt")
        input_name = self._extractor.model_input_names[0]
        return batch[input_name][0].float(), batch["attention_mask"][0].long()


class EncoderRunner(nn.Module):
    """Runs a CTC model, or an encoder alone, on the inputs that `EncoderCollator` made.

    In training mode it applies SpecAugment, and always runs the whole micro-batch at once. In eval mode padding must
    not change any row's result, so a model that is sensitive to padding runs on one row at a time.
    It has no weights, and is a module only so that it follows its parent's mode.
    """

    def __init__(self, config: Any, extractor: Any, frame_seconds: float, augment: SpecAugmentSection) -> None:
        super().__init__()
        self._input_name = extractor.model_input_names[0]
        self._takes_mask = extractor.return_attention_mask
        self._ignores_padding = _ignores_padding(config, extractor)
        self._filter_banks = getattr(extractor, "filter_banks_per_frame", 1)
        self._frame_seconds = frame_seconds
        self._augment = augment

    def forward(self, model: Any, encoder: Any, inputs: Inputs) -> Tensor:
        """Returns the first output of `model`, of shape (batch, frames, width).

        `model` is either `encoder` itself or the CTC model that contains it.
        """
        max_frames = max(inputs["frames"])
        if self.training and self._augment.enabled:
            output = self._run_with_specaugment(model, encoder, inputs)
        elif self.training or self._ignores_padding:
            output = self._run(model, inputs["values"], inputs["mask"])
        else:
            output = self._run_row_by_row(model, inputs)
        # Callers rely on `inputs["frames"]`, so the output is padded if it has fewer frames than were predicted.
        return F.pad(output, (0, 0, 0, max(0, max_frames - output.shape[1])))

    def _run(self, model: Any, values: Tensor, mask: Tensor) -> Tensor:
        return model(**{self._input_name: values}, attention_mask=mask if self._takes_mask else None)[0]

    def _run_row_by_row(self, model: Any, inputs: Inputs) -> Tensor:
        outputs = []
        for row, length in enumerate(inputs["input_lengths"]):
            output = self._run(model, inputs["values"][[row], :length], inputs["mask"][[row], :length])
            outputs.append(output[0])
        return pad_sequence(outputs, batch_first=True)

    def _run_with_specaugment(self, model: Any, encoder: Any, inputs: Inputs) -> Tensor:
        if self._input_name != _SAMPLES_INPUT:
            return self._run(model, self._spec_augment(inputs["values"], inputs), inputs["mask"])

        def mask_first_argument(transformer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return self._spec_augment(arguments[0], inputs), *arguments[1:]

        # Samples have no frequency bands to mask, so the masks go between the convolutions and the transformer.
        # The hook is on `encoder.encoder`, which is that transformer.
        with encoder.encoder.register_forward_pre_hook(mask_first_argument):
            return self._run(model, inputs["values"], inputs["mask"])

    def _spec_augment(self, features: Tensor, inputs: Inputs) -> Tensor:
        """Masks features of shape (batch, frames, width), whatever their frame rate."""
        mask = inputs["mask"]
        # The mask may have one entry per sample. So a row's length in frames is taken from the share of it that is set.
        lengths = (mask.sum(1) / mask.shape[1] * features.shape[1]).ceil()
        padded_seconds = max(inputs["frames"]) * self._frame_seconds
        settings = self._augment.at_frame_rate(features.shape[1], padded_seconds)
        return spec_augment(features, lengths, settings, self._filter_banks)


def _ignores_padding(config: Any, extractor: Any) -> bool:
    """Returns whether the model is known to give the same result for a row however much it is padded.

    Group normalisation, and convolutions over time that are not masked, let padding change the result.
    """
    # `add_adapter` puts unmasked convolutions after the transformer. It has nothing to do with LoRA's adapters.
    if getattr(config, "add_adapter", False) or not getattr(extractor, "return_attention_mask", False):
        return False
    if config.model_type in ("wav2vec2", "hubert", "wavlm"):
        return config.feat_extract_norm == "layer" and not getattr(config, "conv_pos_batch_norm", False)
    return config.model_type in ("wav2vec2-bert", "granite_speech5_ctc") or config.model_type.startswith("parakeet")
