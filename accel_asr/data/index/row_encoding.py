"""Turns utterances and faults into the JSON that an index stores, and back.

An index is the parsed form of a manifest on disk. A fault describes a line of the manifest that gave no usable
utterance. Both are stored as JSON lists, so the order of the fields is part of the index format. Text is encoded with
"surrogatepass", because a file name that is not valid UTF-8 reaches Python as lone surrogates.
"""

import json
from pathlib import Path

from accel_asr.data.utterance import Fault, Utterance

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str)
_DECODER = json.JSONDecoder()


def encode_row(utterance: Utterance) -> bytes:
    """Returns the utterance as JSON, without its manifest and its root folder, which many rows share."""
    fields = [
        utterance.key,
        utterance.source,
        utterance.target,
        utterance.offset,
        utterance.duration,
        utterance.channel,
        utterance.language,
        utterance.speaker,
        utterance.extra,
        utterance.line,
        utterance.span,
        utterance.is_command,
        utterance.has_own_key,
    ]
    return _ENCODER.encode(fields).encode(errors="surrogatepass")


def decode_row(content: bytes, manifest: Path, root: Path, allow_pipes: bool) -> Utterance:
    """Returns the utterance that `encode_row` encoded.

    A source may be a shell command that writes the audio, as in Kaldi's wav.scp. It is treated as one only with
    `allow_pipes`. The stored `is_command` alone is not trusted, since the index may have come with someone else's run.
    """
    fields, _ = _DECODER.raw_decode(content.decode(errors="surrogatepass"))
    key, source, target, offset, duration, channel, language, speaker, extra, line, span, is_command, has_own_key = (
        fields
    )
    # The arguments are positional because this runs for every row of every epoch, and keywords are slower.
    return Utterance(
        key,
        source,
        target,
        root,
        offset,
        duration,
        channel,
        language,
        speaker,
        extra,
        manifest,
        line,
        None if span is None else tuple(span),
        is_command and allow_pipes,
        has_own_key,
    )


def encode_fault(fault: Fault, utterance: Utterance | None = None) -> bytes:
    """Returns the fault as one line of JSON.

    If the fault lies in the audio, pass the `utterance`, so that a later launch can test whether the file was fixed.
    """
    stored_utterance = None
    if utterance is not None:
        stored_utterance = [encode_row(utterance).decode(errors="surrogatepass"), str(utterance.root)]
    return json.dumps([str(fault.file), fault.line, fault.message, fault.kind, stored_utterance]).encode() + b"\n"


def decode_fault(content: bytes, allow_pipes: bool) -> tuple[Fault, Utterance | None]:
    """Returns the fault and the utterance that `encode_fault` encoded."""
    file_name, line, message, kind, stored_utterance = json.loads(content)
    manifest = Path(file_name)
    fault = Fault(manifest, line, message, kind)
    if stored_utterance is None:
        return fault, None
    row_json, root = stored_utterance
    return fault, decode_row(row_json.encode(errors="surrogatepass"), manifest, Path(root), allow_pipes)
