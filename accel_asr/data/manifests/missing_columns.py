"""Writes the message for a manifest whose audio or transcript column is not recognized.

The message names every job key that the manifest needs, so that the user can set them all in one go.
"""

import json
import re
from collections.abc import Mapping

from accel_asr.data.file_search import find_other_root
from accel_asr.data.manifests.reading import Origin
from accel_asr.data.manifests.tree import AUDIO_SUFFIXES
from accel_asr.data.utterance import LABEL_HINT
from accel_asr.utils.text import format_list

# By field: "source" is the audio, and "target" is the transcript.
_MEANINGS = {"source": "audio", "target": "transcript"}
_JOB_KEYS = {"source": "data.audio_column", "target": "data.text_column"}
_LETTER = re.compile(r"[^\W\d_]")
_MAX_LISTED_COLUMNS = 15


def format_missing_columns(
    row: Mapping[str, object], known_columns: Mapping[str, str], origin: Origin, noun: str
) -> str:
    """Returns a message that says which columns are missing, which keys to set, and which columns there are.

    `row` is a sample row, from whose values the right settings are guessed. `known_columns` gives the column of each
    field that was recognized. `noun` is the format's word for a column, such as "field" in JSON.
    """
    chosen_columns = {"source": origin.options.audio_column, "target": origin.options.text_column}
    texts = {column: value.strip() for column, value in row.items() if isinstance(value, str)}
    audio_columns = [column for column, text in texts.items() if text.lower().endswith(AUDIO_SUFFIXES)]
    unused_columns = [
        column for column in texts if column not in audio_columns and column not in known_columns.values()
    ]
    text_columns = [column for column in unused_columns if _LETTER.search(texts[column])]
    guesses = {"source": audio_columns, "target": text_columns}

    causes = []
    settings = []
    for field, job_key in _JOB_KEYS.items():
        if field in known_columns or (field == "target" and not origin.options.needs_text):
            continue
        if chosen_columns[field]:
            causes.append(f'there is no {noun} "{chosen_columns[field]}"')
        else:
            causes.append(f"no {noun} is known as the {_MEANINGS[field]}'s")
        if len(guesses[field]) == 1:
            settings.append(f"{job_key} = {_quote(guesses[field][0])}")
        else:
            settings.append(job_key)

    # If the sample row's audio is under another folder than expected, the same message gives that setting too.
    audio_column = known_columns.get("source") or next(iter(audio_columns), "")
    audio_path = texts.get(audio_column)
    other_root = find_other_root(audio_path, origin.root, origin.manifest) if audio_path else None
    if other_root is not None:
        settings.append(f"data.audio_root = {_quote(str(other_root))}")

    all_columns = format_list(row, _MAX_LISTED_COLUMNS) or "(none)"
    message = f"{', and '.join(causes)}. Set {' and '.join(settings)}. The {noun}s are {all_columns}."
    if "target" not in known_columns and origin.options.needs_text and audio_column:
        message += f" {LABEL_HINT}"
    return message


def _quote(text: str) -> str:
    """Returns the text as a string literal that can be pasted into a job file."""
    return json.dumps(text, ensure_ascii=False)
