"""Reads and writes `am.mvn`, FunASR's file for cepstral mean and variance normalisation (CMVN).

The file is a Kaldi network in text form, with one layer that adds a shift and one that multiplies by a scale.
"""

import re
from typing import NamedTuple


class Cmvn(NamedTuple):
    """A frame is normalised as `(features + shift) * scale`."""

    shift: list[float]  # the negated mean of each feature
    scale: list[float]  # the inverse of each feature's standard deviation


def parse_cmvn(text: str) -> Cmvn:
    """Returns the content of an `am.mvn`. Raises `ValueError` if it is malformed."""
    shift = _parse_layer(text, "AddShift")
    scale = _parse_layer(text, "Rescale")
    if not shift or len(shift) != len(scale):
        raise ValueError(f"{len(shift)} shifts and {len(scale)} scales")
    return Cmvn(shift, scale)


def _parse_layer(text: str, layer: str) -> list[float]:
    """Returns the numbers in the first square brackets after the layer's name, or none if the layer is missing."""
    # In "<Rescale> 2 2 <LearnRateCoef> 0 [ 0.5 0.25 ]", the group is " 0.5 0.25 ".
    match = re.search(rf"<{layer}>[^[]*\[([^]]*)\]", text)
    return [float(word) for word in match[1].split()] if match else []


def format_cmvn(cmvn: Cmvn) -> bytes:
    """Returns the content of an `am.mvn`."""
    width = len(cmvn.shift)
    # A Splice layer with the one offset 0 changes nothing, and LearnRateCoef is unused. Both are the usual layout.
    lines = ["<Nnet>", f"<Splice> {width} {width}", "[ 0 ]"]
    for layer, numbers in (("AddShift", cmvn.shift), ("Rescale", cmvn.scale)):
        lines.append(f"<{layer}> {width} {width}")
        lines.append(f"<LearnRateCoef> 0 [ {' '.join(map(repr, numbers))} ]")
    lines.append("</Nnet>")
    return "".join(f"{line}\n" for line in lines).encode()
