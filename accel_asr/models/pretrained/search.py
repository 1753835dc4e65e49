"""Sets up transformers' `generate` for a micro-batch, and turns the tokens that it returns into text.

In both functions, `seconds` holds the length of each row's audio, which limits the length of its hypothesis.
"""

from collections.abc import Sequence
from typing import Any

from accel_asr.models.pretrained.options import BeamSection
from accel_asr.models.pretrained.tokens import mark_if_cut_off, token_limit, trim_hypothesis
from accel_asr.models.transcript import Transcript


def search_arguments(settings: BeamSection, seconds: Sequence[float], free_positions: float) -> dict[str, int]:
    """Returns arguments for a `GenerationConfig`. The model has `free_positions` left after the longest prompt."""
    max_new_tokens = min(token_limit(max(seconds)), free_positions)
    return {
        "max_new_tokens": int(max(max_new_tokens, 1)),  # transformers refuses a limit of 0
        "num_beams": settings.beam if settings.method == "beam" else 1,
    }


def read_hypotheses(
    tokenizer: Any,
    generated: Sequence[Sequence[int]],
    seconds: Sequence[float],
    end_tokens: Sequence[int],
    tag_end: str = "",
) -> list[str | Transcript]:
    """Returns the text of each row, up to the first of the `end_tokens`, and after any tags that `tag_end` closes."""
    end = end_tokens[0]
    hypotheses = []
    for row, row_seconds in zip(generated, seconds, strict=True):
        tokens = [end if token in end_tokens else token for token in row]
        limit = token_limit(row_seconds)
        text = tokenizer.decode(trim_hypothesis(tokens, end, limit), skip_special_tokens=True)
        if tag_end:
            text = text.split(tag_end, maxsplit=1)[-1]
        hypotheses.append(mark_if_cut_off(" ".join(text.split()), tokens, end, limit))
    return hypotheses
