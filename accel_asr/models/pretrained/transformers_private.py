"""Every use of transformers' private names, each behind a small function.

transformers may rename or drop these in any release. tests/models/pretrained/test_transformers_private.py then fails,
and this is the only file to repair.
"""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from accel_asr.models.weights.lazy import LazyTensor


def count_output_frames(model: Any, input_lengths: Tensor) -> Tensor:
    """Returns how many frames a CTC model or a transducer gives for inputs of these lengths. It needs no weights."""
    if hasattr(model, "_get_feat_extract_output_lengths"):  # wav2vec2 and its relatives
        return model._get_feat_extract_output_lengths(input_lengths)
    return model._get_subsampling_output_length(input_lengths)  # Parakeet


def mark_as_customised(generation_config: Any) -> None:
    """Marks generation settings as more than a copy of the model's config.

    Otherwise transformers drops the settings that it does not know, such as Whisper's languages, when it loads them.
    """
    generation_config._from_model_config = False


def may_be_unsaved(model: Any, name: str) -> bool:
    """Returns whether transformers expects that weight files may lack the model's tensor of this name."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def convert_saved_tensors(model: Any, saved: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Returns the tensors of a model's files as `from_pretrained` would put them into the model, but still unread.

    Most are only renamed, since files keep the names of earlier releases. A few, such as the experts of a mixture of
    experts, are joined or split.
    """
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    state = model.state_dict()
    converted: dict[str, LazyTensor] = {}
    pieces = defaultdict(list)  # for each tensor that a converter makes, the saved names and the patterns they matched
    for saved_name in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(saved_name, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            converted.setdefault(saved_name, saved[saved_name])
        elif pattern is None:
            converted[name] = saved[saved_name]
        else:
            pieces[name].append((saved_name, pattern))

    def convert(name: str, read: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
        _, first_pattern = pieces[name][0]
        converter: Any = copy.deepcopy(next(each for each in converters if first_pattern in each.source_patterns))
        for saved_name, pattern in pieces[name]:
            converter.add_tensor(name, saved_name, pattern, read(saved[saved_name]))
        results = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, Sequence) else value for key, value in results.items()}

    def read_converted(name: str, result_name: str) -> Tensor:
        return convert(name, lambda piece: piece.read())[result_name]

    for name in pieces:
        shapes_only = convert(name, lambda piece: torch.empty(piece.shape, dtype=piece.dtype, device="meta"))
        for result_name, result in shapes_only.items():
            read = functools.partial(read_converted, name, result_name)
            converted[result_name] = LazyTensor(tuple(result.shape), result.dtype, read)
    return converted


def with_published_names(model: Any, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Returns the model's tensors under the names that `save_pretrained` gives them, which other runtimes expect.

    If it would also split some of them, they all keep the names that they have in the model. transformers reads both.
    """
    if any(isinstance(transform, loading.WeightConverter) for transform in get_model_conversion_mapping(model)):
        return tensors
    return loading.revert_weight_conversion(model, dict(tensors))
