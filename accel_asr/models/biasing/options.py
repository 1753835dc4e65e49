"""The keys of [decode] for hotwords and a language model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, ValidationInfo

from accel_asr.job import DecodeSection, Job, JobPath
from accel_asr.job.schema import key
from accel_asr.job.values import validate_path


def _none_if_empty(value: Any) -> Any:
    """TOML has no null, so `--set decode.lm=""` is how a stored job's file is turned off."""
    return None if value in ("", []) else value


def _validate_hotwords(value: Any, info: ValidationInfo) -> Path | list[str] | None:
    if _none_if_empty(value) is None:
        return None
    if isinstance(value, str | Path):
        return validate_path(value, info)
    if isinstance(value, list) and all(isinstance(phrase, str) for phrase in value):
        return [str(phrase) for phrase in value]
    raise ValueError('should be a file with one phrase a line, or a list such as ["Ada Lovelace", "Babbage"]')


def _serialize_hotwords(value: Path | list[str] | None) -> str | list[str] | None:
    return str(value) if isinstance(value, Path) else value


Hotwords = Annotated[Path | list[str] | None, PlainValidator(_validate_hotwords), PlainSerializer(_serialize_hotwords)]
Weight = Annotated[float, Field(ge=0, le=100)] | Literal["auto"]


class HotwordSection(DecodeSection):
    """The keys of [decode] for a model that takes hotwords. Validation never uses them."""

    hotwords: Hotwords = key(
        None, "Decoding favours these names and terms. Give a list, or a file with one phrase on each line."
    )


class BiasSection(HotwordSection):
    """The keys of [decode] for a model whose beam search takes hotwords and a language model."""

    hotword_weight: Weight = key(
        "auto",
        "A hotword in a hypothesis adds a bonus to its log-probability: this weight for each letter, up to five times "
        "the weight in total. With many hotwords, [the bonus is smaller](decoding.md#choosing-the-weight). "
        "`auto` is 2.5 if the model's tokens are letters, and otherwise 1.25.\n"
        "These values were chosen on validation data, with wav2vec2 for letters and Parakeet CTC for subwords.",
    )
    lm: Annotated[JobPath | None, BeforeValidator(_none_if_empty)] = key(
        None,
        "The beam search uses this n-gram language model of words. Give an ARPA or KenLM file.\n"
        "An n-gram model that is built from too little text helps less, and can even add errors.",
    )
    lm_weight: Weight = key(
        "auto",
        "The n-gram model's log-probability is multiplied by this weight. `auto` is 0.75 if the model's tokens are "
        "letters, and otherwise 0.15.\n"
        "These values were chosen in the same way as those of `hotword_weight`.",
    )
    word_bonus: Annotated[float, Field(ge=-100, le=100)] = key(
        0.5, "With an n-gram model, each word adds this much to the log-probability of a hypothesis."
    )


def biasing_keys(settings: DecodeSection) -> list[str]:
    """Returns which of "hotwords" and "lm" are set. A user's own family may have such keys, and handles them itself."""
    if not isinstance(settings, HotwordSection):
        return []
    return [name for name in ("hotwords", "lm") if getattr(settings, name, None) is not None]


def without_biasing(settings: DecodeSection) -> DecodeSection:
    return settings.model_copy(update=dict.fromkeys(biasing_keys(settings)))


def job_without_biasing(job: Job) -> Job:
    return job.model_copy(update={"decode": without_biasing(job.decode)})
