"""Rewrites the tables of job keys in docs/job.md from the pydantic schemas. The text above them is kept.

python -m scripts.job_reference
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from accel_asr.job import AugmentSection, DecodeSection, Job, ModelSection, Section
from accel_asr.job.source import SECTIONS
from accel_asr.job.values import Interval
from accel_asr.models.audio_llm.options import AudioLlmOptions
from accel_asr.models.biasing.options import BiasSection
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.conformer.family import ConformerFamily
from accel_asr.models.ctc.options import CtcDecoding, CtcOptions
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions
from accel_asr.models.pretrained.options import BeamSection, LoraSection, PretrainedOptions
from accel_asr.models.seq2seq.options import Seq2SeqOptions
from accel_asr.models.speech_llm.options import SpeechLlmOptions
from accel_asr.models.transducer.options import TransducerOptions
from accel_asr.models.whisper.options import WhisperAugment, WhisperDecoding, WhisperOptions

PAGE = Path(__file__).parent.parent / "docs" / "job.md"
MARK = "<!-- Written by scripts/job_reference.py from here on. -->\n"


class Table(NamedTuple):
    """One table of the page. It lists the keys that `schema` adds to `parent`, or describes differently."""

    title: str
    schema: type[BaseModel]
    parent: type[BaseModel] = Section
    note: str = ""  # a sentence between the title and the table


# The tables of the model families' own keys, by the section of the job whose table they follow.
_FAMILY_TABLES = {
    "model": [
        Table("[model] for `conformer`", ConformerFamily.Options, ModelSection),
        Table(
            "[model] for `whisper`, `ctc`, `transducer`, `seq2seq` and `speech-llm`", PretrainedOptions, ModelSection
        ),
        Table("[model] for `whisper`", WhisperOptions, PretrainedOptions),
        Table("[model] for `ctc`", CtcOptions, PretrainedOptions),
        Table("[model] for `transducer`", TransducerOptions, PretrainedOptions),
        Table("[model] for `seq2seq`", Seq2SeqOptions, PretrainedOptions),
        Table("[model] for `speech-llm` with a published model", AudioLlmOptions, PretrainedOptions),
        Table("[model] for `speech-llm` with an encoder and a language model", SpeechLlmOptions, PretrainedOptions),
        Table(
            "[model] for `funasr`",
            FunasrOptions,
            ModelSection,
            "The keys for SenseVoice and for Nano (Fun-ASR-Nano) are refused for other models.",
        ),
        Table("[model.lora]", LoraSection, Section),
    ],
    "augment": [
        Table(
            "[augment] for the built-in families except `funasr`",
            SpecAugmentSection,
            AugmentSection,
            "These keys set SpecAugment. A FunASR model takes its SpecAugment from its own config.",
        ),
        Table("[augment] for `whisper`", WhisperAugment, SpecAugmentSection),
    ],
    "decode": [
        Table("[decode] for `conformer`, `ctc`, `transducer` and `funasr`", BiasSection, DecodeSection),
        Table("[decode] for `conformer`", ConformerFamily.Decode, BiasSection),
        Table("[decode] for `ctc`", CtcDecoding, BiasSection),
        Table("[decode] for `whisper`, `transducer`, `seq2seq` and `speech-llm`", BeamSection, DecodeSection),
        Table("[decode] for `whisper`", WhisperDecoding, BeamSection),
        Table("[decode] for `funasr`", FunasrDecoding, BiasSection),
    ],
}


def _format_default(section: str, key: str, field: FieldInfo, schema: type[BaseModel]) -> str:
    """Returns the text of a key's "Default" column."""
    if f"{section}.{key}" in ConformerFamily.defaults({}):  # the family fills these in, and not the schema
        return "by size" if section == "model" else "by family"
    if field.is_required():
        return "by size" if schema is ConformerFamily.Options else "required"
    value = str(field.default) if isinstance(field.default, Interval) else field.default
    if value in (None, [], {}):
        return ""
    return f"`{json.dumps(value, ensure_ascii=False)}`"


def _format_table(table: Table, section: str) -> list[str]:
    """Returns the table's lines of Markdown. `section` is the job's section, and is empty for the top-level keys."""
    lines = ["", f"### {table.title}", ""]
    if table.note:
        lines += [table.note, ""]
    lines += ["| Key | Default | Meaning |", "|---|---|---|"]
    inherited_descriptions = {key: field.description for key, field in table.parent.model_fields.items()}
    for key, field in table.schema.model_fields.items():
        has_its_own_table = not section and key in SECTIONS
        if has_its_own_table or inherited_descriptions.get(key) == field.description:
            continue
        meaning = str(field.description).replace("\n", "<br>")  # a Markdown cell cannot hold a newline
        lines.append(f"| `{key}` | {_format_default(section, key, field, table.schema)} | {meaning} |")
    return lines


def page() -> str:
    """Returns what docs/job.md should hold: its present text up to MARK, and then the tables."""
    lines = _format_table(Table("Top level", Job), section="")
    for section in SECTIONS:
        schema: Any = Job.model_fields[section].annotation
        for table in [Table(f"[{section}]", schema), *_FAMILY_TABLES.get(section, [])]:
            lines += _format_table(table, section)
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
