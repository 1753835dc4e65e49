"""Finds the lengths of many utterances: from their files' headers, or from the manifest if spot checks confirm it."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from accel_asr.data.audio import audio_io
from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.containers.common import TOLERANCE_SECONDS
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils.parallel import chunk_ranges

logger = logging.getLogger(__name__)

MAX_AUDIO_SECONDS = 24 * 3600
# The reason that is given for leaving out a longer utterance. It follows a count: "3 with audio of over 24 hours".
TOO_LONG = "with audio of over 24 hours"

_THREADS = 8  # network disks are slow to open files
_MIN_ROWS_PER_THREAD = 50
_ROWS_PER_SPOT_CHECK = 500  # the first row with a "duration" is measured, and then one in every 500

_FileSizes = dict[tuple[Path, str], int]  # by an utterance's root and source


def measure_or_fault(utterance: Utterance, limit: bool = True, with_fingerprint: bool = False) -> AudioInfo | Fault:
    """Measures an utterance like `audio_io.measure`, but returns the `Fault` of a bad file instead of raising.

    With `limit`, audio that is longer than `MAX_AUDIO_SECONDS` is a fault too. Callers turn that off for a whole
    recording that is going to be cut into segments, as in transcription.
    """
    try:
        info = audio_io.measure(utterance, with_fingerprint)
    except audio_io.AudioError as error:
        return error.fault
    if limit and info.seconds > MAX_AUDIO_SECONDS:
        return utterance.fault(f"lasts {info.seconds / 3600:,.1f} hours. Split it into segments.", TOO_LONG)
    return info


def has_wrong_duration(utterance: Utterance, seconds: float) -> bool:
    """Returns whether the manifest gives the utterance a "duration" that differs from the measured `seconds`."""
    return utterance.duration is not None and abs(utterance.duration - seconds) > TOLERANCE_SECONDS


def find_lengths(
    utterances: Sequence[Utterance], trust: bool, limit: bool = True, with_fingerprints: bool = False
) -> list[AudioInfo | Fault]:
    """Returns the length or the fault of each utterance, in order.

    With `trust`, the manifest's "duration" is believed: an utterance that has one is not opened, and gets no
    fingerprint (the hash of its audio). A few durations are checked against their files first. If one is wrong, none is
    believed, and every file is measured. With `limit`, audio that is longer than `MAX_AUDIO_SECONDS` is a fault.
    """
    uses_durations = trust and _passes_spot_checks(utterances)

    def find_chunk_lengths(rows: range) -> list[AudioInfo | Fault]:
        file_sizes: _FileSizes = {}
        lengths = []
        for row in rows:
            utterance = utterances[row]
            # A duration above the maximum is not believed, so only a measured length can make a row too long.
            if uses_durations and utterance.duration and utterance.duration <= MAX_AUDIO_SECONDS:
                lengths.append(_take_declared_length(utterance, utterance.duration, file_sizes))
            else:
                lengths.append(measure_or_fault(utterance, limit, with_fingerprints))
        return lengths

    rows_per_thread = max(len(utterances) // _THREADS, _MIN_ROWS_PER_THREAD)
    with ThreadPoolExecutor(_THREADS) as pool:
        chunks = pool.map(find_chunk_lengths, chunk_ranges(len(utterances), rows_per_thread))
        return [length for chunk in chunks for length in chunk]


def _passes_spot_checks(utterances: Sequence[Utterance]) -> bool:
    """Measures a few of the utterances that have a "duration", and returns whether those durations are all right."""
    with_duration = [utterance for utterance in utterances if utterance.duration]
    for utterance in with_duration[::_ROWS_PER_SPOT_CHECK]:
        length = measure_or_fault(utterance)
        if isinstance(length, Fault) or has_wrong_duration(utterance, length.seconds):
            logger.debug("%s failed a spot check, so %d utterances are measured.", utterance.place, len(utterances))
            return False
    return True


def _take_declared_length(utterance: Utterance, seconds: float, file_sizes: _FileSizes) -> AudioInfo | Fault:
    """Returns `seconds` as the utterance's length, with its size in bytes, or a fault if its file is missing.

    `file_sizes` is a cache that this function fills, because many utterances may share one recording or shard.
    """
    if utterance.is_command:  # a shell command writes the audio, so there is no file to look at
        return AudioInfo(seconds)
    file_key = (utterance.root, utterance.source)
    file_size = file_sizes.get(file_key)
    if file_size is None:
        try:
            file_size = os.stat(os.path.join(*file_key)).st_size  # noqa: PTH116, PTH118 - pathlib is slow
        except OSError:
            return audio_io.make_missing_error(utterance).fault
        file_sizes[file_key] = file_size
    if utterance.span is None:
        return AudioInfo(seconds, size=file_size)
    _, member_size = utterance.span  # the audio is a range of bytes in a shard, such as a tar file
    return AudioInfo(seconds, size=member_size)
