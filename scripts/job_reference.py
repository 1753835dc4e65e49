"""Write the tables of keys in `docs/job.md` from the schema.

python -m scripts.job_reference
"""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from accel_asr.job.source import SECTIONS
from accel_asr.job.values import Interval
from accel_asr.models.conformer.family import ConformerFamily
from accel_asr.models.registry import schema_of

PAGE = Path(__file__).parent.parent / "docs" / "job.md"
MARK = "<!-- Written by scripts/job_reference.py from here on. -->\n"


def _table(title: str, schema: type[BaseModel], prefix: str) -> Iterator[str]:
    yield f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
    by_size = ConformerFamily.defaults({})
    for name, field in schema.model_fields.items():
        if prefix or name not in SECTIONS:
            value = str(field.default) if isinstance(field.default, Interval) else field.default
            if prefix + name in by_size or (field.is_required() and prefix == "model."):
                default = "by size"
            else:
                default = (
                    "required" if field.is_required() else "" if value in (None, [], {}) else f"`{json.dumps(value)}`"
                )
            yield f"| `{name}` | {default} | {field.description} |"


def page() -> str:
    schema = schema_of(ConformerFamily)
    lines = list(_table("Top level", schema, ""))
    for name in SECTIONS:
        lines += _table(f"[{name}]", schema.model_fields[name].annotation, f"{name}.")  # type: ignore[arg-type]
    return PAGE.read_text(encoding="utf-8").split(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
