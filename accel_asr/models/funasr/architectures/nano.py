"""Fun-ASR-Nano, in which a language model writes the transcript as its answer in a chat.

An audio encoder and an adaptor turn the speech into embeddings, which take the place of some tokens in the user's turn.
A *stack* is one frame of the encoder's input: several filter-bank frames that the front end has joined.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.family import Output
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr.architectures.base import Architecture
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.network import Network
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions
from accel_asr.models.pretrained import causal_lm, tokens
from accel_asr.models.transcript import Transcript

# In a manifest row's "messages", this marks where the audio goes in the user's turn. An example is
# "<|startofspeech|>!clip.wav<|endofspeech|>".
_SPEECH_PLACEHOLDER = re.compile(r"<\|startofspeech\|>.*?<\|endofspeech\|>", re.DOTALL)
_DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant."
_END_OF_TURN = "<|im_end|>"
_EMPTY_THINKING = "<think>\n\n</think>\n\n"  # tells Qwen3 to answer without reasoning first
_SILENCE_MARK = "/sil"  # the model writes this for silence

# With the config key `use_low_frame_rate`, the chat gets only one speech embedding for this many stacks. As in FunASR,
# the adaptor's first outputs are used and the rest are dropped. Those first outputs have attended to all of the speech.
_STACKS_PER_LOW_RATE_TOKEN = 8
_MAX_DECODED_TOKENS = 512  # FunASR's default limit in decoding
_MAX_TRANSCRIPT_TOKENS = 1024  # FunASR's default limit in training, which is a separate setting there
_NOT_SPEECH = -1  # marks a position of the chat that holds a text token, in `inputs["speech_indexes"]`


@dataclass
class _Chat:
    """The text around the speech in one utterance's chat."""

    system_prompt: str
    before_speech: str  # in the user's turn
    after_speech: str = ""
    answer_prefix: str = ""  # given text that starts the answer; it is part of the prompt, so it has no loss


def _read_chat(utterance: Utterance, default_prompt: str) -> _Chat:
    """Returns the chat from the manifest row's "messages" if it has them, or else from its "prompt" or the default."""
    chat = _Chat(_DEFAULT_SYSTEM_PROMPT, before_speech=str(utterance.extra.get("prompt") or default_prompt))
    messages = utterance.extra.get("messages")
    if not isinstance(messages, list):
        return chat
    for message in messages:
        if not isinstance(message, dict):
            continue
        role = str(message.get("role", "")).lower()
        content = str(message.get("content", ""))
        if role == "system":
            chat.system_prompt = content
        elif role == "user" and _SPEECH_PLACEHOLDER.search(content):
            chat.before_speech, chat.after_speech = _SPEECH_PLACEHOLDER.split(content, maxsplit=1)
        elif role == "assistant":
            chat.answer_prefix = str(message.get("prev_content") or "")
    return chat


class NanoNetwork(Network):
    """Computes the loss without FunASR's `forward`, which makes logits for the whole prompt and disables autocast."""

    def train(self, mode: bool = True) -> "NanoNetwork":
        """Sets the mode, but leaves the wholly frozen parts in evaluation mode, without dropout."""
        super().train(mode)
        model = self.funasr_model
        causal_lm.train_unfrozen_parts([model.audio_encoder, model.audio_adaptor, model.llm], mode)
        return self

    def embed_chat(self, encoded: Tensor, lengths: Tensor, inputs: Inputs) -> Tensor:
        """Returns the language model's input, (batch, positions, width): the chat's embeddings with the speech in it.

        `encoded` is the audio encoder's output. For each position, `inputs["speech_indexes"]` gives the output of the
        adaptor that goes there, or -1 to use the embedding of the token in `inputs["tokens"]`.
        """
        speech = self.funasr_model.audio_adaptor(encoded, lengths)[0]
        text = self.funasr_model.llm.get_input_embeddings()(inputs["tokens"])
        indexes = inputs["speech_indexes"][..., None]
        speech_by_position = speech.gather(1, indexes.clamp_min(0).expand(-1, -1, speech.shape[2]))
        return torch.where(indexes != _NOT_SPEECH, speech_by_position.to(text.dtype), text)

    def forward(self, waves: Tensor, frames: Tensor, **inputs: Any) -> Output:
        """Returns the summed cross-entropy of the transcripts' tokens. `inputs` is what `Nano.collate` returns."""
        features, stacks = self.frontend(waves, frames)
        encoded, lengths = self.funasr_model.encode(features, stacks)
        embedded = self.embed_chat(encoded, lengths, inputs)
        llm = self.funasr_model.llm
        return causal_lm.loss_at_places(llm, inputs["places"], inputs["targets"], inputs_embeds=embedded)


