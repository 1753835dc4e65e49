"""Every use of FunASR's undocumented tables and internal names, each behind a small function.

FunASR may rename or drop these in any release. tests/models/funasr/test_funasr_private.py then fails, and this is the
only file to repair. FunASR takes seconds to load, so each function imports what it needs.
"""

import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from accel_asr.errors import import_extra

# Continuous integrate-and-fire (CIF), with which Paraformer turns frames into tokens. It takes the encoder's output
# (batch, frames, width), a weight for each frame (batch, frames), and the sum of weights at which a token is emitted.
# It returns the tokens' embeddings (batch, tokens, width), and the accumulated weight at each frame (batch, frames).
CifFunction = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]

_CIF_FUNCTION_NAMES = ("cif", "cif_v1")  # the functions that FunASR's CifPredictor and CifPredictorV2 call


@functools.cache
def import_funasr() -> Any:
    """Imports FunASR without its side effects, and returns its registry of classes.

    The import loads every model in the package, which prints and warns, and it configures the root logger. All of that
    is hidden or undone. The one lasting change is a filter for two warnings that FunASR's forward passes cause.
    """
    root_handlers = list(logging.root.handlers)
    root_level = logging.root.level
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        registry = import_extra("funasr.register", "funasr").tables
    logging.root.handlers[:] = root_handlers
    logging.root.level = root_level
    # FunASR's models call torch.cuda.amp.autocast in each forward pass. It is deprecated, and also warns on a CPU.
    warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\.autocast|.*CUDA is not available.*autocast")
    return registry


def registered_classes(role: str) -> Mapping[str, Any]:
    """Returns FunASR's classes for a role, such as `model` or `encoder`, by the names that configs use."""
    return getattr(import_funasr(), f"{role}_classes")


def expand_model_name(name: str, hub: str | None) -> str:
    """Returns the repository that a short name such as `paraformer-zh` means, or `name` if it is not such a name.

    The repository is on Hugging Face if `hub` is "hf", and otherwise on ModelScope.
    """
    import_funasr()
    from funasr.download.name_maps_from_hub import name_maps_hf, name_maps_ms

    repositories = name_maps_hf if hub == "hf" else name_maps_ms
    return repositories.get(name, name)


def is_block_list(module: nn.Module) -> bool:
    """Returns whether the module is the container in which FunASR's encoders and decoders keep their blocks."""
    return type(module).__name__ == "MultiSequential"


def find_sentencepiece(tokenizer: Any) -> Any | None:
    """Returns the SentencePiece processor inside a FunASR tokenizer, or None for another type of tokenizer."""
    return getattr(tokenizer, "sp", None)


def join_tokens(tokens: Sequence[str]) -> str:
    """Joins a CharTokenizer's tokens into text as FunASR does, with spaces between English words only."""
    from funasr.utils.postprocess_utils import sentence_postprocess

    return sentence_postprocess(tokens)[0]


@contextlib.contextmanager
def wrap_cif(wrap: Callable[[CifFunction], CifFunction]) -> Iterator[None]:
    """Within the context, Paraformer's predictors call `wrap(cif)` in place of each of FunASR's CIF functions."""
    from funasr.models.paraformer import cif_predictor

    originals = {name: getattr(cif_predictor, name) for name in _CIF_FUNCTION_NAMES}
    vars(cif_predictor).update({name: wrap(cif) for name, cif in originals.items()})
    try:
        yield
    finally:
        vars(cif_predictor).update(originals)


def take_beam_search(model: Any, beam: int) -> Any:
    """Returns FunASR's joint CTC and attention beam search for one of its models with an attention decoder.

    FunASR stores the search in the model. It is removed again, because as a submodule it would give the decoder's
    tensors second names.
    """
    without_ctc = {"decoding_ctc_weight": 0.0} if model.ctc is None else {}
    # FunASR reads the token list only for its length and for debug logs, so empty strings will do.
    model.init_beam_search(token_list=[""] * model.vocab_size, beam_size=beam, **without_ctc)
    search = model.beam_search
    model.beam_search = None
    return search


def find_ctc_output_layer(model: Any) -> nn.Module | None:
    """Returns the linear layer of a FunASR model's CTC head, or None if it has none."""
    return getattr(model.ctc, "ctc_lo", None)


def language_queries(sensevoice: Any) -> Mapping[str, int]:
    """Returns the row of SenseVoice's query embedding for each language, and for `auto`.

    SenseVoice puts learnt embeddings, its *queries*, before the audio, to tell the encoder what to write.
    """
    return sensevoice.lid_dict


def itn_queries(sensevoice: Any) -> Mapping[str, int]:
    """Returns the row of SenseVoice's query embedding for the tags `withitn` and `woitn`.

    They mean with and without inverse text normalisation (ITN), that is, punctuation and numerals.
    """
    return sensevoice.textnorm_dict


def set_tag_ids(sensevoice: Any, tag_ids: Mapping[str, int]) -> None:
    """Tells SenseVoice the token id of each tag, from which it picks its queries in training.

    FunASR hard-codes the ids of the published vocabulary, which are wrong for any other.
    """

    def by_token_id(queries: Mapping[str, int]) -> dict[int, int]:
        return {tag_ids[tag]: row for tag, row in queries.items() if tag in tag_ids}

    sensevoice.lid_int_dict = by_token_id(language_queries(sensevoice))
    sensevoice.textnorm_int_dict = by_token_id(itn_queries(sensevoice))
