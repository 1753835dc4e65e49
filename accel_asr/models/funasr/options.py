"""The keys that the `funasr` family adds to a job's [model] and [decode] sections."""

from typing import Any, Literal

from accel_asr.job import ModelSection
from accel_asr.job.schema import Beam, VocabularySize, key
from accel_asr.job.values import ModelSource
from accel_asr.models.biasing.options import BiasSection
from accel_asr.models.pretrained.options import Lora


class FunasrOptions(ModelSection):
    """The job's [model] section. "Config" below means FunASR's YAML description of the model.

    A key whose description starts with "SenseVoice" or "Nano" (Fun-ASR-Nano) is refused for the other models.
    """

    pretrained: ModelSource = key(
        ..., "The model is loaded from this folder or hub id. A `config.yaml` alone gives a model with random weights."
    )
    hub: Literal["ms", "hf"] | None = key(
        None,
        "The `pretrained` model is downloaded from this hub: `ms` is ModelScope, and `hf` is Hugging Face. Without "
        "this key, nothing is downloaded.",
    )
    trust_remote_code: bool = key(False, "`true` runs the `model.py` in the model's folder.")
    config: dict[str, Any] = key(
        {}, "This table overrides the model's keys in FunASR's config, as in `config.encoder_conf.dropout_rate = 0.2`."
    )
    lora: Lora = key(
        None,
        "A table such as `{ rank = 16 }` trains LoRA adapters on a frozen base. Its keys are under `[model.lora]`.",
    )
    batch_norm: Literal["update", "fixed"] = key(
        "update", "`update` updates the running statistics of batch normalisation. `fixed` keeps the pretrained ones."
    )
    vocabulary_size: VocabularySize = key(
        5000, "If FunASR's config has no tokens, at most this many subwords are built from the transcripts."
    )
    allow_unknown: bool = key(
        False, "`true` trains on text outside the vocabulary as `<unk>`. By default such rows are left out."
    )
    language: str = key(
        "zh", "SenseVoice uses this language for rows that have no `text_language` or `language` field."
    )
    emotion: str = key("NEUTRAL", "SenseVoice uses this emotion for rows that have no `emo_target` field.")
    event: str = key("Speech", "SenseVoice uses this audio event for rows that have no `event_target` field.")
    itn: bool = key(
        False,
        "SenseVoice uses this value for rows that have no `with_or_wo_itn` field. `true` means that their text has "
        "punctuation and numerals.",
    )
    prompt: str = key("语音转写：", "Nano uses this prompt for rows that have no `messages` or `prompt` field.")


class FunasrDecoding(BiasSection):
    """The job's [decode] section for the `funasr` family."""

    beam: Beam = key(10, "The `beam` and `ctc-beam` methods keep this many hypotheses.")
    language: str = key("auto", "SenseVoice decodes in this language. `auto` detects the language.")
    tags: bool = key(
        False,
        "SenseVoice starts its text with tags for the language, emotion, event and inverse text normalisation. `true` "
        "keeps them.",
    )
