"""Write the tables of keys in `docs/job.md` from the schema.

python -m scripts.job_reference
"""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from accel_asr.job import AugmentSection, DecodeSection, Job, ModelSection, Section
from accel_asr.job.source import SECTIONS
from accel_asr.job.values import Interval
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.conformer.family import ConformerFamily
from accel_asr.models.ctc.family import CtcOptions
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions
from accel_asr.models.pretrained.options import BeamSection, LoraSection, PretrainedOptions
from accel_asr.models.speech_llm.options import SpeechLlmOptions
from accel_asr.models.whisper.options import WhisperAugment, WhisperDecoding, WhisperOptions

PAGE = Path(__file__).parent.parent / "docs" / "job.md"
MARK = "<!-- Written by scripts/job_reference.py from here on. -->\n"

# After a section: the title, the schema and the schema that it adds to.
_ADDITIONS: dict[str, list[tuple[str, type[BaseModel], type[BaseModel]]]] = {
    "model": [
        ("[model] for `conformer`", ConformerFamily.Options, ModelSection),
        ("[model] for `whisper`, `ctc` and `speech-llm`", PretrainedOptions, ModelSection),
        ("[model] for `whisper`", WhisperOptions, PretrainedOptions),
        ("[model] for `ctc`", CtcOptions, PretrainedOptions),
        ("[model] for `speech-llm`", SpeechLlmOptions, PretrainedOptions),
        ("[model] for `funasr`", FunasrOptions, ModelSection),
        ("[model.lora]", LoraSection, Section),
    ],
    "augment": [
        (
            "[augment] for the built-in families but `funasr`, whose config has its SpecAugment",
            SpecAugmentSection,
            AugmentSection,
        ),
        ("[augment] for `whisper`", WhisperAugment, SpecAugmentSection),
    ],
    "decode": [
        ("[decode] for `conformer`", ConformerFamily.Decode, DecodeSection),
        ("[decode] for `whisper` and `speech-llm`", BeamSection, DecodeSection),
        ("[decode] for `whisper`", WhisperDecoding, BeamSection),
        ("[decode] for `funasr`", FunasrDecoding, DecodeSection),
    ],
}


def _table(title: str, schema: type[BaseModel], section: str, parent: type[BaseModel] = Section) -> Iterator[str]:
    yield f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
    inherited = {name: field.description for name, field in parent.model_fields.items()}
    for name, field in schema.model_fields.items():
        if (section or name not in SECTIONS) and inherited.get(name) != field.description:
            value = str(field.default) if isinstance(field.default, Interval) else field.default
            if f"{section}.{name}" in ConformerFamily.defaults({}):
                default = "by size" if section == "model" else "by family"
            elif field.is_required():
                default = "by size" if schema is ConformerFamily.Options else "required"
            else:
                default = "" if value in (None, [], {}) else f"`{json.dumps(value)}`"
            yield f"| `{name}` | {default} | {field.description} |"


def page() -> str:
    lines = list(_table("Top level", Job, ""))
    for name in SECTIONS:
        lines += _table(f"[{name}]", Job.model_fields[name].annotation, name)  # type: ignore[arg-type]
        for title, schema, parent in _ADDITIONS.get(name, []):
            lines += _table(title, schema, name, parent)
    return PAGE.read_text(encoding="utf-8").split(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
