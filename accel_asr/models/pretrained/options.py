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

    rank: Annotated[int, Field(gt=0, le=4096)] = key(16, "The adapters' matrices have this rank.")
    alpha: PositiveFloat | None = key(
        None, "An adapter's output is scaled by `alpha / rank`. The default is twice the rank."
    )
    dropout: Fraction = key(0.0, "This dropout rate applies to an adapter's input.")
    parts: Names = key(
        [], "These parts of the model get adapters, such as `encoder`. The default depends on the family."
    )
    layers: Names = key(
        [],
        "These linear layers get adapters. Give the last piece of each name, such as `q_proj`. The default is all "
        "linear layers in the blocks.",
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

    lora: Lora = key(
        None,
        "A table such as `{ rank = 16 }` trains LoRA adapters on a frozen base. Its keys are under `[model.lora]`.",
    )
    text_case: Literal["auto", "keep", "lower", "upper"] = key(
        "auto",
        "Transcripts are converted to this letter case: `lower`, `upper`, or `keep` for no change. `auto` follows the "
        "first rule that applies:\n"
        "• A CTC model or a transducer whose vocabulary is all upper case or all lower case gets transcripts to "
        "match.\n"
        "• A model with subwords gets lower case if the corpus is all in capitals, because its tokenizer would split "
        "capitals almost letter by letter.\n"
        "• Any other model gets the transcripts unchanged.\n"
        'With `vocabulary = "new"`, `auto` converts nothing.',
    )
    dropout: Fraction | None = key(None, "This rate replaces all dropout rates of the pretrained model.")
    layerdrop: Fraction = key(
        0.0, "Training skips each block with this probability. Under FSDP and DeepSpeed it must be 0."
    )
    allow_pickle: bool = key(
        False, "`true` reads the weights from `pytorch_model.bin` if the model has no safetensors file."
    )


class OneModelOptions(PretrainedOptions):
    """The keys of [model] for a family that starts from a single pretrained model."""

    pretrained: ModelSource = key(
        ..., "The model is loaded from this folder or hub id. A hub id may end in `@revision`."
    )


class BeamSection(DecodeSection):
    """The keys of [decode] for a model that can decode with beam search."""

    beam: Beam = key(5, "The `beam` method keeps this many hypotheses.")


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
