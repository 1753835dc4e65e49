"""The language adapters of MMS. Each language has small layers of its own in every block, a head and a vocabulary.

They have nothing to do with LoRA's adapters. A run uses one of them, which then is a part of the model like any other.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.ctc.options import CtcOptions
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.languages import find_codes
from accel_asr.models.pretrained.source import Source
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.utils.text import format_list

# The keys in a description's metadata. A model without language adapters has neither.
LANGUAGE = "language"  # the model's code for the chosen language, such as "fra"
ADAPTER_FILE = "adapter_file"  # absent for the language whose adapter is in the model's own weights

_EXPORTED_LANGUAGE = "adapter_language"  # the key in an export's config.json, which has only that one adapter
_MAX_LISTED_CODES = 8


def read_vocabularies(source: Source, config: Any) -> dict[str, dict[str, int]]:
    """Returns the token ids of each language that has an adapter. It is empty for a model without such adapters."""
    if not getattr(config, "adapter_attn_dim", None):
        return {}
    path = source.folder() / "vocab.json"
    if not path.is_file():
        return {}
    with source.reading(path.name):
        entries = json.loads(path.read_bytes())
    return {code: tokens for code, tokens in entries.items() if isinstance(tokens, dict)}


def choose_adapter(
    description: Description, source: Source, options: CtcOptions, utterances: Sequence[Utterance]
) -> Description:
    """Returns the description with the run's language adapter recorded, if the model has such adapters.

    The language is `model.language`. Without that it is the rows', and else the model's own.
    """
    codes = read_vocabularies(source, description.config).keys()
    if not codes:
        exported_code = getattr(description.config, _EXPORTED_LANGUAGE, None)
        if exported_code is None:
            return description
        return replace(description, metadata={**description.metadata, LANGUAGE: exported_code})
    own_code = source.read_tokenizer(source.folder()).target_lang
    labelled = next((utterance for utterance in utterances if utterance.language), None)
    if options.language:
        code = _find_adapter(options.language, codes, "model.language")
    elif labelled is None or (options.vocabulary == "new" and not find_codes(str(labelled.language), codes)):
        code = own_code
    else:
        code = _find_adapter(str(labelled.language), codes, labelled.place)
    if code is None:
        raise UserError(f"{source} has an adapter for each of its languages. Choose one with model.language.")
    metadata = {**description.metadata, LANGUAGE: code}
    if code != own_code:
        metadata[ADAPTER_FILE] = f"adapter.{code}.safetensors"
    return replace(description, metadata=metadata)


def _find_adapter(language: str, codes: Collection[str], place: str) -> str:
    matches = find_codes(language, codes)
    if not matches:
        raise UserError(
            f'{place}: the model has no adapter for the language "{language}". To train a new language, set '
            'model.language to a related one, and model.vocabulary = "new".'
        )
    if len(matches) > 1:
        choices = format_list(matches, _MAX_LISTED_CODES)
        raise UserError(
            f'{place}: the model has several adapters for "{language}". Set model.language to one of {choices}.'
        )
    return matches[0]


def record_in_config(config: Any, description: Description) -> None:
    """Notes the adapter's language in the config, so that an export still knows it."""
    if LANGUAGE in description.metadata:
        setattr(config, _EXPORTED_LANGUAGE, description.metadata[LANGUAGE])


def check_requested_language(description: Description, requested: str | None) -> None:
    """Raises `UserError` if `model.language` asks for anything but the adapter that the model has."""
    code = description.metadata.get(LANGUAGE)
    if not requested:
        return
    if code is None:
        raise UserError("model.language has no effect: this CTC model has no language adapters. Remove it.")
    if not find_codes(requested, [code]):
        raise UserError(f'model.language is "{requested}", but this model was trained with the adapter for {code}.')


def check_row_languages(description: Description, utterances: Sequence[Utterance]) -> None:
    """Raises `UserError` for the first row that names another language than the adapter's."""
    code = description.metadata[LANGUAGE]
    first_rows = {utterance.language: utterance for utterance in reversed(utterances)}
    for language, utterance in first_rows.items():
        if language and not find_codes(language, [code]):
            raise UserError(
                f'{utterance.place}: the language is "{language}", but the model has the adapter for {code}. '
                "It takes one adapter at a time, which model.language chooses."
            )


def count_head_rows(description: Description, source: Source) -> int:
    """Returns the number of tokens that the pretrained head predicts, with the chosen adapter if there is one."""
    if ADAPTER_FILE not in description.metadata:
        return description.config.vocab_size
    file_name = description.metadata[ADAPTER_FILE]
    head = source.open_extra_weights(file_name).entries.get("lm_head.weight")
    if head is None:
        raise UserError(f"{source}: its {file_name} has no CTC head.")
    return head.shape[0]


def with_adapter(stored: StoredModel, description: Description, source: Source) -> StoredModel:
    """Returns the model with the chosen adapter's layers and head in place of those in its own weights."""
    if ADAPTER_FILE not in description.metadata:
        return stored
    file_name = description.metadata[ADAPTER_FILE]
    adapter = source.open_extra_weights(file_name).entries
    parameters = dict(stored.model.named_parameters())
    expected = {name for name in parameters if ".adapter_layer." in name or name.startswith("lm_head.")}
    if mismatched := sorted(expected ^ adapter.keys()):
        raise UserError(f"{source}: its {file_name} does not fit the model, in {format_list(mismatched)}.")
    replaced = {parameters[name]: tensor.to(parameters[name].dtype) for name, tensor in adapter.items()}
    return StoredModel(stored.model, stored.weights | replaced)
