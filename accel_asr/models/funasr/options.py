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

    pretrained: ModelSource = key(..., "A model's folder, a hub id, or a `config.yaml` alone, for random weights.")
    hub: Literal["ms", "hf"] | None = key(None, "Where a hub id is downloaded from: ms (ModelScope) or hf.")
    trust_remote_code: bool = key(False, "Run the `model.py` of the model's folder.")
    config: dict[str, Any] = key({}, "Changes to the network's keys, such as `config.encoder_conf.dropout_rate = 0.2`.")
    lora: Lora = key(None, "Train adapters on a frozen base, such as `{ rank = 16 }`.")
    batch_norm: Literal["update", "fixed"] = key("update", "fixed keeps batch normalisation's pretrained statistics.")
    vocabulary_size: VocabularySize = key(
        5000, "The largest number of subwords, if the config has no tokens and they are built from the text."
    )
    allow_unknown: bool = key(False, "Train on text outside the vocabulary as `<unk>`, in place of leaving it out.")
    language: str = key("zh", 'SenseVoice: the language of rows with no "text_language" or "language".')
    emotion: str = key("NEUTRAL", 'SenseVoice: the emotion of rows with no "emo_target".')
    event: str = key("Speech", 'SenseVoice: the audio event of rows with no "event_target".')
    itn: bool = key(False, 'SenseVoice: whether rows with no "with_or_wo_itn" have punctuation and numerals.')
    prompt: str = key("语音转写：", 'Nano: the prompt for rows with no "messages" or "prompt".')


class FunasrDecoding(BiasSection):
    """The job's [decode] section for the `funasr` family."""

    beam: Beam = key(10, "Hypotheses kept by `beam` and `ctc-beam`.")
    language: str = key("auto", "SenseVoice: the language to decode, or auto to detect it.")
    tags: bool = key(False, "SenseVoice: keep the tags of language, emotion, event and ITN before the text.")
