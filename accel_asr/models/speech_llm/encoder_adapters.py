"""One interface for the two kinds of encoder that a speech LLM can have: Whisper's, and that of a CTC model.

An adapter holds no weights, so it can be copied to the data loader's workers. It is unrelated to a LoRA adapter.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.sampling.batches import Inputs
from accel_asr.errors import UserError
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.pretrained import ctc_models
from accel_asr.models.pretrained.building import build_for_training, build_without_weights
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.encoder_inputs import EncoderCollator, EncoderRunner
from accel_asr.models.pretrained.source import Source
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.models.speech_llm.options import SpeechLlmOptions
from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.models.whisper import network as whisper_network
from accel_asr.models.whisper.attention import use_training_attention
from accel_asr.models.whisper.encoder import EncoderWindow, LogMel, run_encoder

# The window is the length that audio is padded to for Whisper's encoder: the full 30 s, or trimmed to the utterance.
# A trimmed window has this much silence after the utterance, as it has by default when Whisper itself is fine-tuned.
MARGIN_SECONDS = 1.0


class EncoderAdapter(ABC):
    """Builds, loads and feeds one kind of pretrained encoder."""

    width: int  # the feature dimension of the encoder's output
    max_seconds: float = math.inf  # the longest audio that the encoder takes

    def __init__(self, description: Description, options: SpeechLlmOptions) -> None:
        self._config = description.config
        self._extractor = description.extractor
        self._options = options

    @abstractmethod
    def build_encoder(self) -> nn.Module:
        """Returns the encoder, with placeholders for its weights."""

    @abstractmethod
    def build_runner(self, augment: SpecAugmentSection) -> nn.Module:
        """Returns a module without weights whose `forward(encoder, inputs)` gives (batch, frames, width).

        Its `inputs` are the result of `collate`.
        """

    @abstractmethod
    def read_weights(self, source: Source) -> Iterator[tuple[str, LazyTensor]]:
        """Yields the encoder's pretrained tensors, with the prefix "encoder"."""

    @abstractmethod
    def format_loading(self, arguments: str) -> str:
        """Returns an expression that loads the pretrained encoder. `arguments` are those of `from_pretrained`."""

    @abstractmethod
    def count_frames(self, samples: int) -> int:
        """Returns how many of the encoder's output frames cover a wave of that many samples."""

    @abstractmethod
    def collate(self, waves: Sequence[Wave]) -> Inputs:
        """Returns the padded inputs of the encoder."""


def create_encoder_adapter(description: Description, options: SpeechLlmOptions) -> EncoderAdapter:
    """Returns the adapter for the encoder of the described model."""
    if description.config.model_type == "whisper":
        return WhisperEncoderAdapter(description, options)
    if options.window == "full":  # the default is "trimmed", so only this value shows that the user set the key
        raise UserError("model.window has no effect: the encoder is not a Whisper. Remove it.")
    return CtcEncoderAdapter(description, options)


class WhisperEncoderAdapter(EncoderAdapter):
    """Whisper's encoder. Each row gets a window of its own, so that its result does not depend on its neighbours."""

    def __init__(self, description: Description, options: SpeechLlmOptions) -> None:
        super().__init__(description, options)
        self._window = EncoderWindow(self._config, self._extractor, MARGIN_SECONDS)
        self.width = self._config.d_model
        self.max_seconds = self._window.full_seconds

    def build_encoder(self) -> nn.Module:
        encoder = build_for_training(whisper_network.AUTO_CLASS, self._config, self._options).model.encoder
        encoder.embed_positions.requires_grad_(False)  # they are fixed sinusoids
        use_training_attention(encoder)
        return encoder

    def build_runner(self, augment: SpecAugmentSection) -> nn.Module:
        return _WhisperEncoderRunner(LogMel(self._extractor, augment))

    def read_weights(self, source: Source) -> Iterator[tuple[str, LazyTensor]]:
        unused_parts = ("decoder.", "proj_out.")
        stored = StoredModel.open(source, whisper_network.AUTO_CLASS, self._options.allow_pickle, unused_parts)
        return stored.pretrained_tensors({"encoder": stored.model.model.encoder})

    def format_loading(self, arguments: str) -> str:
        return f"transformers.AutoModel.from_pretrained({arguments}, dtype=torch.float32).encoder"

    def count_frames(self, samples: int) -> int:
        return self._window.speech_frames(samples)

    def collate(self, waves: Sequence[Wave]) -> Inputs:
        if self._options.window == "full":
            return {**self._window.pad(waves, self._window.full_frames), "window_frames": None}
        window_frames = [self._window.trimmed_frames(len(wave)) for wave in waves]
        return {**self._window.pad(waves, max(window_frames)), "window_frames": torch.tensor(window_frames)}


class _WhisperEncoderRunner(nn.Module):
    def __init__(self, features: LogMel) -> None:
        super().__init__()
        self.features = features

    def forward(self, encoder: nn.Module, inputs: Inputs) -> Tensor:
        features = self.features(inputs["waves"], inputs["speech_frames"])
        return run_encoder(encoder, features, inputs["window_frames"])


class CtcEncoderAdapter(EncoderAdapter):
    """The encoder of a CTC model, such as wav2vec2 or Parakeet, without its head."""

    def __init__(self, description: Description, options: SpeechLlmOptions) -> None:
        super().__init__(description, options)
        model = build_without_weights(ctc_models.AUTO_CLASS, self._config)
        self._collator = EncoderCollator(model, self._extractor)
        parts = ctc_models.find_parts(model)
        self.width = parts.head.weight.shape[1]  # the head's input is the encoder's output
        self._attribute = next(name for name, child in model.named_children() if child is parts.encoder)

    def build_encoder(self) -> nn.Module:
        model = build_for_training(ctc_models.AUTO_CLASS, self._config, self._options)
        ctc_models.freeze_untrained_parameters(model, train_feature_encoder=False)
        ctc_models.skip_block_padding(model)
        return ctc_models.find_parts(model).encoder

    def build_runner(self, augment: SpecAugmentSection) -> nn.Module:
        return _CtcEncoderRunner(EncoderRunner(self._config, self._extractor, self._collator.frame_seconds, augment))

    def read_weights(self, source: Source) -> Iterator[tuple[str, LazyTensor]]:
        return ctc_models.encoder_tensors(ctc_models.open_model(source, self._options.allow_pickle))

    def format_loading(self, arguments: str) -> str:
        arguments += f", dtype=torch.float32, vocab_size={self._config.vocab_size}"  # some configs have no such size
        return f"transformers.AutoModelForCTC.from_pretrained({arguments}).{self._attribute}"

    def count_frames(self, samples: int) -> int:
        return self._collator.count_frames(samples)

    def collate(self, waves: Sequence[Wave]) -> Inputs:
        return self._collator.collate(waves)


class _CtcEncoderRunner(nn.Module):
    def __init__(self, runner: EncoderRunner) -> None:
        super().__init__()
        self.runner = runner

    def forward(self, encoder: nn.Module, inputs: Inputs) -> Tensor:
        # `EncoderRunner` returns the output of `model`, which here is the encoder alone, without a CTC head.
        return self.runner(model=encoder, encoder=encoder, inputs=inputs)
