"""Chooses a transducer's vocabulary when a run begins.

The pretrained model's vocabulary is kept, extended by the characters that it lacks, or replaced by new subwords.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
import transformers

from accel_asr.errors import UserError
from accel_asr.models.pretrained import subwords
from accel_asr.models.pretrained.source import Source
from accel_asr.models.pretrained.text_case import choose_subword_case, find_vocabulary_case, normalize_text
from accel_asr.models.transducer.options import TransducerOptions
from accel_asr.models.transducer.vocabulary import TokenLayout, Vocabulary
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

# A new vocabulary names its special tokens as Parakeet does.
_UNKNOWN = "<unk>"
_PADDING = "<pad>"
_BLANK = "<blank>"
_MIN_SUBWORD_COUNT = 2  # a subword that the transcripts have only once could not be learnt


def fit_vocabulary(source: Source, config: Any, options: TransducerOptions, transcripts: Sequence[str]) -> Vocabulary:
    """Returns the vocabulary that `model.vocabulary` asks for. A model that will only decode has no transcripts."""
    folder = source.folder()
    if not (folder / "tokenizer.json").is_file():
        if not transcripts or options.vocabulary in ("keep", "extend"):
            raise UserError(f'{source} has no tokenizer.json. Train it with model.vocabulary = "new".')
        return _build_new_vocabulary({}, config, options, transcripts)

    tokenizer = source.read_tokenizer(folder)
    if options.vocabulary == "new":
        return _build_new_vocabulary(tokenizer.get_vocab(), config, options, transcripts)
    if transcripts and options.vocabulary != "keep":  # a character is then added, where it would be replaced
        subwords.remove_character_map(tokenizer)
    if len(tokenizer) <= config.blank_token_id:  # as in NeMo, the blank is no token. transformers needs one to skip it.
        unused = [f"<unused{token_id}>" for token_id in range(len(tokenizer), config.blank_token_id)]
        tokenizer.add_tokens([*unused, _BLANK], special_tokens=True)
    case = choose_subword_case(options.text_case, transcripts)
    if options.text_case == "auto":
        case = find_vocabulary_case(tokenizer.get_vocab()) or case
    layout = TokenLayout("kept", config.blank_token_id, config.pad_token_id, list(range(config.vocab_size)))
    vocabulary = Vocabulary(tokenizer, case, layout)
    return vocabulary if options.vocabulary == "keep" else _extend_vocabulary(vocabulary, transcripts)


def _build_new_vocabulary(
    pretrained_ids: Mapping[str, int], config: Any, options: TransducerOptions, transcripts: Sequence[str]
) -> Vocabulary:
    """Returns byte-pair subwords for the transcripts, with the blank last. `pretrained_ids` are the old tokens."""
    if not any(transcripts):
        raise UserError("Every training transcript is empty, so there is nothing to build a vocabulary from.")
    case = "keep" if options.text_case == "auto" else options.text_case
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token=_UNKNOWN))
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=options.vocabulary_size - 1,  # the blank comes on top
        min_frequency=_MIN_SUBWORD_COUNT,
        special_tokens=[_UNKNOWN, _PADDING],
        show_progress=False,
    )
    backend.train_from_iterator((normalize_text(text, case) for text in transcripts), trainer)
    backend.add_special_tokens([_BLANK])
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token=_UNKNOWN, pad_token=_PADDING)
    logger.debug("Built a new vocabulary of %d tokens.", len(tokenizer))

    # A token that the pretrained model has too keeps its weights, and so does the blank.
    with_rows = {token: old_id for token, old_id in pretrained_ids.items() if old_id < config.vocab_size}
    with_rows[_BLANK] = config.blank_token_id
    token_ids = backend.get_vocab()
    old_ids = [with_rows.get(token) for token in sorted(token_ids, key=token_ids.__getitem__)]
    layout = TokenLayout("new", token_ids[_BLANK], token_ids[_PADDING], old_ids)
    return Vocabulary(tokenizer, case, layout)


def _extend_vocabulary(vocabulary: Vocabulary, transcripts: Sequence[str]) -> Vocabulary:
    """Returns a vocabulary that can write the transcripts. The new characters go before the blank, which moves up."""
    added = _find_unknown_characters(vocabulary, transcripts)
    if not added:
        return vocabulary
    logger.debug("Extending the pretrained vocabulary by %d characters.", len(added))
    old = vocabulary.layout

    def moved(token_id: int) -> int:
        return token_id if token_id < old.blank else token_id + len(added)

    old_tokens = subwords.fill_unused_ids(vocabulary.tokenizer.get_vocab(), old.rows)
    token_ids = {character: token_id for token_id, character in enumerate(added, old.blank)}
    token_ids |= {token: moved(token_id) for token, token_id in old_tokens.items()}
    old_ids = [*range(old.blank), *(None for _ in added), *range(old.blank, old.rows)]
    layout = TokenLayout("extended", moved(old.blank), moved(old.padding), old_ids)
    extended = Vocabulary(subwords.replace_subwords(vocabulary.tokenizer, token_ids), vocabulary.case, layout)
    if still_unknown := _find_unknown_characters(extended, transcripts):
        raise UserError(
            f"This model's tokenizer cannot be extended by {format_list(map(repr, still_unknown))}. "
            'Set model.vocabulary = "new", or "keep" to leave out those utterances.'
        )
    return extended


def _find_unknown_characters(vocabulary: Vocabulary, transcripts: Sequence[str]) -> list[str]:
    return sorted({character for text in transcripts for character in vocabulary.unknown_characters(text)})
