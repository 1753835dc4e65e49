"""Aligns a hypothesis with its reference, to show which words were substituted, deleted or inserted."""

import itertools
from typing import Literal

from rapidfuzz.distance import Levenshtein

from accel_asr.scoring.normalization import normalize_pair
from accel_asr.scoring.unspaced import split_mixed_units

Operation = Literal["equal", "replace", "delete", "insert"]  # rapidfuzz's names
# One step of an alignment: the operation, the reference's unit and the hypothesis's unit. A missing unit is "".
AlignmentStep = tuple[Operation, str, str]


def align(reference: str, hypothesis: str, normalizer: str, language: str | None = None) -> list[AlignmentStep]:
    """Normalises the two texts, and returns the steps of an alignment with the fewest errors.

    The units are words, or single characters in a script that puts no spaces between words.
    """
    reference, hypothesis = normalize_pair(reference, hypothesis, normalizer, language)
    reference_units = split_mixed_units(reference)
    hypothesis_units = split_mixed_units(hypothesis)
    steps: list[AlignmentStep] = []
    for opcode in Levenshtein.opcodes(reference_units, hypothesis_units):
        # An opcode applies one operation to a run of units.
        reference_run = reference_units[opcode.src_start : opcode.src_end]
        hypothesis_run = hypothesis_units[opcode.dest_start : opcode.dest_end]
        for reference_unit, hypothesis_unit in itertools.zip_longest(reference_run, hypothesis_run, fillvalue=""):
            steps.append((opcode.tag, reference_unit, hypothesis_unit))  # type: ignore[arg-type]
    return steps
