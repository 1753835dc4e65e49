"""The encoders of transformers' CTC models, which take samples (wav2vec2, HuBERT) or features (w2v-BERT, Parakeet)."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.sampling.batches import Inputs
from accel_asr.errors import UserError
from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment
from accel_asr.models.pretrained.family import tensors_of
from accel_asr.models.pretrained.source import Source

KIND = transformers.AutoModelForCTC
_MAY_LACK = ("lm_head.", "ctc_head.", "masked_spec_embed")  # a model that was only pretrained has no head

_LEAST_SECONDS = 0.1  # the convolutions fail on much less
_RAW = "input_values"


def _allow_a_head(config: Any) -> Any:
    config.vocab_size = config.vocab_size or 1  # w2v-BERT's is unset until it has one
    return config


def read_model(source: Source, allow_pickle: bool) -> tuple[Any, set[str]]:
    config = _allow_a_head(source.read(source.folder(), transformers.AutoConfig, "config.json"))
    return source.model(KIND, allow_pickle, _MAY_LACK, config)


def read_extractor(source: Source, folder: Path, config: Any) -> Any:
    if type(config) not in transformers.MODEL_FOR_CTC_MAPPING:
        hint = ' Try model.family = "whisper".' * (config.model_type == "whisper")
        raise UserError(f"{source} is a {config.model_type} model, which AutoModelForCTC does not load.{hint}")
    _allow_a_head(config)
    return source.read(folder, transformers.AutoFeatureExtractor, "preprocessor_config.json")


def parts_of(model: Any) -> dict[str, Any]:
    """The one child that is a model in itself, and the head beside it."""
    weighty = [child for child in model.children() if next(child.parameters(), None) is not None]
    encoder = next(child for child in weighty if isinstance(child, transformers.PreTrainedModel))
    (head,) = (child for child in weighty if child is not encoder)
    return {"encoder": encoder, "ctc": head}


def fix_unused(model: Any, train_feature_encoder: bool) -> None:
    if not train_feature_encoder and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    if (mask := getattr(parts_of(model)["encoder"], "masked_spec_embed", None)) is not None:
        mask.requires_grad_(False)  # only transformers' own masking reads it
    if model.config.model_type == "wav2vec2-conformer":
        model.base_model.encoder.pos_conv_embed.requires_grad_(False)  # it is built, and never called


def encoder_tensors(model: Any, absent: set[str]) -> Iterator[tuple[str, Tensor]]:
    encoder = parts_of(model)["encoder"]
    if unread := {name for name in absent if name.endswith("masked_spec_embed")}:
        encoder.masked_spec_embed.data.zero_()  # a random one would need a base folder of its own
    return tensors_of(model, absent - unread, {"encoder": encoder})


def ignores_padding(config: Any, extractor: Any) -> bool:
    """Group normalisation, and convolutions over time that are not masked, let padding change the result."""
    if getattr(config, "add_adapter", False) or not getattr(extractor, "return_attention_mask", False):
        return False
    if config.model_type in ("wav2vec2", "hubert", "wavlm"):
        return config.feat_extract_norm == "layer" and not getattr(config, "conv_pos_batch_norm", False)
    return config.model_type in ("wav2vec2-bert", "parakeet_ctc")


class Frames:
    """The model's inputs, made one utterance at a time so that no neighbour shows in them, and its output lengths."""

    def __init__(self, model: Any, extractor: Any) -> None:
        """`model` needs no weights."""
        self._extractor, self.sample_rate = extractor, extractor.sampling_rate
        self._least = round(_LEAST_SECONDS * self.sample_rate)
        lengths = getattr(model, "_get_feat_extract_output_lengths", None) or model._get_subsampling_output_length

        @functools.cache
        def measured(samples: int) -> int:
            noise = np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)
            return int(lengths(self._extract(noise)[1].sum()[None]))

        # The count rises by one at a fixed hop, so two of its steps tell it for any length.
        samples = range(self.sample_rate, 2 * self.sample_rate)
        self._first = measured(samples[0]) + 1
        self._at, after = (samples[bisect.bisect_left(samples, self._first + more, key=measured)] for more in (0, 1))
        self.hop = after - self._at

    def _extract(self, wave: Wave) -> tuple[Tensor, Tensor]:
        wave = np.pad(wave, (0, max(0, self._least - len(wave))))
        made = self._extractor([wave], sampling_rate=self.sample_rate, return_attention_mask=True, return_tensors="pt")
        return made[self._extractor.model_input_names[0]][0].float(), made["attention_mask"][0].long()

    def count(self, samples: int) -> int:
        return max(1, self._first + (max(samples, self._least) - self._at) // self.hop)

    def collate(self, waves: Sequence[Wave]) -> Inputs:
        values, masks = zip(*map(self._extract, waves), strict=True)
        return {
            "values": pad_sequence(list(values), batch_first=True),
            "mask": pad_sequence(list(masks), batch_first=True),
            "sizes": [len(one) for one in values],
            "frames": [self.count(len(wave)) for wave in waves],
        }


class Runner(nn.Module):
    """Calls a model on a micro-batch: with SpecAugment in training, and otherwise so that padding changes nothing."""

    def __init__(self, config: Any, extractor: Any, hop_seconds: float, augment: SpecAugmentSection) -> None:
        super().__init__()
        self.input_name, self.takes_mask = extractor.model_input_names[0], extractor.return_attention_mask
        self.ignores_padding, self.hop_seconds, self.augment = ignores_padding(config, extractor), hop_seconds, augment

    def forward(self, call: Callable[..., Any], encoder: Any, inputs: Inputs) -> Tensor:
        """`call` is the encoder, or a model around it. Returns the first of its outputs, (batch, frames, width)."""
        values, mask, sizes = inputs["values"], inputs["mask"], inputs["sizes"]
        if not self.training and not self.ignores_padding:
            rows = [self._call(call, values[[row], :size], mask[[row], :size])[0] for row, size in enumerate(sizes)]
            found = pad_sequence(rows, batch_first=True)
        elif not (self.training and self.augment.enabled):
            found = self._call(call, values, mask)
        elif self.input_name != _RAW:
            found = self._call(call, self._masked(values, mask, max(inputs["frames"])), mask)
        else:  # samples have no bands to mask, so the masks go where the transformer begins

            def mask_its_input(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
                return self._masked(arguments[0], mask, max(inputs["frames"])), *arguments[1:]

            with encoder.encoder.register_forward_pre_hook(mask_its_input):
                found = self._call(call, values, mask)
        return F.pad(found, (0, 0, 0, max(0, max(inputs["frames"]) - found.shape[1])))

    def _call(self, call: Callable[..., Any], values: Tensor, mask: Tensor) -> Tensor:
        return call(**{self.input_name: values}, attention_mask=mask if self.takes_mask else None)[0]

    def _masked(self, features: Tensor, mask: Tensor, output_frames: int) -> Tensor:
        frames = (mask.sum(1) / mask.shape[1] * features.shape[1]).ceil()
        per_10_ms = 0.01 * features.shape[1] / (output_frames * self.hop_seconds)
        settings = self.augment.model_copy(update={"time_width": round(self.augment.time_width * per_10_ms)})
        return spec_augment(features, frames, settings)
