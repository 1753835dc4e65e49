"""Renders the self-contained HTML pages of `report` and `audit`, and encodes the audio that they embed."""

import base64
import io
import logging
from dataclasses import replace

import jinja2
import soundfile

from accel_asr import __version__
from accel_asr.data.audio import audio_io
from accel_asr.data.utterance import Utterance
from accel_asr.utils.text import printable

logger = logging.getLogger(__name__)

MAX_AUDIO_SECONDS = 60  # of a long utterance only the start is played, since all of it would make the page huge
_SAMPLE_RATE = 16_000


def render_page(template: str, **values: object) -> bytes:
    """Returns the page that a Jinja template in this folder makes of the values."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("accel_asr", "reporting"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_spell_out_control_characters,
    )
    page = environment.get_template(template).render(version=__version__, **values)
    return page.encode(errors="backslashreplace")  # a file name that is not UTF-8 would otherwise raise


def _spell_out_control_characters(value: object) -> object:
    """Filters every value that the template prints. Values that Jinja has marked as safe HTML pass unchanged."""
    return value if hasattr(value, "__html__") else printable(str(value))


def encode_mp3(utterance: Utterance, seconds: float) -> str:
    """Returns at most `MAX_AUDIO_SECONDS` of the utterance as an MP3 in base64, or "" if it cannot be read."""
    duration = min(seconds, MAX_AUDIO_SECONDS, utterance.duration or seconds)
    try:
        # An offset of None means the whole file, whatever the duration, so it is replaced by 0.
        waveform = audio_io.load(replace(utterance, offset=utterance.offset or 0.0, duration=duration), _SAMPLE_RATE)
    except audio_io.AudioError as error:
        logger.debug("The page has no audio for %s: %s", utterance.key, error)
        return ""
    mp3 = io.BytesIO()
    soundfile.write(mp3, waveform.clip(-1, 1), _SAMPLE_RATE, format="MP3")
    return base64.b64encode(mp3.getvalue()).decode()
