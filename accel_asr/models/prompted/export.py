"""Exports a prompted model as a folder that transformers loads, or its LoRA adapter for peft."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from accel_asr.models.pretrained import adapter_export
from accel_asr.models.pretrained.export import MAX_NEW_TOKENS, format_loading, save_model, save_pretrained
from accel_asr.models.pretrained.lora import merge_adapters
from accel_asr.models.pretrained.source import Source
from accel_asr.models.prompted.network import PromptedNetwork
from accel_asr.models.weights.lazy import UnreadWeights

if TYPE_CHECKING:
    from accel_asr.models.prompted.family import PromptedFamily

_PROMPT_FILE = "accel-asr-prompt.json"  # transformers has no place for the language that a model was tuned on

_USAGE = """\
processor = transformers.AutoProcessor.from_pretrained(folder)

prompt = {prompt!r}
inputs = processor(text=prompt, audio=wave, add_special_tokens=False, return_tensors="pt")
tokens = model.generate(**inputs)[0, inputs["{tokens_input}"].shape[1] :]
text = processor.tokenizer.decode(tokens, skip_special_tokens=True){tag_removal}
"""


def write_hf(family: "PromptedFamily", model: PromptedNetwork, weights: UnreadWeights, folder: Path) -> str:
    """Writes the weights with LoRA merged, and what the model's processor is made of. Returns the card's code."""
    model.hf_model.generation_config = family.generation_config(max_new_tokens=MAX_NEW_TOKENS)
    save_model(folder, model.hf_model, merge_adapters(model, weights))
    save_pretrained(folder, family.description.extractor, family.tokenizer)
    settings = {name: family.prompt_setting(name) for name in family.decoding_options}
    (folder / _PROMPT_FILE).write_text(json.dumps(settings))
    return format_loading(family.auto_class) + _format_usage(family)


def write_peft(family: "PromptedFamily", model: PromptedNetwork, weights: UnreadWeights, folder: Path) -> str:
    """Writes the adapter, any part that was trained whole, and the small files. Returns the model card's code."""
    adapter_export.require_lora(family)
    changed = adapter_export.find_changed_tensors(family, model, weights)
    adapter_export.write_adapter(family, "pretrained", model.hf_model, weights, changed, folder)
    generation = family.generation_config(max_new_tokens=MAX_NEW_TOKENS)
    save_pretrained(folder, family.description.extractor, family.tokenizer, generation)
    return adapter_export.format_loading(family.auto_class) + adapter_export.GENERATION_LOADING + _format_usage(family)


def read_prompt_settings(source: Source, names: Collection[str]) -> dict[str, object]:
    """Returns the named settings that an export's prompt was made with. Any other model has none."""
    path = source.folder() / _PROMPT_FILE
    if not path.is_file():
        return {}
    with source.reading(_PROMPT_FILE):
        settings = TypeAdapter(dict[str, str | bool | None]).validate_json(path.read_bytes())
    return {name: value for name, value in settings.items() if name in names}


def _format_usage(family: "PromptedFamily") -> str:
    """Returns the code that transcribes with `model`, and prompts it as training did."""
    return _USAGE.format(
        prompt=family.write_prompt(None).for_decoding,
        tokens_input="decoder_input_ids" if family.description.config.is_encoder_decoder else "input_ids",
        tag_removal=f".split({family.tag_end!r}, 1)[-1]" if family.tag_end else "",
    )
