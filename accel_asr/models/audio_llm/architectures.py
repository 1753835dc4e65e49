"""What differs between the published audio LLMs. A further one needs a class here, and its type in `registry.py`.

The speech goes into the prompt as embeddings, which are called speech tokens here.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from accel_asr.models.components.features import length_mask
from accel_asr.models.pretrained.description import Description


class Architecture(ABC):
    """One kind of audio LLM. It holds no weights."""

    parts: ClassVar[Mapping[str, str]]  # maps the name of each part to the path of its module in transformers' model
    frame_seconds: ClassVar[float] = 0.01  # the time from one frame of features to the next
    has_frames_last: ClassVar[bool] = False  # whether its extractor gives (width, frames), and not (frames, width)
    ignores_padding: ClassVar[bool] = True  # whether a row's speech tokens are the same however much it is padded
    end_of_answer: ClassVar[str | None] = None  # the token that ends an answer, if not the tokenizer's end of text
    # Some models start their answer by naming the language. This is the text before and after that name.
    language_tag: ClassVar[tuple[str, str] | None] = None

    def __init__(self, description: Description) -> None:
        self.config = description.config
        self.extractor = description.extractor

    @abstractmethod
    def conversation(self, prompt: str | None, audio_token: str) -> list[dict[str, Any]]:
        """Returns the turns that ask for a transcript, for the chat template. `prompt` is `model.prompt`."""

    @abstractmethod
    def count_speech_tokens(self, samples: int) -> int:
        """Returns how many speech tokens the model makes of a wave of that many samples."""

    @abstractmethod
    def encode(self, hf_model: Any, features: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
        """Returns the speech tokens of all rows, one row after another, as (tokens, width).

        `features` is (batch, frames, width), `mask` marks its frames, and `counts` has each row's number of tokens.
        """


class Qwen3Asr(Architecture):
    parts: ClassVar[Mapping[str, str]] = {
        "encoder": "model.audio_tower",
        "projector": "model.multi_modal_projector",
        "llm": "model.language_model",
        "head": "lm_head",
    }
    has_frames_last = True
    end_of_answer = "<|im_end|>"
    language_tag = ("language ", "<asr_text>")
    _FRAMES_PER_TOKEN = 8

    def conversation(self, prompt: str | None, audio_token: str) -> list[dict[str, Any]]:
        context = [{"role": "system", "content": [{"type": "text", "text": prompt}]}] if prompt else []
        return [*context, {"role": "user", "content": [{"type": "audio", "audio": ""}]}]

    def count_speech_tokens(self, samples: int) -> int:
        frames = max(samples, getattr(self.extractor, "min_length", 0)) // self.extractor.hop_length
        chunk_frames = 2 * self.config.audio_config.n_window  # the convolutions run on each such chunk alone
        chunks, rest = divmod(frames, chunk_frames)
        return chunks * math.ceil(chunk_frames / self._FRAMES_PER_TOKEN) + math.ceil(rest / self._FRAMES_PER_TOKEN)

    def encode(self, hf_model: Any, features: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
        return hf_model.get_audio_features(features.transpose(1, 2).contiguous(), mask).pooler_output


class GraniteSpeech(Architecture):
    parts: ClassVar[Mapping[str, str]] = {
        "encoder": "model.encoder",
        "projector": "model.projector",
        "llm": "model.language_model",
        "head": "lm_head",
    }
    frame_seconds = 0.02
    ignores_padding = False  # its encoder takes no mask
    _INSTRUCTION = "can you transcribe the speech into a written format?"  # the one on its model card

    def conversation(self, prompt: str | None, audio_token: str) -> list[dict[str, Any]]:
        return [{"role": "user", "content": audio_token + (self._INSTRUCTION if prompt is None else prompt)}]

    def count_speech_tokens(self, samples: int) -> int:
        frames = (samples // self.extractor.hop_length + 1) // 2
        windows = math.ceil(frames / self.config.window_size)  # the projector turns each into a few tokens
        return windows * (self.config.window_size // self.config.downsample_rate)

    def encode(self, hf_model: Any, features: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
        speech = hf_model.get_audio_features(features).pooler_output
        return speech[length_mask(counts, speech.shape[1])]


# By the config's `model_type`.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "qwen3_asr": Qwen3Asr,
    "granite_speech": GraniteSpeech,
    "granite_speech_plus": GraniteSpeech,
}
