"""Makes the prompt that tells Whisper the user's hotwords.

Whisper takes a prompt for the text that came before the audio, and tends to spell words as that text does.
"""

from collections.abc import Sequence

from accel_asr.errors import UserError
from accel_asr.models.biasing.hotwords import Hotword
from accel_asr.models.pretrained.text_case import convert_case
from accel_asr.models.whisper.vocabulary import Vocabulary


def encode_prompt(hotwords: Sequence[Hotword], vocabulary: Vocabulary, text_case: str, max_length: int) -> list[int]:
    """Returns the tokens that go before the prefix. `max_length` is the decoder's, and a prompt may take half of it."""
    max_tokens = max_length // 2
    tokens = [vocabulary.start_of_previous]
    for index, hotword in enumerate(hotwords):
        mark = "." if index == len(hotwords) - 1 else ","
        tokens += vocabulary.encode(convert_case(hotword.text, text_case) + mark)
        if len(tokens) > max_tokens:
            raise UserError(
                f"{hotword.place}: Whisper's prompt holds {max_tokens} tokens, so only the first {index:,} of the "
                f"{len(hotwords):,} hotwords fit. Remove the others, or use a CTC model or a transducer."
            )
    return tokens
