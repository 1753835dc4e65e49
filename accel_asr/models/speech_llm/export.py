"""Exports a speech LLM for transformers.

transformers has no class for an arbitrary pair of an encoder and a language model. So each is saved as a model of its
own, and the code on the model card joins them through the projector.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file

from accel_asr.models.pretrained.export import save_pretrained
from accel_asr.models.pretrained.lora import merge_adapters
from accel_asr.models.speech_llm.encoder_adapters import MARGIN_SECONDS, WhisperEncoderAdapter
from accel_asr.models.speech_llm.network import Network

if TYPE_CHECKING:
    from accel_asr.models.speech_llm.family import SpeechLlmFamily

# The length limit in the exported language model's generation settings. It is a rule of thumb, enough for about 40 s of
# ordinary speech. transformers' own default would cut a transcript much earlier.
_MAX_NEW_TOKENS = 400

_WHISPER_ENCODER_USAGE = """\
from transformers.models.whisper.modeling_whisper import WhisperEncoder

encoder = WhisperEncoder.from_pretrained(f"{folder}/encoder")
frame, margin = 2 * extractor.hop_length, settings["margin_seconds"] * extractor.sampling_rate
window = min(math.ceil((len(wave) + margin) / frame), encoder.config.max_source_positions)
encoder.config.max_source_positions = encoder.embed_positions.num_embeddings = window
features = extractor(wave, sampling_rate=extractor.sampling_rate, max_length=window * frame, return_tensors="pt")
speech = encoder(features.input_features)[0][0, : math.ceil(len(wave) / frame)]
"""

_CTC_ENCODER_USAGE = """\
encoder = transformers.AutoModel.from_pretrained(f"{folder}/encoder")
speech = encoder(**extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt"))[0][0]
"""

# The line ENCODER is replaced by one of the two snippets above.
_USAGE = """\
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


def write_hf(family: "SpeechLlmFamily", model: Network, folder: Path) -> str:
    """Writes the encoder, the projector, the language model and the prompt's tokens. Returns the model card's code."""
    merge_adapters(model)
    model.llm.generation_config = family.generation_config(max_new_tokens=_MAX_NEW_TOKENS)
    save_pretrained(folder / "encoder", model.encoder, family.descriptions["encoder"].extractor)
    save_pretrained(folder / "llm", model.llm, family.tokenizer)
    save_file(model.projector.state_dict(), folder / "projector.safetensors")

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
    return _USAGE.replace("ENCODER", encoder_usage)
