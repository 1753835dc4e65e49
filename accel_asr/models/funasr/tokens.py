"""The tokens of FunASR's tokenizers: what each writes, and how to build them for a config that has none.

FunASR's recipes build them with scripts before training. The functions that do it here return assets, which are file
contents by name.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from accel_asr import scoring
from accel_asr.models.biasing.spelling import TokenTexts
from accel_asr.models.components import vocabulary
from accel_asr.models.funasr import files, funasr_private

_CONTINUATION_MARK = "@@"  # ends every piece of a word but the last
_SPECIAL_TOKENS = ["<blank>", "<s>", "</s>"]  # FunASR's models expect these at ids 0, 1 and 2
_TOKEN_WITHOUT_TEXT = re.compile(r"<[^<>]+>")  # such as <blank>, <unk> and SenseVoice's <|en|>


def read_token_texts(tokenizer: Any) -> TokenTexts:
    """Returns what each token of a SentencepiecesTokenizer or a CharTokenizer adds to a text."""
    if (sentencepiece := funasr_private.find_sentencepiece(tokenizer)) is not None:
        tokens = sentencepiece.id_to_piece(list(range(sentencepiece.get_piece_size())))
        texts = [token.replace("▁", " ") for token in tokens]
    else:
        tokens = tokenizer.token_list
        texts = [f"{token} ".removesuffix(f"{_CONTINUATION_MARK} ") for token in tokens]
    pairs = zip(tokens, texts, strict=True)
    return tuple("" if _TOKEN_WITHOUT_TEXT.fullmatch(token) else text for token, text in pairs)


def build_char_tokenizer_files(texts: Iterable[str], max_subwords: int, unknown_token: str) -> dict[str, bytes]:
    """Returns the files of a CharTokenizer.

    CharTokenizer is FunASR's tokenizer for a plain list of tokens. For a script without spaces, such as Chinese, each
    character is a token. But CharTokenizer drops spaces, so a script with spaces, such as English, also needs a
    `seg_dict`. That file spells each word in subwords that mark where the word ends, in lines like `word wo@@ rd`.
    """
    words = {word for text in texts for word in text.split()}
    # The words of scripts with spaces are those that need a `seg_dict`. Once it has that file, CharTokenizer lowercases
    # all text, so every token must then be in lower case.
    spaced_words = sorted({word.lower() for word in words if not any(map(scoring.is_unspaced, word))})
    characters = {character for word in words for character in (word.lower() if spaced_words else word)}
    spellings = {character: [character] for character in characters}
    if spaced_words:
        spellings |= _split_into_subwords(spaced_words, max_subwords)

    tokens = sorted({token for spelling in spellings.values() for token in spelling} - {unknown_token})
    assets = {files.TOKEN_LIST: files.format_token_list([*_SPECIAL_TOKENS, *tokens, unknown_token])}
    if spaced_words:
        lines = [f"{word} {' '.join(spellings[word])}\n" for word in sorted(spellings)]
        assets[files.WORD_PIECES] = "".join(lines).encode()
    return assets


def _split_into_subwords(words: list[str], max_subwords: int) -> dict[str, list[str]]:
    """Trains BPE on the words, and returns the pieces of each, such as `["wo@@", "rd"]`."""
    # Without `add_dummy_prefix`, the pieces get no word-start mark. FunASR uses the continuation mark instead.
    model = vocabulary.train_sentencepiece(words, "bpe", max_subwords, add_dummy_prefix=False)
    pieces_of_words = vocabulary.load_sentencepiece(model).encode(words, out_type=str)
    spellings = {}
    for word, pieces in zip(words, pieces_of_words, strict=True):
        spellings[word] = [piece + _CONTINUATION_MARK for piece in pieces[:-1]] + [pieces[-1]]
    return spellings


def build_sentencepiece_files(texts: Iterable[str], max_subwords: int, tags: Sequence[str]) -> dict[str, bytes]:
    """Returns the model of a SentencepiecesTokenizer, in which each of `tags`, such as `<|en|>`, is one token.

    FunASR uses token 0 as CTC's blank, and tokens 1 and 2 to start and end a sentence.
    """
    model = vocabulary.train_sentencepiece(
        texts,
        "bpe",
        max_subwords,
        extra_special_tokens=2 + len(tags),  # the start and end tokens, and the tags
        bos_id=1,
        eos_id=2,
        user_defined_symbols=list(tags),
        add_dummy_prefix=not tags,  # a word-start mark before a tag would make it two tokens
    )
    return {files.SENTENCEPIECE: model}
