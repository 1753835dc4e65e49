"""What a Whisper run decides about its text when it begins: the letter case, the languages and the suppressed tokens.

Every checkpoint stores these decisions as `text.json`, so that decoding and exports follow them.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.pretrained.language_votes import find_majority
from accel_asr.models.whisper.language_detection import MODEL_NAME
from accel_asr.models.whisper.vocabulary import Vocabulary

TEXT_FILE = "text.json"


@dataclass(frozen=True)
class Languages:
    """The languages of a run, as Whisper's codes."""

    default: str | None  # the language of the rows that name none. If it is None, the model detects each row's.
    trained: list[str]  # all the languages that occur in training, sorted
    detected_in: str = ""  # such as "9 of 12 clips", if the pretrained model detected the default
    votes: Mapping[str, int] = field(default_factory=dict)  # the number of clips detected as each language


class SuppressedTokens(NamedTuple):
    """The tokens that the decoder may not write."""

    anywhere: list[int]
    at_start: list[int]  # these are forbidden only as the first token after the special tokens


@dataclass(frozen=True)
class TextSettings:
    """The contents of `text.json`."""

    case: str  # what transcripts are converted to: "keep", "lower" or "upper"
    languages: Languages
    trains_timestamps: bool
    suppressed: SuppressedTokens

    def to_bytes(self) -> bytes:
        """Returns the JSON. Some keys are named unlike the fields, because existing checkpoints fix their names."""
        stored = {
            "case": self.case,
            "language": self.languages.default,
            "languages": self.languages.trained,
            "heard": self.languages.detected_in,
            "votes": self.languages.votes,
            "timed": self.trains_timestamps,
            "no_speech": True,  # only release 0.1.0 reads this. Without it, that release would not train <|nospeech|>.
            "suppress_tokens": self.suppressed.anywhere,
            "begin_suppress_tokens": self.suppressed.at_start,
        }
        return json.dumps(stored).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "TextSettings":
        stored = json.loads(content)
        votes = stored.get("votes", {})  # release 0.1.0 did not store them
        languages = Languages(stored["language"], stored["languages"], stored["heard"], votes)
        suppressed = SuppressedTokens(stored["suppress_tokens"], stored["begin_suppress_tokens"])
        return cls(stored["case"], languages, stored["timed"], suppressed)


def choose_languages(
    utterances: Sequence[Utterance],
    requested: str | None,
    vocabulary: Vocabulary,
    vote: Callable[[Sequence[Utterance]], dict[str, int]],
) -> Languages:
    """Returns the languages of a run that trains on these utterances.

    `requested` is `model.language`. If neither that nor the rows settle the default, `vote` is called to detect it.
    `vote` runs the pretrained model on some of the rows, and returns the number of clips detected as each language.
    """
    codes = {vocabulary.language_code(row.language, row.place) for row in utterances if row.language}
    unlabelled = [row for row in utterances if not row.language]
    votes: dict[str, int] = {}
    if requested:
        default = requested
    elif len(codes) == 1 and 2 * len(unlabelled) <= len(utterances):  # at least half of the rows name that language
        (default,) = codes
    elif not unlabelled:  # the rows are in several languages, and each names its own
        return Languages(default=None, trained=sorted(codes))
    elif len(codes) > 1:  # in a multilingual corpus, no single default is likely to fit the unlabelled rows
        raise UserError(f'{unlabelled[0].place} has no "language", while others have. Give it, or model.language.')
    elif not vocabulary.is_multilingual:
        default = "en"
    else:
        votes = vote(unlabelled)
        default = find_majority(votes, MODEL_NAME)

    default = vocabulary.language_code(default, "model.language")
    detected_in = f"{votes[default]} of {sum(votes.values())} clips" if default in votes else ""
    return Languages(default, sorted(codes | {default}), detected_in, votes)


def choose_suppressed_tokens(generation: Any, labels: Iterable[Sequence[int]]) -> SuppressedTokens:
    """Returns the tokens that the pretrained generation settings suppress, without those that training teaches.

    Whisper is normally kept from writing brackets, quotes and the like. `labels` holds the tokens of each training
    transcript. No label may be empty, so an empty transcript is given as the end token.
    """
    first_tokens = set()
    all_tokens: set[int] = set()
    for label in labels:
        first_tokens.add(label[0])
        all_tokens.update(label)
    return SuppressedTokens(
        anywhere=sorted(set(generation.suppress_tokens or ()) - all_tokens),
        at_start=sorted(set(generation.begin_suppress_tokens or ()) - first_tokens),
    )
