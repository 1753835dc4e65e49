"""What differs between the encoder-decoder models. A further one needs an entry here, and its type in `registry.py`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers.models.canary.processing_canary import LANGUAGE_CODE_TO_NAME as CANARY_LANGUAGES


class Task(NamedTuple):
    """What a prompt asks for. The languages are codes, and differ for a translation."""

    source_language: str
    target_language: str
    punctuation: bool  # whether the text has punctuation and capitals


@dataclass(frozen=True)
class Architecture:
    name: str  # for messages
    # Takes the tokenizer, and returns the decoder's first tokens as text. Their first language is the spoken one.
    write_prompt: Callable[[Any, Task], str]
    languages: Collection[str]  # the codes of those that it was trained on. Its tokenizer may have more.
    most_seconds: float  # the longest audio that it was trained on. Longer audio is decoded in pieces.
    # Maps the name of each part to the path of its module in the transformers model.
    parts: Mapping[str, str] = field(
        default_factory=lambda: {"encoder": "model.encoder", "decoder": "model.decoder", "head": "proj_out"}
    )


def _write_canary_prompt(tokenizer: Any, task: Task) -> str:
    conversation = [{"role": "user", "content": [{"type": "text", **task._asdict()}]}]
    return tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)


# By the config's `model_type`.
ARCHITECTURES = {"canary": Architecture("Canary", _write_canary_prompt, tuple(CANARY_LANGUAGES), most_seconds=40)}
