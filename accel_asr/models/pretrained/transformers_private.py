"""Every use of transformers' private names, each behind a small function.

transformers may rename or drop these in any release. tests/models/pretrained/test_transformers_private.py then fails,
and this is the only file to repair.
"""

from typing import Any

from torch import Tensor


def count_output_frames(ctc_model: Any, input_lengths: Tensor) -> Tensor:
    """Returns how many frames a CTC model gives for inputs of these lengths. The model needs no weights."""
    if hasattr(ctc_model, "_get_feat_extract_output_lengths"):  # wav2vec2 and its relatives
        return ctc_model._get_feat_extract_output_lengths(input_lengths)
    return ctc_model._get_subsampling_output_length(input_lengths)  # Parakeet


def mark_as_customised(generation_config: Any) -> None:
    """Marks generation settings as more than a copy of the model's config.

    Otherwise transformers drops the settings that it does not know, such as Whisper's languages, when it loads them.
    """
    generation_config._from_model_config = False
