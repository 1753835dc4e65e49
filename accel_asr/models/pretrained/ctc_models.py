"""Loads the models of transformers' `AutoModelForCTC`, and finds their encoder and their head (output layer).

The `ctc` family fine-tunes such a model. A speech LLM can take its encoder. A description is all of a pretrained model
but its weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.source import Source
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.models.weights.lazy import LazyTensor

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
        raise source.wrong_family_error(config.model_type, "one that AutoModelForCTC loads")
    _ensure_vocabulary_size(config)
    return replace(description, extractor=source.read_feature_extractor(folder))


def has_head(config: Any) -> bool:
    """Returns whether the model was fine-tuned for CTC, and so names a class such as "Wav2Vec2ForCTC"."""
    return any("ForCTC" in name for name in config.architectures or ())


def open_model(source: Source, allow_pickle: bool) -> StoredModel:
    """Opens the pretrained model, whose files may lack the head."""
    config = source.read_config(source.folder())
    _ensure_vocabulary_size(config)
    return StoredModel.open(source, AUTO_CLASS, allow_pickle, _OPTIONAL_TENSORS, config)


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


def skip_block_padding(model: Any) -> None:
    """Keeps Granite Speech 5 from padding a short micro-batch to a whole attention block. The result is the same.

    Its attention works within blocks of 128 frames, which are 10 s in most of its layers.
    """
    if model.config.model_type == "granite_speech5_ctc":
        for layer in model.encoder.layers:
            layer.self_attn.register_forward_pre_hook(_fit_block_to_input, with_kwargs=True)


def _fit_block_to_input(attention: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    frames = min(keywords["hidden_states"].shape[1], attention.config.context_size)
    attention.context_size = frames
    distances = keywords["position_embeddings"][:frames, :frames]  # between each two frames of a block
    return arguments, {**keywords, "position_embeddings": distances}


def encoder_tensors(stored: StoredModel) -> Iterator[tuple[str, LazyTensor]]:
    """Yields the encoder's pretrained tensors, with the prefix "encoder"."""
    encoder = find_parts(stored.model).encoder
    yield from stored.pretrained_tensors({"encoder": encoder})
    # A run need not store a frozen tensor if loading the hub's model gives the same values again. So a mask embedding
    # that the files lack is not random, but zero.
    mask_embedding = getattr(encoder, _MASK_EMBEDDING, None)
    if mask_embedding is not None and mask_embedding not in stored.weights:
        yield f"encoder.{_MASK_EMBEDDING}", LazyTensor.of(torch.zeros(mask_embedding.shape))


def _ensure_vocabulary_size(config: Any) -> None:
    """Sets a missing `config.vocab_size` to 1, so that transformers can build a head for a model such as w2v-BERT."""
    config.vocab_size = config.vocab_size or 1
