"""One message with every key of the job that a manifest needs before it can be read."""

import json
import re
from collections.abc import Mapping

from accel_asr.data.manifests.reading import Origin
from accel_asr.data.manifests.tree import AUDIO_SUFFIXES
from accel_asr.data.utterance import root_that_holds
from accel_asr.utils.text import format_list

_MEANINGS = {"source": "audio", "target": "transcript"}
_KEYS = {"source": "data.audio_column", "target": "data.text_column"}
_LETTER = re.compile(r"[^\W\d_]")


def needed_keys(row: Mapping[str, object], found: Mapping[str, str], origin: Origin, noun: str) -> str:
    """`found` has the names that are understood, by field. `noun` is what the format calls a name, such as "column"."""
    chosen = {"source": origin.options.columns.audio, "target": origin.options.columns.text}
    texts = {name: value.strip() for name, value in row.items() if isinstance(value, str)}
    audio_names = [name for name, value in texts.items() if value.lower().endswith(AUDIO_SUFFIXES)]
    unread = [name for name in texts if name not in audio_names and name not in found.values()]
    candidates = {"source": audio_names, "target": [name for name in unread if _LETTER.search(texts[name])]}

    causes, settings = [], []
    for field in (field for field in _KEYS if field not in found):
        if chosen[field]:
            causes.append(f'there is no {noun} "{chosen[field]}"')
        else:
            causes.append(f"no {noun} is known as the {_MEANINGS[field]}'s")
        is_clear = len(candidates[field]) == 1
        settings.append(f"{_KEYS[field]} = {_quoted(candidates[field][0])}" if is_clear else _KEYS[field])

    audio = texts.get(found.get("source") or next(iter(audio_names), ""))
    root = root_that_holds(audio, origin.root, origin.manifest) if audio else None
    if root is not None:
        settings.append(f"data.audio_root = {_quoted(str(root))}")
    return f"{', and '.join(causes)}. Set {' and '.join(settings)}. The {noun}s are {format_list(row, 15) or '(none)'}."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
