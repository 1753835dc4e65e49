"""Fine-tuning a published audio LLM: an encoder, a projector and a language model that were trained together.

`PromptedFamily` has the data, the loss and the decoding. This file puts the speech into the prompt, where the model's
audio token is repeated once for each embedding of speech.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.audio_llm.architectures import ARCHITECTURES, Architecture
from accel_asr.models.audio_llm.network import Network
from accel_asr.models.audio_llm.options import AudioLlmOptions
from accel_asr.models.components.features import length_mask
from accel_asr.models.family import Family
from accel_asr.models.key_rules import Rule
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.languages import english_name, english_names
from accel_asr.models.pretrained.tokens import count_seconds_that_fit
from accel_asr.models.prompted.family import Prompt, PromptedFamily
from accel_asr.models.suggestions import CommentedKeys, InitContext, suggest_fine_tuning, suggest_max_seconds

_UNKNOWN_LANGUAGE = "None"  # what Qwen3-ASR's own fine-tuning puts into the tag of a row that names no language


class AudioLlmFamily(PromptedFamily):
    """Fine-tunes Qwen3-ASR or Granite Speech. With LoRA, the projector is still trained whole."""

    Options = AudioLlmOptions
    model_types = ARCHITECTURES.keys()
    adaptable_parts = ("llm", "encoder")
    full_lr = 2e-5
    lora_lr = 2e-4
    decoding_options = ("language", "prompt")
    options: AudioLlmOptions

    # ---- The job's keys

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        return suggest_max_seconds(context) | suggest_fine_tuning(context, "model.pretrained", str(context.pretrained))

    def source_key_rules(self, is_fitted: bool) -> Iterator[Rule]:
        yield from super().source_key_rules(is_fitted)
        if is_fitted:
            yield Rule("model.language", not self.architecture.language_tag, "since this model's prompt names none")

    # ---- The model

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.description.config.model_type](self.description)

    @property
    def parts(self) -> Mapping[str, str]:
        return self.architecture.parts

    @property
    def default_lora_parts(self) -> list[str]:
        return super().default_lora_parts[:1]  # the language model, unless `model.freeze` covers it

    def read_description(self, key: str) -> Description:
        description = super().read_description(key)
        if hasattr(description.config, "thinker_config"):
            raise UserError(
                f"{self.source(key)} is in the layout of the qwen-asr package. "
                'Give its version for transformers, whose id ends in "-hf".'
            )
        return description

    def wrap(self, hf_model: Any) -> Network:
        return Network(hf_model, self.architecture, self.augment)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """Returns the members of each list of layers, since transformers does not mark those of Granite's encoder."""
        return Family.blocks(self, model)

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        self._audio_token: int = self.description.config.audio_token_id
        audio_text = self.tokenizer.convert_ids_to_tokens(self._audio_token)
        conversation = self.architecture.conversation(self.prompt_setting("prompt"), audio_text)
        self._request = self.tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        tokens = self.tokenizer.encode(self._request, add_special_tokens=False)
        if tokens.count(self._audio_token) != 1:
            raise UserError(f"The prompt should hold the audio token {audio_text} once, but it is {self._request!r}.")
        speech_tokens_per_second = self.architecture.count_speech_tokens(self.sample_rate)
        self.most_seconds = count_seconds_that_fit(self.max_positions - len(tokens), speech_tokens_per_second)

    # ---- Prompts

    @property
    def end_token(self) -> int:
        text = self.architecture.end_of_answer
        return self.tokenizer.convert_tokens_to_ids(text) if text else super().end_token

    @property
    def tag_end(self) -> str:
        return self.architecture.language_tag[1] if self.architecture.language_tag else ""

    def find_language_codes(self) -> Collection[str]:
        return list(english_names()) if self.architecture.language_tag else []

    def write_prompt(self, utterance: Utterance | None) -> Prompt:
        if self.architecture.language_tag is None:
            return Prompt(self._request)
        before, after = self.architecture.language_tag
        code = self.spoken_language(utterance)
        name = english_name(code) if code else _UNKNOWN_LANGUAGE
        return Prompt(self._request, tag=before + name + after, is_tag_known=code is not None)

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.architecture.language_tag and not self.languages:
            notes.append("no language is given, so the model unlearns to name one; model.language gives it")
        return notes

    def encode_prompt(self, text: str, samples: int) -> list[int]:
        tokens = super().encode_prompt(text, samples)
        place = tokens.index(self._audio_token)
        tokens[place : place + 1] = [self._audio_token] * self.architecture.count_speech_tokens(samples)
        return tokens

    # ---- Micro-batches

    def extract_features(self, wave: Wave) -> tuple[Tensor, Tensor]:
        features, mask = super().extract_features(wave)
        return (features.T if self.architecture.has_frames_last else features), mask

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        inputs = super().collate(utterances, waves)
        tokens = inputs["tokens"]
        is_prompt = length_mask(torch.tensor(inputs["decoding_starts"]), tokens.shape[1])
        return {**inputs, "is_speech": is_prompt & (tokens == self._audio_token)}
