"""Encodes transcripts with a subword tokenizer of transformers, and gives such a tokenizer other tokens."""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

_SPECIAL_TOKEN_NAMES = ("pad_token", "unk_token", "bos_token", "eos_token")
_CHARACTER_MAPS = ("Precompiled", "NFKC")  # the types of the normalisers that replace characters


class TranscriptEncoder:
    """Splits a transcript into the subwords that the model was trained on. A special token's name is plain text to it.

    transformers first cuts a text at each of the tokenizer's added tokens, and takes what follows for a new word. The
    tokenizers of Parakeet v3 and Canary list the digits among those, so "in 1990" would be learnt as "in1990".
    """

    def __init__(self, tokenizer: Any) -> None:
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        subwords = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
        for token in definition["added_tokens"]:
            token["special"] |= token["content"] in subwords  # `encode` does not cut the text at a special token
        self._backend = Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))

    def encode(self, text: str) -> list[int]:
        self._backend.encode_special_tokens = True  # set here, since it is lost on the way to a loader worker
        return self._backend.encode(text, add_special_tokens=False).ids

    def normalize(self, text: str) -> str:
        """Returns the text as the tokenizer rewrites it before it looks for subwords."""
        normalizer = self._backend.normalizer
        return text if normalizer is None else normalizer.normalize_str(text)


def fill_unused_ids(token_ids: Mapping[str, int], min_count: int) -> dict[str, int]:
    """Returns the tokens, with a placeholder for each id that none has. The result has at least `min_count` tokens."""
    used_ids = set(token_ids.values())
    all_ids = range(max(min_count, max(used_ids) + 1))
    return {**token_ids, **{f"<unused{token_id}>": token_id for token_id in all_ids if token_id not in used_ids}}


def replace_subwords(tokenizer: Any, token_ids: Mapping[str, int]) -> Any:
    """Returns a new tokenizer with these tokens, which must include the old ones and leave no id unused.

    `add_tokens` would start a new word after each added token. So the tokens go into the subword model itself.
    """
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    pieces = definition["model"]["vocab"]
    if isinstance(pieces, list):  # a unigram model lists its pieces with their scores. The new ones count as rarest.
        scores = dict(pieces)
        lowest_score = min(scores.values())
        tokens = sorted(token_ids, key=token_ids.__getitem__)
        definition["model"]["vocab"] = [[token, scores.get(token, lowest_score)] for token in tokens]
    else:
        definition["model"]["vocab"] = token_ids
    for token in definition["added_tokens"]:
        token["id"] = token_ids[token["content"]]
    return type(tokenizer)(tokenizer_object=Tokenizer.from_str(json.dumps(definition)), **special_tokens(tokenizer))


def remove_character_map(tokenizer: Any) -> None:
    """Changes the tokenizer so that it leaves each character as it is.

    SentencePiece's map, like NFKC, rewrites correct text. It splits a Thai vowel in two, and turns the non-joiner
    inside a Persian word into a space.
    """
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    if normalizer := definition["normalizer"]:
        steps = [step for step in normalizer.get("normalizers", [normalizer]) if step["type"] not in _CHARACTER_MAPS]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        tokenizer.backend_tokenizer.normalizer = Tokenizer.from_str(json.dumps(definition)).normalizer


def special_tokens(tokenizer: Any) -> dict[str, Any]:
    """Returns the arguments that name a new tokenizer's special tokens as this one does."""
    return {name: getattr(tokenizer, name) for name in _SPECIAL_TOKEN_NAMES}
