"""Whisper for CTranslate2, and so for faster-whisper."""

import shutil
from pathlib import Path
from typing import Any

from accel_asr.errors import import_extra
from accel_asr.models.pretrained import export as hf
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.whisper.family import WhisperFamily

# Without the first, faster-whisper downloads another model's tokenizer. Without the second, it makes 80 mel bins.
_BESIDE = ["tokenizer.json", "preprocessor_config.json"]

_USAGE = """\
from faster_whisper import WhisperModel

# With suppress_tokens left out, faster-whisper would keep the model from writing brackets, quotes and the like.
segments, _ = WhisperModel(folder).transcribe(
    wave, language={language!r}{untimed}, suppress_tokens={suppressed}
)
text = "".join(segment.text for segment in segments)
"""
_PLAIN_USAGE = """\
from faster_whisper import WhisperModel

segments, _ = WhisperModel(folder).transcribe(wave, language={language!r}{untimed})
text = "".join(segment.text for segment in segments)
"""


def write(family: WhisperFamily, model: Any, folder: Path) -> str:
    converters = import_extra("ctranslate2.converters", "ctranslate2")
    source, converted = folder / "hf", folder / "converted"
    hf.write_whisper(family, model, source)
    with transformers_silenced():
        converters.TransformersConverter(str(source)).convert(str(converted))
    # The converter's own `copy_files` copies modes too, which some mounts refuse.
    for path in [*converted.iterdir(), *(source / name for name in _BESIDE)]:
        path.rename(folder / path.name)
    converted.rmdir()
    shutil.rmtree(source)
    suppressed = family.generation.suppress_tokens
    is_as_it_was = set(suppressed) == set(family.described["pretrained"].generation.suppress_tokens or ())
    untimed = "" if family.is_timed else ", without_timestamps=True"
    if not family.is_timed and family.labels.end not in family.generation.begin_suppress_tokens:
        untimed += ", suppress_blank=False"  # or it could not end at once where there is no speech
    usage = _PLAIN_USAGE if is_as_it_was else _USAGE
    return usage.format(language=family.language, suppressed=suppressed, untimed=untimed)