class Nano(Architecture):
    """Lays out each utterance as a chat in Qwen's format, and decodes with the language model's `generate`."""

    methods = ("greedy", "beam")
    lora_parts = ("llm", "audio_encoder")
    exclusive_job_keys = ("model.prompt",)
    encoder_key = "audio_encoder"

    def __init__(self, config: Config, tokenizer: Any, options: FunasrOptions, place: str) -> None:
        super().__init__(config, tokenizer, options, place)
        if config.get("tokenizer") != "HuggingfaceTokenizer" or _END_OF_TURN not in tokenizer.get_vocab():
            raise UserError(f"{place}: Nano needs a HuggingfaceTokenizer that has the token {_END_OF_TURN}.")
        self._end_id = tokenizer.convert_tokens_to_ids(_END_OF_TURN)
        self._adaptor_stride = config_utils.get(config, "audio_adaptor_conf.downsample_rate", 2)
        self._is_low_rate = config_utils.get(config, "audio_adaptor_conf.use_low_frame_rate", False)

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("acc",)

    def build_network(self, funasr_model: Any, frontend: Frontend) -> Network:
        if funasr_model.ctc_decoder is not None:  # FunASR takes timestamps from this CTC branch, and no loss trains it
            funasr_model.ctc_decoder.requires_grad_(False)
            funasr_model.ctc.requires_grad_(False)
        return NanoNetwork(funasr_model, frontend, self.metrics)

    def encode_transcript(self, utterance: Utterance) -> list[int]:
        """Returns the transcript's token ids. Text that looks like a special token is encoded as ordinary text."""
        return self.tokenizer.encode(utterance.target, split_special_tokens=True, verbose=False)

    def find_problem(self, utterance: Utterance, stacks: int) -> Problem | None:
        """Checks only the transcript's length. There is no CTC to align, and the tokenizer can write any text."""
        length = len(self.encode_transcript(utterance))
        if length > _MAX_TRANSCRIPT_TOKENS:
            return Problem(f"with a transcript of over {_MAX_TRANSCRIPT_TOKENS} tokens", f"{length} tokens")
        return None

    def _encode_prompt(self, utterance: Utterance) -> tuple[list[int], list[int]]:
        """Returns the token ids before the speech, and those between the speech and the transcript."""
        chat = _read_chat(utterance, self.options.prompt)
        before = f"<|im_start|>user\n{chat.before_speech}"
        if config_utils.get(self.config, "dataset_conf.sys_prompt", True):  # whether the chat has a system turn
            before = f"<|im_start|>system\n{chat.system_prompt}{_END_OF_TURN}\n{before}"
        after = f"{chat.after_speech}{_END_OF_TURN}\n<|im_start|>assistant\n"
        if not config_utils.get(self.config, "dataset_conf.do_think", True):
            after += _EMPTY_THINKING
        ids_after = self.tokenizer.encode(after)
        if chat.answer_prefix:
            ids_after += self.tokenizer.encode(chat.answer_prefix)
        return self.tokenizer.encode(before), ids_after

    def _count_speech_positions(self, stacks: int) -> int:
        """Returns how many positions of the chat the speech takes. Each needs an output of the adaptor to fill it."""
        wanted = math.ceil(stacks / _STACKS_PER_LOW_RATE_TOKEN) if self._is_low_rate else stacks
        adaptor_outputs = math.ceil(self.output_frames(stacks) / self._adaptor_stride)
        return min(wanted, adaptor_outputs)

    def collate(self, utterances: Sequence[Utterance], stacks: Sequence[int]) -> Inputs:
        """Returns the inputs for each row's chat, which is its prompt, with room for the speech, and then its label.

        With 2 tokens before the speech, 3 positions of speech and 2 tokens after it, a row of `speech_indexes` is
        [-1, -1, 0, 1, 2, -1, -1]. `targets` holds the tokens that have a loss, and `places` their indexes in the
        flattened batch.
        """
        token_rows = []
        target_rows = []
        speech_rows = []
        prompt_lengths = []
        for utterance, utterance_stacks in zip(utterances, stacks, strict=True):
            before, after = self._encode_prompt(utterance)
            label = self.encode_transcript(utterance)
            speech_length = self._count_speech_positions(utterance_stacks)
            prompt = before + [self._end_id] * speech_length + after  # any token will do where the speech goes
            row, targets = tokens.join_answer(prompt, label, self._end_id)
            token_rows.append(row)
            target_rows.append(targets)
            speech_rows.append(
                [_NOT_SPEECH] * len(before) + list(range(speech_length)) + [_NOT_SPEECH] * len(after + label)
            )
            prompt_lengths.append(len(prompt))
        scored = tokens.select_targets(target_rows)
        return {
            "tokens": tokens.pad_rows(token_rows, self._end_id),
            "speech_indexes": tokens.pad_rows(speech_rows, _NOT_SPEECH),
            **scored,
            # FunASR's loss for Nano is a mean over the tokens, although its `forward` returns the number of rows.
            "count": len(scored["targets"]),
            "prompt_lengths": prompt_lengths,
        }

    def decode(self, network: NanoNetwork, inputs: Inputs, settings: FunasrDecoding) -> Sequence[str | Transcript]:
        model = network.funasr_model
        encoded, lengths = self._encode_inputs(network, inputs)
        embedded = network.embed_chat(encoded, lengths, inputs)
        token_limits = [min(tokens.token_limit(seconds), _MAX_DECODED_TOKENS) for seconds in inputs["seconds"]]
        generation = GenerationConfig(
            eos_token_id=self._end_id,
            pad_token_id=self._end_id,
            max_new_tokens=max(token_limits),
            num_beams=settings.beam if settings.method == "beam" else 1,
        )
        generated = causal_lm.generate(model.llm, embedded, inputs["prompt_lengths"], generation)

        texts = []
        for row, limit in zip(generated, token_limits, strict=True):
            token_ids = tokens.trim_hypothesis(row, self._end_id, limit)
            text = self.tokenizer.decode(token_ids, skip_special_tokens=True)
            text = " ".join(text.replace(_SILENCE_MARK, " ").split())
            texts.append(tokens.mark_if_cut_off(text, row, self._end_id, limit))
        return texts
