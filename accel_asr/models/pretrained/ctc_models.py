"""Loads the models of transformers' `AutoModelForCTC`, and finds their encoder and their head (output layer).

The `ctc` family fine-tunes such a model. A speech LLM can take its encoder. A description is all of a pretrained model
but its weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import Tensor

from accel_asr.errors import UserError
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.source import LoadedModel, Source

AUTO_CLASS = transformers.AutoModelForCTC

# The embedding that transformers' own SpecAugment puts into masked frames. This package never reads it.
_MASK_EMBEDDING = "masked_spec_embed"
# A model that was pretrained but never fine-tuned has no head.
_OPTIONAL_TENSORS = ("lm_head.", "ctc_head.", _MASK_EMBEDDING)


class CtcParts(NamedTuple):
    """The two children of a CTC model that have parameters."""

    encoder: Any
    head: Any


def complete_description(description: Description, source: Source, folder: Path) -> Description:
    """Returns the description with its feature extractor added. Raises `UserError` unless it is a CTC model."""
    config = description.config
    if type(config) not in transformers.MODEL_FOR_CTC_MAPPING:
        hint = ' Try model.family = "whisper".' if config.model_type == "whisper" else ""
        raise UserError(f"{source} is a {config.model_type} model, which AutoModelForCTC does not load.{hint}")
    _ensure_vocabulary_size(config)
    return replace(description, extractor=source.read_feature_extractor(folder))


def load_model(source: Source, allow_pickle: bool) -> LoadedModel:
    """Loads the pretrained model, whose files may lack the head."""
    config = source.read_config(source.folder())
    _ensure_vocabulary_size(config)
    return source.load_model(AUTO_CLASS, allow_pickle, _OPTIONAL_TENSORS, config)


def find_parts(model: Any) -> CtcParts:
    """Returns the model's encoder and head, whose attribute names differ from one architecture to the next."""
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    encoder = next(child for child in children if isinstance(child, transformers.PreTrainedModel))
    (head,) = (child for child in children if child is not encoder)
    return CtcParts(encoder, head)


def freeze_untrained_parameters(model: Any, train_feature_encoder: bool) -> None:
    """Freezes the parameters that no forward pass uses, since they would never get a gradient.

    Unless `train_feature_encoder` is set, it also freezes the convolutions over the samples, as is usual for wav2vec2.
    """
    if not train_feature_encoder and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    mask_embedding = getattr(find_parts(model).encoder, _MASK_EMBEDDING, None)
    if mask_embedding is not None:
        mask_embedding.requires_grad_(False)
    if model.config.model_type == "wav2vec2-conformer":
        model.base_model.encoder.pos_conv_embed.requires_grad_(False)  # transformers builds it but never calls it


def encoder_tensors(loaded: LoadedModel) -> Iterator[tuple[str, Tensor]]:
    """Yields the encoder's pretrained tensors, with the prefix "encoder".

    If the model's files lack the mask embedding, this sets it to zeros in `loaded.model`, and yields it with the rest.
    """
    encoder = find_parts(loaded.model).encoder
    missing_embeddings = {name for name in loaded.missing if name.endswith(_MASK_EMBEDDING)}
    if missing_embeddings:
        # A run need not store a frozen tensor if loading the hub's model gives the same values again. transformers
        # fills a missing tensor at random, so a LoRA run would have to store it. Zeros are the same on every load.
        encoder.masked_spec_embed.data.zero_()
    return LoadedModel(loaded.model, loaded.missing - missing_embeddings).pretrained_tensors({"encoder": encoder})


def _ensure_vocabulary_size(config: Any) -> None:
    """Sets a missing `config.vocab_size` to 1, so that transformers can build a head for a model such as w2v-BERT."""
    config.vocab_size = config.vocab_size or 1
