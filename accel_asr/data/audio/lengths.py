"""The lengths of utterances: measured from their headers, or taken from the manifest once spot checks agree."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from accel_asr.data.audio import audio_io
from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils.parallel import chunk_ranges

MAX_AUDIO_SECONDS = 24 * 3600
TOO_LONG = "with audio of over 24 hours"

_THREADS = 8  # network disks are slow to open files
_SPOT_CHECK_EVERY = 500


def measured(utterance: Utterance, limit: bool = True, with_fingerprint: bool = False) -> AudioInfo | Fault:
    try:
        length = audio_io.measure(utterance, with_fingerprint)
    except audio_io.AudioError as error:
        return error.fault
    if limit and length.seconds > MAX_AUDIO_SECONDS:
        return utterance.fault(f"lasts {length.seconds / 3600:,.1f} hours. Split it into segments.", TOO_LONG)
    return length


def is_misdeclared(utterance: Utterance, seconds: float) -> bool:
    return utterance.duration is not None and abs(utterance.duration - seconds) > audio_io.TOLERANCE_SECONDS


def lengths_of(
    utterances: Sequence[Utterance], trust: bool, limit: bool = True, with_fingerprints: bool = False
) -> list[AudioInfo | Fault]:
    """One wrong "duration" among the spot checks ends the trust in all of these."""
    declared = [one for one in utterances if one.duration] if trust else []
    trust = trust and all(
        isinstance(found := measured(one), AudioInfo) and not is_misdeclared(one, found.seconds)
        for one in declared[::_SPOT_CHECK_EVERY]
    )

    def length(one: Utterance, sizes: dict[tuple[object, str], int]) -> AudioInfo | Fault:
        if not (trust and one.duration and one.duration <= MAX_AUDIO_SECONDS):
            return measured(one, limit, with_fingerprints)
        if one.is_command:
            return AudioInfo(one.duration)
        if (size := sizes.get((one.root, one.source))) is None:
            try:
                size = os.stat(os.path.join(one.root, one.source)).st_size  # noqa: PTH116, PTH118 - pathlib is slow
            except OSError:
                return audio_io.missing(one).fault
            sizes[one.root, one.source] = size
        return AudioInfo(one.duration, 0, 0, one.span[1] if one.span else size)

    def share(rows: range) -> list[AudioInfo | Fault]:
        sizes: dict[tuple[object, str], int] = {}
        return [length(utterances[row], sizes) for row in rows]

    with ThreadPoolExecutor(_THREADS) as pool:
        shares = pool.map(share, chunk_ranges(len(utterances), max(len(utterances) // _THREADS, 50)))
        return [one for some in shares for one in some]
