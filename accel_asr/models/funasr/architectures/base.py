"""What differs between FunASR's models: each has its labels, and a network around FunASR's own."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.models.components.features import length_mask
from accel_asr.models.components.vocabulary import ctc_frames
from accel_asr.models.family import Output
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions
from accel_asr.models.pretrained.tokens import padded
from accel_asr.utils.text import format_count, format_list

# For each `input_layer`, the kernel and the stride of its convolutions over time.
_CONVOLUTIONS = {
    "conv2d": [(3, 2), (3, 2)],
    "conv2dpad": [(3, 2), (3, 2)],
    "conv2d2": [(3, 2), (3, 1)],
    "conv2d6": [(3, 2), (5, 3)],
    "conv2d8": [(3, 2), (3, 2), (3, 2)],
}
_MASKS_PADDING = ("SANMEncoder", "SenseVoiceEncoderSmall")
_LOSSES = {"ctc_loss": "loss_ctc", "attention_loss": "loss_att", "predictor_loss": "loss_pre"}
_ACCURACIES = {"acc": "acc", "tag_acc": "acc_rich"}

METRICS = (*_ACCURACIES, *_LOSSES)


class Network(nn.Module):
    """Has the parts of FunASR's model as its own, so that every tensor has the name that it has there."""

    def __init__(self, whole: nn.Module, frontend: Frontend, metrics: Sequence[str]) -> None:
        super().__init__()
        self.frontend, self.metrics = frontend, metrics
        for name, part in whole.named_children():
            self.add_module(name, part)
        self.whole: Any
        vars(self)["whole"] = whole

    def train(self, mode: bool = True) -> "Network":
        self.whole.training = mode
        return super().train(mode)

    def forward(
        self, waves: Tensor, frames: Tensor, text: Tensor, lengths: Tensor, count: int, **unused: Any
    ) -> Output:
        """FunASR's loss is a mean over `count`."""
        loss, statistics, _ = self.whole(*self.frontend(waves, frames), text, lengths)
        theirs = {**_LOSSES, **_ACCURACIES}
        weights = {name: lengths.sum() + len(text) if name == "acc" else count for name in self.metrics}
        means = {name: statistics[theirs[name]].float().sum() for name in self.metrics}
        return Output(loss.float().sum() * count, {name: (means[name] * one, one) for name, one in weights.items()})


class Architecture:
    """By default: a model that takes `text` and `text_lengths`, and has a tokenizer of FunASR's."""

    methods: ClassVar[tuple[str, ...]] = ("greedy",)
    adaptable: ClassVar[tuple[str, ...]] = ("encoder", "decoder")  # the parts that can take adapters
    own_options: ClassVar[tuple[str, ...]] = ()  # job keys that no other architecture reads
    encoder_key: ClassVar[str] = "encoder"
    end_tokens = 1  # that the loss counts after each label

    def __init__(self, config: configs.Config, tokenizer: Any, options: FunasrOptions, place: str) -> None:
        self.config, self.tokenizer, self.options, self.place = config, tokenizer, options, place
        self.ctc_weight = configs.get(config, "model_conf.ctc_weight", 0.5)
        encoder, layer = config.get(self.encoder_key), configs.get(config, f"{self.encoder_key}_conf.input_layer")
        self._convolutions = [] if encoder == "SenseVoiceEncoderSmall" else _CONVOLUTIONS.get(layer or "conv2d", [])
        self.ignores_padding = encoder in _MASKS_PADDING and not self._convolutions
        self.least_stacks = next(stacks for stacks in itertools.count(1) if self.output_frames(stacks) > 0)

    @classmethod
    def tags(cls, utterances: Iterable[Utterance], options: FunasrOptions) -> list[str]:
        """What a new vocabulary needs beside the text."""
        return []

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("acc", "attention_loss") + ("ctc_loss",) * (self.ctc_weight > 0)

    def notes(self) -> list[str]:
        return []

    def decoding_config(self) -> dict[str, Any]:
        """Keys of an export's config, with which FunASR decodes as we do."""
        return {}

    def network(self, whole: Any, frontend: Frontend) -> Network:
        return Network(whole, frontend, self.metrics)

    def output_frames(self, stacks: int) -> int:
        for kernel, stride in self._convolutions:
            stacks = (stacks - kernel) // stride + 1
        return stacks

    def label(self, utterance: Utterance) -> list[int]:
        return self.tokenizer.encode(utterance.target)

    def problem(self, utterance: Utterance, stacks: int) -> Problem | None:
        label, frames = self.label(utterance), max(self.output_frames(stacks), 0)
        needed = ctc_frames(label)
        if frames < (needed := max(needed * (self.ctc_weight > 0), 1)):
            detail = f"{format_count(frames, 'frame')}, needs {needed}"
            return Problem("too short for the model to align the text (see frontend_conf.lfr_n)", detail)
        if not label and not self.end_tokens:
            return Problem("with an empty transcript, which needs model_conf.predictor_bias")
        unknown = self.tokenizer.sp.unk_id() if hasattr(self.tokenizer, "sp") else self.tokenizer.unk_id
        if unknown in label and not self.options.allow_unknown:
            words = (word for word in utterance.target.split() if unknown in self.tokenizer.encode(word))
            reason = "with text outside the vocabulary (model.allow_unknown = true trains on it as <unk>)"
            return Problem(reason, format_list(f'"{word[:40]}"' for word in words), has_loss=True)
        return None

    def collate(self, utterances: Sequence[Utterance], stacks: Sequence[int]) -> Inputs:
        return self._batch([self.label(one) for one in utterances])

    def _batch(self, labels: Sequence[Sequence[int]]) -> Inputs:
        lengths, is_by_token = list(map(len, labels)), configs.get(self.config, "model_conf.length_normalized_loss")
        return {
            "text": padded(labels, configs.get(self.config, "model_conf.ignore_id", -1)).long(),
            "lengths": torch.tensor(lengths),
            "count": sum(lengths) + self.end_tokens * len(labels) if is_by_token else len(labels),
        }

    def decode(self, model: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        raise NotImplementedError

    def encoded(self, encode: Any, features: Tensor, stacks: Tensor) -> tuple[Tensor, Tensor]:
        """Each row as if it were alone, and zero past its end."""
        if self.ignores_padding:
            found, lengths = encode(features, stacks)[:2]
        else:
            rows = [encode(features[[row], :size], stacks[[row]])[0] for row, size in enumerate(stacks.tolist())]
            rows = [(one[0] if isinstance(one, tuple) else one)[0] for one in rows]  # without intermediate layers
            found, lengths = pad_sequence(rows, batch_first=True), stacks.new_tensor(list(map(len, rows)))
        found = found[0] if isinstance(found, tuple) else found
        return found * length_mask(lengths, found.shape[1])[..., None], lengths

    def text(self, tokens: Iterable[int], model: Any) -> str:
        from funasr.utils.postprocess_utils import sentence_postprocess

        kept = [one for one in tokens if one not in (model.blank_id, model.sos, model.eos)]
        if hasattr(self.tokenizer, "sp"):
            return self.tokenizer.decode(kept)
        return sentence_postprocess(self.tokenizer.ids2tokens(kept))[0]
