"""For transformers: the weights with LoRA merged, the feature extractor, the tokenizer and the generation settings."""

import copy
import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from accel_asr.models.ctc.family import CtcFamily
from accel_asr.models.pretrained.lora import merge_adapters
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.speech_llm.encoder_adapters import MARGIN_SECONDS, WhisperEncoderAdapter
from accel_asr.models.speech_llm.family import SpeechLlmFamily
from accel_asr.models.whisper.family import WhisperFamily

_PIPELINE = """\
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", model=folder)
text = recognise(wave)["text"]
"""

_WHISPER_ENCODER = """\
from transformers.models.whisper.modeling_whisper import WhisperEncoder

encoder = WhisperEncoder.from_pretrained(f"{folder}/encoder")
frame, margin = 2 * extractor.hop_length, settings["margin_seconds"] * extractor.sampling_rate
window = min(math.ceil((len(wave) + margin) / frame), encoder.config.max_source_positions)
encoder.config.max_source_positions = encoder.embed_positions.num_embeddings = window
features = extractor(wave, sampling_rate=extractor.sampling_rate, max_length=window * frame, return_tensors="pt")
speech = encoder(features.input_features)[0][0, : math.ceil(len(wave) / frame)]
"""

_OTHER_ENCODER = """\
encoder = transformers.AutoModel.from_pretrained(f"{folder}/encoder")
speech = encoder(**extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt"))[0][0]
"""

_SPEECH_LLM = """\
import json, math, pathlib, safetensors.torch, torch, transformers
from torch.nn import functional as F

settings = json.loads(pathlib.Path(folder, "speech_llm.json").read_text())
extractor = transformers.AutoFeatureExtractor.from_pretrained(f"{folder}/encoder")
ENCODER
weights, stack = safetensors.torch.load_file(f"{folder}/projector.safetensors"), settings["stack"]
speech = F.pad(speech, (0, 0, 0, -len(speech) % stack)).reshape(-1, stack * speech.shape[1])
speech = F.gelu(F.linear(speech, weights["hidden.weight"], weights["hidden.bias"]))
speech = F.linear(speech, weights["output.weight"], weights["output.bias"])

llm = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/llm")
before, after = (llm.get_input_embeddings()(torch.tensor(settings[side]).long()) for side in ("before", "after"))
tokens = llm.generate(inputs_embeds=torch.cat([before, speech, after])[None])
text = transformers.AutoTokenizer.from_pretrained(f"{folder}/llm").decode(tokens[0], skip_special_tokens=True)
"""


def _save(folder: Path, *things: Any) -> None:
    with transformers_silenced():
        for thing in things:
            thing.save_pretrained(folder)


def write_whisper(family: WhisperFamily, model: Any, folder: Path) -> str:
    merge_adapters(model)
    generation = model.whole.generation_config = copy.deepcopy(family.generation)
    if family.labels.multilingual:
        generation.task, generation.language = "transcribe", family.language
    for name in ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids"):  # older models keep them here too
        vars(model.whole.config).pop(name, None)
    _save(folder, model.whole, family.extractor, family.described["pretrained"].tokenizer)
    timed = ", return_timestamps=True" * family.is_timed
    return _PIPELINE.replace("(wave)", f'(wave{timed}, generate_kwargs={{"num_beams": 1}})')


def write_ctc(family: CtcFamily, model: Any, folder: Path) -> str:
    merge_adapters(model)
    _save(folder, model.whole, family.extractor, family.vocabulary.tokenizer)
    return _PIPELINE


def write_speech_llm(family: SpeechLlmFamily, model: Any, folder: Path) -> str:
    """transformers has no class for an encoder and an LM of the user's choice, so each is a model of its own."""
    merge_adapters(model)
    model.llm.generation_config = family.generation(max_new_tokens=400)
    _save(folder / "encoder", model.encoder, family.described["encoder"].extractor)
    _save(folder / "llm", model.llm, family.tokenizer)
    save_file(model.projector.state_dict(), folder / "projector.safetensors")
    settings: dict[str, Any] = {"stack": family.options.stack, "before": family.before, "after": family.after}
    if is_whisper := isinstance(family.listener, WhisperEncoderAdapter):
        settings["margin_seconds"] = family.least_seconds or MARGIN_SECONDS
    (folder / "speech_llm.json").write_text(json.dumps(settings))
    return _SPEECH_LLM.replace("ENCODER", _WHISPER_ENCODER if is_whisper else _OTHER_ENCODER)
