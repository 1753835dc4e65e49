"""Reads a pretrained Whisper's config, feature extractor, tokenizer and generation settings, and checks them."""

import logging
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from accel_asr.errors import UserError
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.source import Source
from accel_asr.models.pretrained.transformers_private import mark_as_customised

logger = logging.getLogger(__name__)

# An English-only model's tokenizer lists the language tokens too. So if its settings do not say that the model is
# English-only, just the size of its vocabulary shows it.
_ENGLISH_ONLY_VOCABULARY_SIZE = 51_864


def read_description(source: Source) -> Description:
    """Returns all of the model but its weights. Raises `UserError` if it is not a usable Whisper."""
    folder = source.folder()
    description = Description.read_config(source, folder)
    config = description.config
    if config.model_type != "whisper":
        raise source.wrong_family_error(config.model_type, "a Whisper")
    extractor = source.read_feature_extractor(folder)
    tokenizer = source.read_tokenizer(folder)
    if extractor.feature_size != config.num_mel_bins:
        raise UserError(
            f"{source} takes {config.num_mel_bins} mel bins, "
            f"but its preprocessor_config.json makes {extractor.feature_size}."
        )
    with source.reading("generation settings and special tokens"):
        if (folder / "generation_config.json").exists():
            generation = GenerationConfig.from_pretrained(folder)
        else:
            logger.debug("%s has no generation_config.json, so its config.json is used.", source.name)
            generation = GenerationConfig.from_model_config(config)
        _complete_generation_config(generation, config, tokenizer)
    return replace(description, extractor=extractor, tokenizer=tokenizer, generation=generation)


def _complete_generation_config(generation: Any, config: Any, tokenizer: Any) -> None:
    """Sets the special tokens in the generation settings from the tokenizer.

    transformers and CTranslate2 rely on these settings, but older and home-made models lack some of them.
    """
    token_ids = tokenizer.get_vocab()
    language_tokens = [f"<|{code}|>" for code in LANGUAGES]
    language_ids = {token: token_ids[token] for token in language_tokens if token in token_ids}
    if getattr(generation, "is_multilingual", None) is None:
        generation.is_multilingual = bool(language_ids) and config.vocab_size != _ENGLISH_ONLY_VOCABULARY_SIZE
    if generation.is_multilingual:
        generation.lang_to_id = language_ids
        generation.task_to_id = {task: token_ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
    generation.decoder_start_token_id = token_ids["<|startoftranscript|>"]
    generation.no_timestamps_token_id = token_ids["<|notimestamps|>"]
    generation.eos_token_id = generation.pad_token_id = generation.bos_token_id = token_ids["<|endoftext|>"]
    generation.max_length = config.max_target_positions
    generation.forced_decoder_ids = None  # it would overrule the language that the caller asks for
    mark_as_customised(generation)  # or transformers would drop the language settings when it loads them again
