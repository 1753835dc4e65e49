"""Exports Whisper for sherpa-onnx. `sherpa_graphs.py` has the two graphs."""

import base64
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from accel_asr.errors import UserError
from accel_asr.models.components.features import FRAME_SAMPLES, HOP_SAMPLES, SAMPLE_RATE
from accel_asr.models.deployment import sherpa
from accel_asr.models.deployment.exporter import Deployment, RuntimeExporter
from accel_asr.models.deployment.onnx_graph import Graph, make_noise, write_graph
from accel_asr.models.pretrained.lora import load_merged
from accel_asr.models.weights.lazy import UnreadWeights
from accel_asr.models.whisper import sherpa_graphs
from accel_asr.models.whisper.network import Network
from accel_asr.models.whisper.vocabulary import Vocabulary

if TYPE_CHECKING:
    from accel_asr.models.whisper.family import WhisperFamily

_MAX_SECONDS = 29.5  # the runtime discards the rest
_STREAM_CODE = """\
stream.set_option("max_tokens_per_second", "50")  # the default of 6 cuts off short clips, and many languages
stream.set_option("max_context_tokens", "-1")
"""
_REMARKS = [f"sherpa-onnx reads only the first {_MAX_SECONDS} s of the audio. Cut longer audio at its pauses."]


def _require(family: "WhisperFamily") -> None:
    extractor = family.description.extractor
    features = (extractor.sampling_rate, extractor.hop_length, extractor.n_fft)
    if features != (SAMPLE_RATE, HOP_SAMPLES, FRAME_SAMPLES):
        raise UserError("sherpa-onnx computes the features of the published Whisper models, and this one has others.")
    sherpa.require_packages()


def _write(family: "WhisperFamily", network: Network, weights: UnreadWeights, folder: Path) -> Deployment:
    load_merged(network, weights)
    write_graph(_make_encoder(family, network), folder / "encoder.onnx")
    write_graph(_make_decoder(family, network), folder / "decoder.onnx")
    _write_tokens(family.vocabulary, folder)
    arguments = {"language": family.language or ""}  # an empty one is detected
    return sherpa.describe(folder, "from_whisper", arguments, _STREAM_CODE + sherpa.ALIGNING_CODE, _REMARKS)


def _make_encoder(family: "WhisperFamily", network: Network) -> Graph:
    window_features = family.window.full_samples // HOP_SAMPLES
    bins = family.description.config.num_mel_bins
    examples = [(make_noise(1, bins, frames),) for frames in (window_features // 2, window_features + 9)]
    module = sherpa_graphs.Encoder(network, window_features)
    return Graph(module, {"mel": (2,)}, ["n_layer_cross_k", "n_layer_cross_v"], examples, _make_metadata(family))


def _make_metadata(family: "WhisperFamily") -> dict[str, object]:
    config = family.description.config
    vocabulary = family.vocabulary
    metadata: dict[str, object] = {
        "model_type": "whisper",
        "n_mels": config.num_mel_bins,
        "n_text_layer": config.decoder_layers,
        "n_text_ctx": config.max_target_positions,
        "n_text_state": config.d_model,
        "n_vocab": config.vocab_size,
        "sot": vocabulary.start,
        "eot": vocabulary.end,
        "blank_id": vocabulary.tokenizer.encode(" ", add_special_tokens=False)[0],
        "no_timestamps": vocabulary.no_timestamps,
        "no_speech": vocabulary.no_speech,
        "is_multilingual": int(vocabulary.is_multilingual),
        "translate": 0,  # the runtime needs these two even for a model that has no tasks
        "transcribe": 0,
    }
    languages = vocabulary.language_tokens
    if vocabulary.is_multilingual:
        tasks = family.description.generation.task_to_id
        metadata |= {task: tasks[task] for task in ("translate", "transcribe") if task in tasks}
        metadata["all_language_codes"] = ",".join(languages)
        metadata["all_language_tokens"] = ",".join(map(str, languages.values()))
    metadata["sot_sequence"] = ",".join(map(str, vocabulary.prefix(next(iter(languages)), with_timestamps=True)))
    return metadata


def _make_decoder(family: "WhisperFamily", network: Network) -> Graph:
    config = family.description.config
    vocabulary = family.vocabulary
    suppressed = list(family.text_settings.suppressed.anywhere)
    if family.languages and vocabulary.is_multilingual:  # the runtime then detects only a language that was learnt
        suppressed += [token for code, token in vocabulary.language_tokens.items() if code not in family.languages]
    module = sherpa_graphs.Decoder(network, suppressed, family.text_settings.suppressed.at_start)

    heads = config.decoder_attention_heads
    caches = make_noise(2, config.decoder_layers, 1, config.max_target_positions, config.d_model)
    encoded = make_noise(2, config.decoder_layers, 1, heads, config.max_source_positions, config.d_model // heads)
    examples = [
        (torch.arange(length)[None], *caches, *encoded, torch.tensor([offset]))
        for length, offset in [(3, 2), (4, 0), (1, 5)]
    ]
    cache_names = ["in_n_layer_self_k_cache", "in_n_layer_self_v_cache", "n_layer_cross_k", "n_layer_cross_v"]
    inputs = {"tokens": (1,), **dict.fromkeys(cache_names, ()), "offset": ()}
    return Graph(module, inputs, ["logits", "out_n_layer_self_k_cache", "out_n_layer_self_v_cache"], examples)


def _write_tokens(vocabulary: Vocabulary, folder: Path) -> None:
    """Writes the bytes of each text token in base64. The runtime skips the special tokens, since they are missing."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    names = vocabulary.tokenizer.convert_ids_to_tokens(list(range(vocabulary.end)))
    symbols = (base64.b64encode(bytes(map(byte_of.__getitem__, name))).decode() for name in names)
    sherpa.write_symbols(folder, {token: symbol for token, symbol in enumerate(symbols) if symbol})


SHERPA_EXPORTER = RuntimeExporter(_write, _require, is_checked=True, max_seconds=_MAX_SECONDS)
