"""`Corpus`, a list of utterances with their lengths, and the digest by which a checkpoint recognises its data."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.lengths import find_lengths
from accel_asr.data.index.rows import Rows
from accel_asr.data.utterance import DataError, Utterance

_MAX_SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class Corpus:
    """Utterances with their lengths. Iterating gives pairs of an utterance and its seconds.

    `utterances` is usually a `Rows`, which reads each utterance from disk when it is asked for. Going through all of a
    large corpus is therefore slow; `sample` is enough to build a vocabulary.
    """

    utterances: Sequence[Utterance]
    seconds: NDArray[np.float64]  # the length of each utterance's audio

    @classmethod
    def of(cls, rows: Rows) -> "Corpus":
        """Returns the corpus of rows from indexes (parsed manifests on disk), which already hold the lengths."""
        return cls(rows, rows.column("seconds"))

    @classmethod
    def measured(cls, utterances: Sequence[Utterance]) -> "Corpus":
        """Returns the corpus of utterances that have no index, with the lengths that their audio files have.

        Raises `DataError` for the first file that cannot be read. Unlike indexing, it accepts audio of over 24 hours.
        """
        seconds = []
        for measurement in find_lengths(utterances, trust=False, limit=False):
            if not isinstance(measurement, AudioInfo):
                raise DataError(measurement)
            seconds.append(measurement.seconds)
        return cls(utterances, np.array(seconds))

    def __len__(self) -> int:
        return len(self.utterances)

    def __iter__(self) -> Iterator[tuple[Utterance, float]]:
        return zip(self.utterances, map(float, self.seconds), strict=True)

    def sample(self) -> Sequence[Utterance]:
        """Returns all utterances of a corpus of up to 100,000, and a sample of a larger one.

        The sample is evenly spaced, with some rows added so that it has every character and language of the manifests.
        """
        if len(self) <= _MAX_SAMPLE_ROWS or not isinstance(self.utterances, Rows):
            return list(self.utterances)
        stride = len(self) // _MAX_SAMPLE_ROWS + 1  # the `+ 1` keeps the evenly spaced rows within the maximum
        return [*self.utterances[::stride], *self.utterances.representative_rows()]

    @cached_property
    def digest(self) -> str:
        """A hash of the lengths and the rows, which a resume compares with the checkpoint's to notice changed data.

        It does not depend on where the audio files lie, or on the format of the manifest. The first access reads every
        utterance. `Selection.filtered_by_model` computes the same value in its own pass, and the two must agree.
        """
        digest = hashlib.sha256(self.seconds.astype("<f8").tobytes())
        for utterance in self.utterances:
            digest.update(encode_for_digest(utterance))
        return digest.hexdigest()


def encode_for_digest(utterance: Utterance) -> bytes:
    """Returns the bytes that a row adds to `Corpus.digest`. Checkpoints store digests, so these must not change."""
    # A language that came from FunASR's "text_language" field is hashed only once, as a part of `extra`. Hashing it in
    # both places would change the digests that existing checkpoints hold.
    language = None if utterance.language == utterance.extra.get("text_language") else utterance.language
    fields = [utterance.key, utterance.target, utterance.offset, utterance.channel, language, utterance.extra]
    return json.dumps(fields).encode()
