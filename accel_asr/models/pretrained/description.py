"""All of a pretrained model but its weights, as one asset of a checkpoint.

It is an archive, since transformers would take a folder with a config.json for its own, and load no weight from it.
"""

import io
import json
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

from accel_asr.errors import UserError
from accel_asr.models.pretrained.source import Source, transformers_silenced

_ABOUT = "about.json"
_KINDS = {
    "config": "AutoConfig",
    "extractor": "AutoFeatureExtractor",
    "tokenizer": "AutoTokenizer",
    "generation": "GenerationConfig",
}


@dataclass
class Description:
    about: dict[str, Any] = field(default_factory=dict)  # "name", "revision" for a hub's model, and a family's own
    config: Any = None
    extractor: Any = None
    tokenizer: Any = None
    generation: Any = None

    @classmethod
    def fetch(cls, source: Source) -> tuple["Description", Path]:
        """With the configuration only, and the folder to read the rest from."""
        folder = source.folder()
        about = {"name": folder.name}
        if isinstance(source.name, str):
            about = {"name": source.name.partition("@")[0], "revision": folder.name}
        config = source.read(folder, transformers.AutoConfig, "config.json")
        if getattr(config, "quantization_config", None):
            raise UserError(f"{source} is quantised, and so cannot be trained. Give the model that it was made from.")
        config.name_or_path = about["name"]
        return cls(about, config), folder

    @property
    def pin(self) -> str | None:
        return f"{self.about['name']}@{self.about['revision']}" if "revision" in self.about else None

    def to_bytes(self) -> bytes:
        content, present = io.BytesIO(), [name for name in _KINDS if getattr(self, name) is not None]
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(content, "w") as archive, transformers_silenced():
            for name in present:
                getattr(self, name).save_pretrained(Path(folder) / name)
            (Path(folder) / _ABOUT).write_text(json.dumps(self.about))
            for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())  # with no date, so that it repeats
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Description":
        with tempfile.TemporaryDirectory() as name, transformers_silenced():
            zipfile.ZipFile(io.BytesIO(content)).extractall(folder := Path(name))
            parts = {
                part: getattr(transformers, kind).from_pretrained(
                    folder / part, **({} if part == "generation" else {"trust_remote_code": False})
                )
                for part, kind in _KINDS.items()
                if (folder / part).is_dir()
            }
            return cls(json.loads((folder / _ABOUT).read_text()), **parts)
