"""Fun-ASR-Nano: an encoder and an adaptor put the speech into a chat with a language model."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.family import Output
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr.architectures.base import Architecture, Network
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.options import FunasrDecoding
from accel_asr.models.pretrained import prompted, tokens

_SPEECH = re.compile(r"<\|startofspeech\|>.*?<\|endofspeech\|>", re.DOTALL)
_SYSTEM, _END = "You are a helpful assistant.", "<|im_end|>"
_NO_THOUGHTS = "<think>\n\n</think>\n\n"
_LOW_RATE = 8  # stacks per token. Only the adaptor's first outputs are used, and they attend to the others.
_MOST_TOKENS = 512


class NanoNetwork(Network):
    def train(self, mode: bool = True) -> "NanoNetwork":
        super().train(mode)
        prompted.train_what_learns([self.whole.audio_encoder, self.whole.audio_adaptor, self.whole.llm], mode)
        return self

    def embed(self, memory: Tensor, lengths: Tensor, inputs: Inputs) -> Tensor:
        """(batch, positions, width). `speech` holds each position's frame of the adaptor, or -1."""
        speech, text = (
            self.whole.audio_adaptor(memory, lengths)[0],
            self.whole.llm.get_input_embeddings()(inputs["tokens"]),
        )
        frames = inputs["speech"][..., None]
        placed = speech.gather(1, frames.clamp_min(0).expand(-1, -1, speech.shape[2]))
        return torch.where(frames >= 0, placed.to(text.dtype), text)

    def forward(self, waves: Tensor, frames: Tensor, *unused: Any, **inputs: Any) -> Output:
        """FunASR's own would make logits for the whole prompt, and turn off our autocast."""
        memory, lengths = self.whole.encode(*self.frontend(waves, frames))
        embedded = self.embed(memory, lengths, inputs)
        return prompted.transcript_loss(self.whole.llm, embedded, inputs["places"], inputs["targets"])


class Nano(Architecture):
    methods = ("greedy", "beam")
    adaptable = ("llm", "audio_encoder")
    own_options = ("model.prompt",)
    encoder_key = "audio_encoder"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.config.get("tokenizer") != "HuggingfaceTokenizer" or _END not in self.tokenizer.get_vocab():
            raise UserError(f"{self.place}: Nano needs a HuggingfaceTokenizer that has the token {_END}.")
        self.end = self.tokenizer.convert_tokens_to_ids(_END)
        self._stride = configs.get(self.config, "audio_adaptor_conf.downsample_rate", 2)
        self._is_low_rate = configs.get(self.config, "audio_adaptor_conf.use_low_frame_rate", False)

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("acc",)

    def network(self, whole: Any, frontend: Frontend) -> Network:
        if whole.ctc_decoder is not None:  # they give FunASR its timestamps, and no loss trains them
            whole.ctc_decoder.requires_grad_(False)
            whole.ctc.requires_grad_(False)
        return NanoNetwork(whole, frontend, self.metrics)

    def _prompt(self, utterance: Utterance) -> tuple[list[int], list[int]]:
        """The tokens before the speech, and after it."""
        system, before, after = _SYSTEM, str(utterance.extra.get("prompt") or self.options.prompt), ""
        messages, begun = utterance.extra.get("messages"), ""
        for turn in messages if isinstance(messages, list) else ():
            role, content = (str(turn.get(name, "")) if isinstance(turn, dict) else "" for name in ("role", "content"))
            if role.lower() == "system":
                system = content
            elif role.lower() == "user" and _SPEECH.search(content):
                before, after = _SPEECH.split(content, maxsplit=1)
            elif role.lower() == "assistant":
                begun = str(turn.get("prev_content") or "")
        start = f"<|im_start|>system\n{system}{_END}\n" * configs.get(self.config, "dataset_conf.sys_prompt", True)
        thoughts = _NO_THOUGHTS * (not configs.get(self.config, "dataset_conf.do_think", True))
        encode = self.tokenizer.encode
        ending = encode(f"{after}{_END}\n<|im_start|>assistant\n{thoughts}")
        return encode(f"{start}<|im_start|>user\n{before}"), [*ending, *(encode(begun) if begun else ())]

    def label(self, utterance: Utterance) -> list[int]:
        """A transcript that spells out a special token is text all the same."""
        return self.tokenizer.encode(utterance.target, split_special_tokens=True, verbose=False)

    def problem(self, utterance: Utterance, stacks: int) -> Problem | None:
        if (length := len(self.label(utterance))) > 2 * _MOST_TOKENS:
            return Problem(f"with a transcript of over {2 * _MOST_TOKENS} tokens", f"{length} tokens")
        return None

    def _speech_tokens(self, stacks: int) -> int:
        wanted = math.ceil(stacks / _LOW_RATE) if self._is_low_rate else stacks
        return min(wanted, math.ceil(self.output_frames(stacks) / self._stride))

    def collate(self, utterances: Sequence[Utterance], stacks: Sequence[int]) -> Inputs:
        rows, targets, speech, prompt_lengths = [], [], [], []
        for utterance, count in zip(utterances, map(self._speech_tokens, stacks), strict=True):
            (before, after), label = self._prompt(utterance), self.label(utterance)
            prompt = [*before, *[self.end] * count, *after]
            rows.append([*prompt, *label])
            targets.append([*[tokens.UNSCORED] * (len(prompt) - 1), *label, self.end])
            speech.append([*[-1] * len(before), *range(count), *[-1] * len(after + label)])
            prompt_lengths.append(len(prompt))
        scored = tokens.scored(targets)
        return {
            "tokens": tokens.padded(rows, self.end),
            "speech": tokens.padded(speech, -1),
            **scored,
            "count": len(scored["targets"]),  # its loss is a mean over tokens, though it reports the rows as its weight
            "prompt_lengths": prompt_lengths,
        }

    def decode(self, model: Any, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        memory, lengths = self.encoded(model.whole.encode, *model.frontend(inputs["waves"], inputs["frames"]))
        limits = [min(tokens.most_tokens(seconds), _MOST_TOKENS) for seconds in inputs["seconds"]]
        beams = settings.beam if settings.method == "beam" else 1
        search = GenerationConfig(
            eos_token_id=self.end, pad_token_id=self.end, max_new_tokens=max(limits), num_beams=beams
        )
        found = prompted.generate(
            model.whole.llm, model.embed(memory, lengths, inputs), inputs["prompt_lengths"], search
        )
        rows = [tokens.written(row, self.end, most) for row, most in zip(found, limits, strict=True)]
        texts = (self.tokenizer.decode(row, skip_special_tokens=True) for row in rows)
        return [" ".join(text.replace("/sil", " ").split()) for text in texts]  # its mark for silence
