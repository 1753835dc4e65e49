"""A pretrained model's description: everything but its weights, such as its config and its tokenizer.

Every checkpoint stores the description as one zip archive, so that it can rebuild the network without the original
model. Loose files would not do: transformers would take a checkpoint with a config.json for a model of its own, and
would load none of its weights.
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
from accel_asr.models.pretrained.source import Source, load_feature_extractor, transformers_silenced

_METADATA_FILE = "about.json"
# The fields of `Description` that transformers saves. Each has a folder of that name in the archive.
_COMPONENTS = ("config", "extractor", "tokenizer", "generation")


@dataclass(frozen=True)
class Description:
    """The components of a pretrained model. A component is None if the model lacks it or the run does not need it."""

    # Has the model's "name" and, if it is from the hub, its "revision". It may hold other JSON values too.
    metadata: dict[str, Any] = field(default_factory=dict)
    config: Any = None
    extractor: Any = None  # the feature extractor
    tokenizer: Any = None
    generation: Any = None  # the GenerationConfig

    @classmethod
    def read_config(cls, source: Source, folder: Path) -> "Description":
        """Returns a description with only the model's name and config. `folder` is the result of `source.folder()`."""
        if isinstance(source.name, str):
            # A string is a hub id. The hub's cache names the folder after the revision's commit hash.
            metadata = {"name": source.name.partition("@")[0], "revision": folder.name}
        else:
            metadata = {"name": folder.name}
        config = source.read_config(folder)
        if getattr(config, "quantization_config", None):
            raise UserError(f"{source} is quantised, and so cannot be trained. Give the model that it was made from.")
        config.name_or_path = metadata["name"]  # in place of a path on this machine
        return cls(metadata, config)

    @property
    def pinned_id(self) -> str | None:
        """The hub id with the exact revision, as in "owner/name@hash". It is None for a model from a local folder."""
        if "revision" not in self.metadata:
            return None
        return f"{self.metadata['name']}@{self.metadata['revision']}"

    def to_bytes(self) -> bytes:
        """Returns the zip archive. The same description always gives the same bytes."""
        content = io.BytesIO()
        with tempfile.TemporaryDirectory() as temporary, transformers_silenced():
            folder = Path(temporary)
            for name in _COMPONENTS:
                component = getattr(self, name)
                if component is not None:
                    component.save_pretrained(folder / name)
            (folder / _METADATA_FILE).write_text(json.dumps(self.metadata))
            with zipfile.ZipFile(content, "w") as archive:
                for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                    entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())  # gets a fixed date, not the file's
                    archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Description":
        """Reads an archive that `to_bytes` wrote."""
        with tempfile.TemporaryDirectory() as temporary, transformers_silenced():
            folder = Path(temporary)
            zipfile.ZipFile(io.BytesIO(content)).extractall(folder)
            return cls(
                metadata=json.loads((folder / _METADATA_FILE).read_text()),
                config=_load(transformers.AutoConfig, folder / "config", trust_remote_code=False),
                extractor=load_feature_extractor(folder / "extractor") if (folder / "extractor").is_dir() else None,
                tokenizer=_load(transformers.AutoTokenizer, folder / "tokenizer", trust_remote_code=False),
                generation=_load(transformers.GenerationConfig, folder / "generation"),
            )


def description_file(key: str) -> str:
    """Returns the name of the checkpoint's file that describes the model named by `model.KEY`."""
    return f"{key}.zip"


def _load(component_class: Any, folder: Path, **options: bool) -> Any:
    """Loads one component from its folder, or returns None if the archive lacks it."""
    return component_class.from_pretrained(folder, **options) if folder.is_dir() else None
