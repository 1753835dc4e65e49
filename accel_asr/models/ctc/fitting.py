"""Chooses a CTC model's vocabulary when a run begins.

The pretrained model's vocabulary is kept, extended by the characters that it lacks, or replaced by a new one.
The head is the model's output layer. It has one row of weights for each token id.
"""

import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from accel_asr.errors import UserError
from accel_asr.models.ctc import language_adapters
from accel_asr.models.ctc.options import CtcOptions
from accel_asr.models.ctc.vocabulary import HeadLayout, Vocabulary
from accel_asr.models.pretrained import subwords
from accel_asr.models.pretrained.ctc_models import has_head
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.source import Source
from accel_asr.models.pretrained.text_case import choose_subword_case, find_vocabulary_case, normalize_text
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("vocab.json", "tokenizer.json")
_FIRST_NEW_TOKENS = ("<pad>", "<unk>", "|")  # the blank, the unknown token and the space, as wav2vec2 names them


def fit_vocabulary(source: Source, description: Description, options: CtcOptions, text: str | None) -> Vocabulary:
    """Returns the vocabulary that `model.vocabulary` asks for. `description` is that of the pretrained model.

    `text` holds the training transcripts, joined by spaces. It is None if the model will only decode.
    """
    config = description.config
    folder = source.folder()
    has_vocabulary = has_head(config) and any((folder / name).exists() for name in _TOKENIZER_FILES)
    if not has_vocabulary and text is None:
        raise UserError(f"{source} has no CTC head with a vocabulary. Fine-tune it first.")
    if not has_vocabulary and options.vocabulary in ("keep", "extend"):
        raise UserError(f'{source} has no CTC head with a vocabulary. Train it with model.vocabulary = "new".')
    if options.vocabulary == "new" or not has_vocabulary:
        logger.debug("Building a new vocabulary of characters for %s.", source.name)
        return _build_new_vocabulary(text or "", options.text_case)

    tokenizer = source.read_tokenizer(folder)
    if "Phoneme" in type(tokenizer).__name__:
        raise UserError(f'{source} writes phonemes, not text. Set model.vocabulary = "new".')
    blank = config.pad_token_id  # transformers uses the padding token as the CTC blank
    vocabularies = language_adapters.read_vocabularies(source, config)
    if (language := description.metadata.get(language_adapters.LANGUAGE)) in vocabularies:
        tokenizer = _with_tokens(tokenizer, vocabularies[language])
        blank = tokenizer.pad_token_id
    rows = language_adapters.count_head_rows(description, source)
    return _adapt_pretrained_vocabulary(tokenizer, HeadLayout(blank, rows, pretrained_rows=rows), options, text)


def _build_new_vocabulary(text: str, case_setting: str) -> Vocabulary:
    """Returns a vocabulary with one token for each character."""
    case = "keep" if case_setting == "auto" else case_setting
    letters = sorted(set(normalize_text(text, case)) - {" "})
    tokens = dict.fromkeys([*_FIRST_NEW_TOKENS, *letters])  # drops a second "|", if the text has that character
    token_ids = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = _build_character_tokenizer(token_ids, bos_token=None, eos_token=None)
    return Vocabulary(tokenizer, case, HeadLayout(blank=0, rows=len(tokenizer), pretrained_rows=0))


def _adapt_pretrained_vocabulary(tokenizer: Any, head: HeadLayout, options: CtcOptions, text: str | None) -> Vocabulary:
    """Returns the pretrained vocabulary, extended by the characters that it lacks unless the job says to keep it."""
    # With `do_lower_case`, wav2vec2's tokenizer converts its input to capitals and its output to lower case.
    # The flag is turned off while the unknown characters are looked up, so that only `case` converts the text.
    wrote_lower_case = getattr(tokenizer, "do_lower_case", False)
    if wrote_lower_case:
        tokenizer.do_lower_case = False
    case = _find_case(tokenizer, text or "") if options.text_case == "auto" else options.text_case
    if options.vocabulary != "keep" and text:
        if tokenizer.is_fast:  # a character is then added, where it would be replaced
            subwords.remove_character_map(tokenizer)
        vocabulary = _extend_vocabulary(Vocabulary(tokenizer, case, head), text)
    else:
        vocabulary = Vocabulary(tokenizer, case, head)

    if case == "upper" and isinstance(vocabulary.tokenizer, transformers.Wav2Vec2CTCTokenizer):
        # A vocabulary of capitals should write lower case if the transcripts are in lower case. A model that only
        # decodes has no transcripts to go by, so it keeps the tokenizer's original flag.
        is_lower_case = wrote_lower_case if text is None else _is_lower_case(text)
        writes_lower_case = is_lower_case and options.text_case == "auto"
        vocabulary.tokenizer.do_lower_case = writes_lower_case
        vocabulary.tokenizer.init_kwargs["do_lower_case"] = writes_lower_case  # `save_pretrained` writes this copy
    return vocabulary


def _is_lower_case(text: str) -> bool:
    """Returns whether the text has letters with a case, and lowering them changes nothing."""
    return text == text.lower() and text != text.upper()


def _find_case(tokenizer: Any, text: str) -> str:
    """Returns the letter case to read transcripts in. `text` holds those transcripts.

    That is the case of the tokenizer's letters. If it has both, the transcripts keep theirs, except that subwords
    cannot spell a corpus of capitals in so few frames.
    """
    if case := find_vocabulary_case(tokenizer.get_vocab()):
        return case
    has_subwords = not isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer)
    return choose_subword_case("auto", [text]) if has_subwords else "keep"


def _extend_vocabulary(vocabulary: Vocabulary, text: str) -> Vocabulary:
    """Returns a vocabulary that can write the text, in which every pretrained token keeps its id."""
    added = vocabulary.unknown_characters(text)
    if not added:
        return vocabulary
    logger.debug("Extending the pretrained vocabulary by %d characters.", len(added))
    head = vocabulary.head
    tokenizer = _extend_tokenizer(vocabulary.tokenizer, added, head.rows)
    extended = Vocabulary(tokenizer, vocabulary.case, HeadLayout(head.blank, len(tokenizer), head.rows, added))
    still_unknown = extended.unknown_characters(text)
    if still_unknown:
        raise UserError(
            f"This model's tokenizer cannot be extended by {format_list(map(repr, still_unknown))}, since it rewrites "
            'or drops them. Set model.vocabulary = "new", or "keep" to leave out those utterances.'
        )
    return extended


def _extend_tokenizer(tokenizer: Any, characters: Sequence[str], head_rows: int) -> Any:
    """Returns a new tokenizer in which the characters come after all tokens and after all rows of the head."""
    token_ids = subwords.fill_unused_ids(tokenizer.get_vocab(), head_rows)
    token_ids |= {character: token_id for token_id, character in enumerate(characters, len(token_ids))}
    if isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        return _with_tokens(tokenizer, token_ids)
    return subwords.replace_subwords(tokenizer, token_ids)


def _with_tokens(tokenizer: Any, token_ids: dict[str, int]) -> Any:
    """Returns a wav2vec2 tokenizer that has these tokens, and names its special tokens as the given one does."""
    delimiter = tokenizer.word_delimiter_token
    return _build_character_tokenizer(token_ids, word_delimiter_token=delimiter, **subwords.special_tokens(tokenizer))


def _build_character_tokenizer(token_ids: dict[str, int], **settings: Any) -> Any:
    """Returns a wav2vec2 tokenizer. That class can read its tokens only from a file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vocab.json"
        path.write_text(json.dumps(token_ids))
        return transformers.Wav2Vec2CTCTokenizer(str(path), clean_up_tokenization_spaces=False, **settings)
