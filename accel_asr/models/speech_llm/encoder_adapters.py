"""The two kinds of encoder that a speech LLM can have, behind one face."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.pretrained import acoustic
from accel_asr.models.pretrained.family import tensors_of
from accel_asr.models.pretrained.source import Source
from accel_asr.models.whisper.attention import use_training_attention
from accel_asr.models.whisper.encoding import LogMel, Windows, encode

MARGIN_SECONDS = 1.0


class WhisperReader(nn.Module):
    def __init__(self, features: LogMel) -> None:
        super().__init__()
        self.features = features

    def forward(self, encoder: nn.Module, inputs: Inputs) -> Tensor:
        return encode(encoder, self.features(inputs["waves"], inputs["speech"]), inputs["windows"])


class WhisperEncoderAdapter:
    kind = transformers.AutoModelForSpeechSeq2Seq

    def __init__(self, hollow: Any, extractor: Any, full: bool) -> None:
        self._extractor, self._full = extractor, full
        self._windows = Windows(hollow.config, extractor, MARGIN_SECONDS)
        self.width, self.most_seconds = hollow.config.d_model, self._windows.full_seconds

    @staticmethod
    def encoder_of(model: Any) -> nn.Module:
        model.model.encoder.embed_positions.requires_grad_(False)  # sinusoids
        use_training_attention(model.model.encoder)
        return model.model.encoder

    def weights(self, source: Source, allow_pickle: bool) -> Iterator[tuple[str, Tensor]]:
        model, absent = source.model(self.kind, allow_pickle, may_lack=("decoder.", "proj_out."))
        return tensors_of(model, absent, {"encoder": model.model.encoder})

    def frames(self, samples: int) -> int:
        return self._windows.speech(samples)

    def collate(self, waves: Sequence[Wave]) -> Inputs:
        windows = [self._windows.full if self._full else self._windows.trimmed(len(wave)) for wave in waves]
        return {**self._windows.pad(waves, max(windows)), "windows": None if self._full else torch.tensor(windows)}

    def reader(self, augment: SpecAugmentSection) -> nn.Module:
        return WhisperReader(LogMel(self._extractor, augment))


class AcousticReader(nn.Module):
    def __init__(self, runner: acoustic.Runner) -> None:
        super().__init__()
        self.runner = runner

    def forward(self, encoder: nn.Module, inputs: Inputs) -> Tensor:
        return self.runner(encoder, encoder, inputs)


class AcousticEncoderAdapter:
    kind = acoustic.KIND
    most_seconds = float("inf")

    def __init__(self, hollow: Any, extractor: Any, full: bool) -> None:
        self._config, self._extractor, self._frames = hollow.config, extractor, acoustic.Frames(hollow, extractor)
        self.width = acoustic.parts_of(hollow)["ctc"].weight.shape[1]
        self.frames, self.collate = self._frames.count, self._frames.collate

    @staticmethod
    def encoder_of(model: Any) -> nn.Module:
        acoustic.fix_unused(model, train_feature_encoder=False)
        return acoustic.parts_of(model)["encoder"]

    def weights(self, source: Source, allow_pickle: bool) -> Iterator[tuple[str, Tensor]]:
        return acoustic.encoder_tensors(*acoustic.read_model(source, allow_pickle))

    def reader(self, augment: SpecAugmentSection) -> nn.Module:
        hop_seconds = self._frames.hop / self._frames.sample_rate
        return AcousticReader(acoustic.Runner(self._config, self._extractor, hop_seconds, augment))
