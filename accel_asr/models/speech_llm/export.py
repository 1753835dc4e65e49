"""Exports a speech LLM for transformers, or with its language model's adapter for peft.

transformers has no class for an arbitrary pair of an encoder and a language model. So each is saved as a model of its
own, and the code on the model card joins them through the projector.
"""

import json
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

import transformers

from accel_asr.errors import UserError
from accel_asr.models.pretrained import adapter_export
from accel_asr.models.pretrained.export import MAX_NEW_TOKENS, save_model, save_pretrained
from accel_asr.models.pretrained.lora import merge_adapters
from accel_asr.models.speech_llm.encoder_adapters import MARGIN_SECONDS, WhisperEncoderAdapter
from accel_asr.models.speech_llm.network import Network
from accel_asr.models.weights.lazy import UnreadWeights
from accel_asr.models.weights.streaming import write_tensors
from accel_asr.models.weights.tensors import stored_tensors

if TYPE_CHECKING:
    from accel_asr.models.speech_llm.family import SpeechLlmFamily

_EXPORTED_WHISPER_ENCODER = """\
from transformers.models.whisper.modeling_whisper import WhisperEncoder

encoder = WhisperEncoder.from_pretrained(f"{folder}/encoder")
"""
_EXPORTED_CTC_ENCODER = 'encoder = transformers.AutoModel.from_pretrained(f"{folder}/encoder")\n'
_EXPORTED_LLM = 'model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/llm")\n'

_WHISPER_ENCODER_USAGE = """\
frame, margin = 2 * extractor.hop_length, settings["margin_seconds"] * extractor.sampling_rate
window = min(math.ceil((len(wave) + margin) / frame), encoder.config.max_source_positions)
encoder.config.max_source_positions = encoder.embed_positions.num_embeddings = window
features = extractor(wave, sampling_rate=extractor.sampling_rate, max_length=window * frame, return_tensors="pt")
speech = encoder(features.input_features)[0][0, : math.ceil(len(wave) / frame)]
"""

_CTC_ENCODER_USAGE = """\
speech = encoder(**extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt"))[0][0]
"""

# `$encoder` and `$llm` are replaced by snippets such as those above.
_USAGE = """\
import json, math, pathlib, safetensors.torch, torch, transformers
from torch.nn import functional as F

settings = json.loads(pathlib.Path(folder, "speech_llm.json").read_text())
extractor = transformers.AutoFeatureExtractor.from_pretrained(f"{folder}/encoder")
$encoder
weights, stack = safetensors.torch.load_file(f"{folder}/projector.safetensors"), settings["stack"]
speech = F.pad(speech, (0, 0, 0, -len(speech) % stack)).reshape(-1, stack * speech.shape[1])
speech = F.gelu(F.linear(speech, weights["hidden.weight"], weights["hidden.bias"]))
speech = F.linear(speech, weights["output.weight"], weights["output.bias"])

$llm
before, after = (model.get_input_embeddings()(torch.tensor(settings[side]).long()) for side in ("before", "after"))
tokens = model.generate(inputs_embeds=torch.cat([before, speech, after])[None])
text = transformers.AutoTokenizer.from_pretrained(f"{folder}/llm").decode(tokens[0], skip_special_tokens=True)
"""


def write_hf(family: "SpeechLlmFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the encoder, the projector, the language model and the prompt's tokens. Returns the model card's code."""
    model.llm.generation_config = family.generation_config(max_new_tokens=MAX_NEW_TOKENS)
    save_model(folder / "llm", model.llm, merge_adapters(model.llm, weights))
    load_encoder = _export_encoder(family, model, weights, folder)
    return _write_projector_and_settings(family, model, weights, folder, load_encoder, _EXPORTED_LLM)


def write_peft(family: "SpeechLlmFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the language model's adapter in place of that model. The encoder is written only if it was trained."""
    adapter_export.require_lora(family)
    if "llm" not in family.lora_parts:
        raise UserError("The language model has no adapter, since model.lora.parts leaves it out. Use --format hf.")
    changed = adapter_export.find_changed_tensors(family, model, weights)
    adapter_export.write_adapter(family, "llm", model.llm, weights, changed, folder)
    save_pretrained(folder / "llm", family.generation_config(max_new_tokens=MAX_NEW_TOKENS))
    load_llm = adapter_export.format_loading(transformers.AutoModelForCausalLM)
    load_llm += 'model.generation_config = transformers.GenerationConfig.from_pretrained(f"{folder}/llm")\n'

    if "encoder" in family.lora_parts or not changed.isdisjoint(stored_tensors(model.encoder).values()):
        load_encoder = _export_encoder(family, model, weights, folder)
    else:
        name, revision = adapter_export.locate_base(family, "encoder")
        load_encoder = f"encoder = {family.encoder_adapter.format_loading(f'{name!r}, revision={revision!r}')}\n"
    return _write_projector_and_settings(family, model, weights, folder, load_encoder, load_llm)


def _export_encoder(family: "SpeechLlmFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the encoder, and returns the code that loads it."""
    save_model(folder / "encoder", model.encoder, merge_adapters(model.encoder, weights))
    is_whisper = isinstance(family.encoder_adapter, WhisperEncoderAdapter)
    return _EXPORTED_WHISPER_ENCODER if is_whisper else _EXPORTED_CTC_ENCODER


def _write_projector_and_settings(
    family: "SpeechLlmFamily", model: Network, weights: UnreadWeights, folder: Path, load_encoder: str, load_llm: str
) -> str:
    """Writes what both formats have. Returns the model card's code, given the code that loads the two models."""
    save_pretrained(folder / "encoder", family.descriptions["encoder"].extractor)
    save_pretrained(folder / "llm", family.tokenizer)
    projector = {name: weights[tensor] for name, tensor in stored_tensors(model.projector).items()}
    write_tensors(folder / "projector.safetensors", projector)

    settings: dict[str, Any] = {
        "stack": family.options.stack,  # how many encoder frames the projector turns into one embedding
        "before": family.prompt.before,  # the prompt's token ids before and after the speech
        "after": family.prompt.after,
    }
    encoder_usage = _CTC_ENCODER_USAGE
    if isinstance(family.encoder_adapter, WhisperEncoderAdapter):
        # The card's code must pad the wave as training did. It appends this much silence, but stops at Whisper's 30 s.
        # If training padded every wave to 30 s, `least_seconds` is 30, so the card's code does so too. Otherwise
        # `least_seconds` is 0, and the wave gets the short margin that it had in training.
        settings["margin_seconds"] = family.least_seconds or MARGIN_SECONDS
        encoder_usage = _WHISPER_ENCODER_USAGE
    (folder / "speech_llm.json").write_text(json.dumps(settings))
    return Template(_USAGE).substitute(encoder=load_encoder + encoder_usage, llm=load_llm.rstrip())
