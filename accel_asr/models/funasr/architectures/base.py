"""`Architecture`, the base class for what differs between FunASR's models: their labels, metrics and decoding.

A *stack* is one frame of the encoder's input: several filter-bank frames that the front end has joined.
In a FunASR config, a key such as `encoder` names a class, and `encoder_conf` holds that class's arguments.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.models.biasing.bias import load_bias
from accel_asr.models.biasing.spelling import TokenTexts
from accel_asr.models.components.ctc_search import Tokens, ctc_beam
from accel_asr.models.components.features import length_mask
from accel_asr.models.components.vocabulary import min_ctc_frames
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr import funasr_private
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.network import Network
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions
from accel_asr.models.funasr.tokens import read_token_texts
from accel_asr.models.pretrained.tokens import pad_rows
from accel_asr.models.transcript import Transcript
from accel_asr.utils.text import format_count, format_list

# For each `input_layer` of an encoder, the kernel size and the stride of its subsampling convolutions over time.
_SUBSAMPLING_CONVOLUTIONS = {
    "conv2d": [(3, 2), (3, 2)],
    "conv2dpad": [(3, 2), (3, 2)],  # it also pads its input, which is not counted, so it has a frame to spare
    "conv2d2": [(3, 2), (3, 1)],
    "conv2d6": [(3, 2), (5, 3)],
    "conv2d8": [(3, 2), (3, 2), (3, 2)],
}
_ENCODERS_THAT_MASK_PADDING = ("SANMEncoder", "SenseVoiceEncoderSmall")
CTC_BEAM = "ctc-beam"  # the method that searches only the CTC head of a model that also has a decoder

_DEFAULT_CTC_WEIGHT = 0.5  # FunASR's default for CTC's share of the loss
_MAX_QUOTED_CHARACTERS = 40


class Architecture(ABC):
    """Prepares the inputs of one type of FunASR model, and decodes with it. It holds no weights.

    The defaults suit a model whose `forward` takes features, labels and the lengths of both, and whose tokenizer is
    a CharTokenizer or a SentencepiecesTokenizer. `place` names the model in error messages.
    """

    methods: tuple[str, ...] = ("greedy",)  # the values of `decode.method`, best first
    biased_methods: tuple[str, ...] = ()  # those of them that follow hotwords and a language model
    lora_parts: ClassVar[tuple[str, ...]] = ("encoder", "decoder")  # the top-level modules that can take LoRA
    exclusive_job_keys: ClassVar[tuple[str, ...]] = ()  # the job keys that no other architecture reads
    encoder_key: ClassVar[str] = "encoder"  # the config key that names the encoder's class
    has_word_times: ClassVar[bool] = False  # whether `decode_with_words` gives words
    end_token_count = 1  # how many tokens the model's loss appends to each label

    def __init__(self, config: Config, tokenizer: Any, options: FunasrOptions, place: str) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.options = options
        self.ctc_weight = config_utils.get(config, "model_conf.ctc_weight", _DEFAULT_CTC_WEIGHT)

        encoder = config.get(self.encoder_key)
        self._convolutions: list[tuple[int, int]] = []
        if encoder != "SenseVoiceEncoderSmall":  # that encoder ignores `input_layer`, and never subsamples
            input_layer = config_utils.get(config, f"{self.encoder_key}_conf.input_layer") or "conv2d"
            self._convolutions = _SUBSAMPLING_CONVOLUTIONS.get(input_layer, [])  # other layers do not subsample
        # Whether a row's output is the same however much padding its batch gives it.
        self._ignores_padding = encoder in _ENCODERS_THAT_MASK_PADDING and not self._convolutions

    @classmethod
    def list_tags(cls, utterances: Iterable[Utterance], options: FunasrOptions) -> list[str]:
        """Returns the special tokens, such as `<|en|>`, that a new vocabulary needs for these utterances."""
        return []

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics that the network reports beside its loss."""
        if self.ctc_weight > 0:
            return ("acc", "attention_loss", "ctc_loss")
        return ("acc", "attention_loss")

    def notes(self) -> list[str]:
        """Returns lines for the summary that a run prints when it starts."""
        return []

    def export_config(self) -> dict[str, Any]:
        """Returns keys to add to an exported config, so that FunASR decodes as this class does."""
        return {}

    def build_network(self, funasr_model: Any, frontend: Frontend) -> Network:
        """Returns the module to train, around FunASR's newly built model."""
        return Network(funasr_model, frontend, self.metrics)

    def output_frames(self, stacks: int) -> int:
        """Returns the length of the encoder's output for that many stacks. It is 0 or less if they are too few."""
        frames = stacks
        for kernel, stride in self._convolutions:
            frames = (frames - kernel) // stride + 1
        return frames

    def min_stacks(self) -> int:
        """Returns the fewest stacks from which the encoder makes one frame."""
        stacks = 1
        while self.output_frames(stacks) <= 0:
            stacks += 1
        return stacks

    def encode_transcript(self, utterance: Utterance) -> list[int]:
        """Returns the utterance's label: the token ids of its transcript."""
        return self.tokenizer.encode(utterance.target)

    def find_problem(self, utterance: Utterance, stacks: int) -> Problem | None:
        """Returns why the model cannot train on an utterance of that many stacks, or None if it can."""
        label = self.encode_transcript(utterance)
        frames = max(self.output_frames(stacks), 0)
        needed_frames = max(min_ctc_frames(label), 1) if self.ctc_weight > 0 else 1
        if frames < needed_frames:
            detail = f"{format_count(frames, 'frame')}, needs {needed_frames}"
            return Problem("too short for the model to align the text (see frontend_conf.lfr_n)", detail)
        # Only a Paraformer can be without an end token. Its config key `predictor_bias` turns that token on.
        if not label and not self.end_token_count:
            return Problem("with an empty transcript, which needs model_conf.predictor_bias")

        sentencepiece = funasr_private.find_sentencepiece(self.tokenizer)
        unknown_id = self.tokenizer.unk_id if sentencepiece is None else sentencepiece.unk_id()
        if unknown_id in label and not self.options.allow_unknown:
            words = [word for word in utterance.target.split() if unknown_id in self.tokenizer.encode(word)]
            reason = "with text outside the vocabulary (model.allow_unknown = true trains on it as <unk>)"
            # `has_loss` says that validation can still compute the row's loss, with <unk> in the label.
            return Problem(reason, format_list(f'"{word[:_MAX_QUOTED_CHARACTERS]}"' for word in words), has_loss=True)
        return None

    def collate(self, utterances: Sequence[Utterance], stacks: Sequence[int]) -> Inputs:
        """Returns the network's inputs other than the audio. `stacks` has each utterance's length.

        They must include `count`, the number of tokens or utterances over which FunASR's loss is a mean.
        """
        return self._collate_labels([self.encode_transcript(utterance) for utterance in utterances])

    def _collate_labels(self, labels: Sequence[Sequence[int]]) -> Inputs:
        """Returns the padded labels under FunASR's name for them, `text`, with their `lengths` and `count`."""
        lengths = [len(label) for label in labels]
        # With this key, FunASR divides its loss by the number of tokens, and otherwise by the number of utterances.
        if config_utils.get(self.config, "model_conf.length_normalized_loss"):
            count = sum(lengths) + self.end_token_count * len(labels)
        else:
            count = len(labels)
        padding = config_utils.get(self.config, "model_conf.ignore_id", -1)
        return {"text": pad_rows(labels, padding).long(), "lengths": torch.tensor(lengths), "count": count}

    @abstractmethod
    def decode(self, network: Any, inputs: Inputs, settings: FunasrDecoding) -> Sequence[str | Transcript]:
        """Returns the transcript of each row of the batch."""

    def decode_with_words(self, network: Any, inputs: Inputs, settings: FunasrDecoding) -> Sequence[str | Transcript]:
        """Works like `decode`, and adds the words' times and confidences if the model can give them."""
        return self.decode(network, inputs, settings)

    def _offer_ctc_beam(self) -> None:
        """Adds that method to a model with a decoder, if it has a CTC head too."""
        if self.ctc_weight > 0:
            self.methods = (*self.methods, CTC_BEAM)
            self.biased_methods = (CTC_BEAM,)

    @functools.cached_property
    def token_texts(self) -> TokenTexts:
        return read_token_texts(self.tokenizer)

    def decode_with_ctc_beam(self, network: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        model = network.funasr_model
        encoded, lengths = self._encode_inputs(network, inputs)
        rows = self._search_ctc_beam(model.ctc.log_softmax(encoded), lengths.tolist(), settings)
        return [self._decode_tokens(token_ids, model) for token_ids in rows]

    def _search_ctc_beam(self, log_probs: Tensor, lengths: Sequence[int], settings: FunasrDecoding) -> list[Tokens]:
        return ctc_beam(log_probs, lengths, settings.beam, load_bias(settings, self.token_texts))

    def _encode_inputs(self, network: Network, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns what `_encode_for_decoding` does, for the waves of a micro-batch."""
        # `stacks` has each row's length in stacks, which are groups of filter-bank frames that the front end joins.
        features, stacks = network.frontend(inputs["waves"], inputs["frames"])
        return self._encode_for_decoding(network.funasr_model.encode, features, stacks)

    def _encode_for_decoding(
        self, encode: Callable[[Tensor, Tensor], Any], features: Tensor, stacks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the output of FunASR's `encode`, (batch, frames, width) and zero in the padding, and its lengths.

        Padding changes the output of most of FunASR's encoders. Those get one row at a time, so that a transcript
        does not depend on the other rows of its batch.
        """
        if self._ignores_padding:
            # Some encoders return a third value, which is not needed.
            output, lengths = encode(features, stacks)[:2]
            encoded = _last_layer(output)
        else:
            rows = []
            for row, length in enumerate(stacks.tolist()):
                # Indexing with a list keeps the batch dimension, so this is a batch of one row without padding.
                output = encode(features[[row], :length], stacks[[row]])[0]
                rows.append(_last_layer(output)[0])
            encoded = pad_sequence(rows, batch_first=True)
            lengths = stacks.new_tensor([len(row) for row in rows])
        return encoded * length_mask(lengths, encoded.shape[1])[..., None], lengths

    def _decode_tokens(self, token_ids: Iterable[int], funasr_model: Any) -> str:
        """Returns the text of the token ids, without blanks and sentence boundaries."""
        special_ids = (funasr_model.blank_id, funasr_model.sos, funasr_model.eos)
        text_ids = [token_id for token_id in token_ids if token_id not in special_ids]
        if funasr_private.find_sentencepiece(self.tokenizer) is not None:
            return self.tokenizer.decode(text_ids)
        return funasr_private.join_tokens(self.tokenizer.ids2tokens(text_ids))


def _last_layer(encoder_output: Tensor | tuple[Tensor, Any]) -> Tensor:
    """Returns the last layer's output. An encoder with intermediate CTC pairs it with the outputs of other layers."""
    return encoder_output[0] if isinstance(encoder_output, tuple) else encoder_output
