"""The job keys that the pretrained families share, and helpers that read those keys before they are validated.

A job is the TOML file that configures a run, and a family is the code for one kind of model.
The helpers serve `Family.defaults`, which sees the [model] section as the user wrote it.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from accel_asr.job import DecodeSection, ModelSection, Section
from accel_asr.job.schema import Beam, Fraction, key
from accel_asr.job.values import ModelSource, Names, split_at_commas
from accel_asr.utils import patterns


class LoraSection(Section):
    """The table `model.lora`. A part is a top-level module of the network, such as `encoder`."""

    rank: Annotated[int, Field(gt=0, le=4096)] = key(16, "The adapters' rank.")
    alpha: PositiveFloat | None = key(None, "An adapter's output is scaled by alpha / rank. Default: twice the rank.")
    dropout: Fraction = key(0.0, "The dropout rate on an adapter's input.")
    parts: Names = key(
        [], "The parts of the model that get adapters, such as encoder. The default depends on the family."
    )
    layers: Names = key(
        [], "The linear layers to adapt, by their last name, such as q_proj. Default: all in the blocks."
    )

    @property
    def resolved_alpha(self) -> float:
        return self.alpha or 2 * self.rank


def _expand_boolean(value: Any) -> Any:
    """Turns `lora = true` into a table of defaults, and `lora = false` into no table."""
    if value is True:
        return {}
    if value is False:
        return None
    return value


Lora = Annotated[LoraSection | None, BeforeValidator(_expand_boolean)]


class PretrainedOptions(ModelSection):
    """The keys of [model] that every family built on transformers has."""

    lora: Lora = key(None, "Train adapters on a frozen base, such as `{ rank = 16 }`.")
    text_case: Literal["auto", "keep", "lower", "upper"] = key(
        "auto",
        "The letter case that transcripts are converted to. auto takes the case of a CTC model's or a transducer's "
        "vocabulary, if that has only one. Otherwise it lowers a corpus that is all in capitals.",
    )
    dropout: Fraction | None = key(None, "Replaces each of the pretrained model's dropout rates.")
    layerdrop: Fraction = key(0.0, "The chance that training skips a block. FSDP and DeepSpeed do not allow it.")
    allow_pickle: bool = key(False, "Read the tensors of a `pytorch_model.bin` where there is no safetensors file.")


class OneModelOptions(PretrainedOptions):
    """The keys of [model] for a family that starts from a single pretrained model."""

    pretrained: ModelSource = key(..., "A hub id, with an optional `@revision`, or a folder.")


class BeamSection(DecodeSection):
    """The keys of [decode] for a model that can decode with beam search."""

    beam: Beam = key(5, "The number of hypotheses that the `beam` method keeps.")


def parse_names(value: object) -> list[str]:
    """Returns the names in an unvalidated list or comma-separated text. Invalid entries are left for validation."""
    names = split_at_commas(value)
    if not isinstance(names, list):
        return []
    return [name for name in names if isinstance(name, str)]


def find_covered_parts(value: object, parts: Iterable[str]) -> list[str]:
    """Returns the `parts` that a pattern covers whole. `value` holds the patterns, as `model.freeze` does.

    For example, `llm`, `llm.` and `llm.*` all cover the part "llm", but `llm.lm_head` does not.
    """
    user_patterns = parse_names(value)
    return [part for part in parts if any(patterns.matches(pattern, f"{part}.") for pattern in user_patterns)]


def uses_lora(model: Mapping[str, Any]) -> bool:
    """Returns whether an unvalidated [model] section asks for LoRA."""
    return model.get("lora", False) is not False  # an empty table asks for LoRA with its defaults
