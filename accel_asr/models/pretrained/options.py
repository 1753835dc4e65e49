"""The job keys that the pretrained families share."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from accel_asr.job import DecodeSection, ModelSection, Section
from accel_asr.job.schema import Beam, Fraction, key
from accel_asr.job.values import ModelSource, Names


class LoraSection(Section):
    rank: Annotated[int, Field(gt=0, le=4096)] = key(16, "The adapters' rank.")
    alpha: PositiveFloat | None = key(None, "Their output is scaled by alpha / rank. Default: twice the rank.")
    dropout: Fraction = key(0.0, "On their input.")
    parts: Names = key([], "The parts that get adapters. Default: the family's.")
    layers: Names = key([], "The last names of the linear layers to adapt, such as q_proj. Default: all in the blocks.")


def _as_table(value: Any) -> Any:
    return {} if value is True else None if value is False else value


Lora = Annotated[LoraSection | None, BeforeValidator(_as_table)]


class PretrainedOptions(ModelSection):
    lora: Lora = key(None, "Train adapters on a frozen base, such as `{ rank = 16 }`.")
    text_case: Literal["auto", "keep", "lower", "upper"] = key(
        "auto", "The transcripts' letter case. auto follows a CTC vocabulary; elsewhere it lowers all-capital corpora."
    )
    dropout: Fraction | None = key(None, "Replaces each of the pretrained model's dropout rates.")
    layerdrop: Fraction = key(0.0, "The chance that training skips a block. Not under FSDP or DeepSpeed.")
    allow_pickle: bool = key(False, "Read the tensors of a `pytorch_model.bin` where there is no safetensors file.")


class OneModelOptions(PretrainedOptions):
    pretrained: ModelSource = key(..., "A hub id, with an optional `@revision`, or a folder.")


class BeamSection(DecodeSection):
    beam: Beam = key(5, "Hypotheses kept by `beam`.")
