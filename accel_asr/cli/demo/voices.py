"""Loads the two voices of the Piper text-to-speech system that speak the demo's sentences."""

from collections.abc import Callable

import numpy as np

from accel_asr.data.audio.audio_io import Wave
from accel_asr.errors import download_error, import_extra

# Takes a text and a factor on its duration, and returns the spoken samples with their sample rate.
Voice = Callable[[str, float], tuple[Wave, int]]

VOICE_REPOSITORY = "rhasspy/piper-voices"
VOICE_FILES = ("en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", "en/en_US/john/medium/en_US-john-medium.onnx")


def load_voices() -> list[Voice]:
    """Loads the demo's voices, and downloads them first if they are not cached."""
    import_extra("onnxruntime", "demo").set_seed(0)  # a voice draws noise, and each demo should get the same audio
    return [_load_voice(file) for file in VOICE_FILES]


def _load_voice(file: str) -> Voice:
    piper = import_extra("piper", "demo")
    hub = import_extra("huggingface_hub", "demo")
    try:
        model_path = hub.hf_hub_download(VOICE_REPOSITORY, file)
        config_path = hub.hf_hub_download(VOICE_REPOSITORY, f"{file}.json")
    except Exception as error:  # the errors of the hub's transports have no common base
        raise download_error(f"A voice of {VOICE_REPOSITORY}", error) from None
    voice = piper.PiperVoice.load(model_path, config_path)

    def speak(text: str, length_scale: float) -> tuple[Wave, int]:
        chunks = list(voice.synthesize(text, piper.SynthesisConfig(length_scale=length_scale)))
        return np.concatenate([chunk.audio_float_array for chunk in chunks]), chunks[0].sample_rate

    return speak
