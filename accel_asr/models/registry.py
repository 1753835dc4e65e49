"""The table of the built-in model families, and finding a family by its name or by a pretrained model.

A family is the code for one kind of model, and `family.py` defines its protocol. To add a built-in family, give it a
folder beside this file and a row in `FAMILIES`.
This module imports no family until one is asked for, so `--help`, `status` and `report` can use it without torch.
"""

import importlib
import logging
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from accel_asr.errors import UserError, import_extra
from accel_asr.utils.text import format_list

if TYPE_CHECKING:
    from accel_asr.models.family import Family

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Extra(NamedTuple):
    """An optional group of dependencies, as in `pip install "accel-asr[NAME]"`."""

    name: str
    module: str  # a module that comes with the extra and is quick to import. It shows that the extra is installed.


@dataclass(frozen=True)
class FamilyRow:
    """What is known about a built-in family without importing it."""

    class_path: str  # as "module:Class"
    extra: Extra | None = None
    is_pretrained: bool = True  # False for a family that trains from scratch
    model_types: tuple[str, ...] = ()  # the values of `model_type` in a transformers config.json that select it
    encoder_is_a_model: bool = False  # whether `model.encoder` names a pretrained model, and not a user's class
    # For a family that otherwise joins several models: the class for a job that names just one, in `model.pretrained`.
    one_model_class_path: str | None = None


_PRETRAINED_EXTRA = Extra("pretrained", module="transformers")
# The model types that transformers' AutoModelForCTC loads.
_CTC_MODEL_TYPES = (
    *("wav2vec2", "wav2vec2-bert", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio", "sew", "sew-d"),
    *("unispeech", "unispeech-sat", "parakeet_ctc", "lasr_ctc", "omniasr_ctc", "granite_speech5_ctc"),
)

FAMILIES = {
    "conformer": FamilyRow("accel_asr.models.conformer.family:ConformerFamily", is_pretrained=False),
    "whisper": FamilyRow("accel_asr.models.whisper.family:WhisperFamily", _PRETRAINED_EXTRA, model_types=("whisper",)),
    "ctc": FamilyRow("accel_asr.models.ctc.family:CtcFamily", _PRETRAINED_EXTRA, model_types=_CTC_MODEL_TYPES),
    "transducer": FamilyRow(
        "accel_asr.models.transducer.family:TransducerFamily",
        _PRETRAINED_EXTRA,
        model_types=("parakeet_tdt", "parakeet_rnnt"),
    ),
    "seq2seq": FamilyRow("accel_asr.models.seq2seq.family:Seq2SeqFamily", _PRETRAINED_EXTRA, model_types=("canary",)),
    "speech-llm": FamilyRow(
        "accel_asr.models.speech_llm.family:SpeechLlmFamily",
        _PRETRAINED_EXTRA,
        model_types=("qwen3_asr", "granite_speech", "granite_speech_plus"),
        encoder_is_a_model=True,
        one_model_class_path="accel_asr.models.audio_llm.family:AudioLlmFamily",
    ),
    "funasr": FamilyRow("accel_asr.models.funasr.family:FunasrFamily", Extra("funasr", module="omegaconf")),
}

# The optional libraries that families compute with. A run records the versions of those that it has imported.
FAMILY_LIBRARIES = ("transformers", "peft", "funasr")

_TRANSFORMERS_CONFIG = "config.json"
_FUNASR_CONFIG = "config.yaml"
ADAPTER_CONFIG = "adapter_config.json"  # of a peft adapter
_CLASS_REFERENCE = re.compile(r"(?P<module>\w+(?:\.\w+)*):(?P<name>\w+)")  # such as "my.module:MyFamily"


def find_row(family: object) -> FamilyRow | None:
    """Returns the row for a value of `model.family`, which need not be valid, or None if it is no built-in family."""
    return FAMILIES.get(family) if isinstance(family, str) else None


def is_class_reference(value: object) -> bool:
    """Returns whether a value of a job is meant as a user's class, as in "my.module:MyFamily"."""
    return isinstance(value, str) and ":" in value


def user_classes(model: Mapping[str, Any]) -> list[str]:
    """Returns the user's classes that a [model] section names. The section need not be validated.

    `model.family` may name such a class. So may `model.encoder`, except in a family where it names a pretrained model.
    """
    row = find_row(model.get("family"))
    keys = ["family"] if row is not None and row.encoder_is_a_model else ["family", "encoder"]
    return [model[key] for key in keys if is_class_reference(model.get(key))]


def import_class(reference: str, base: type[T], code_dir: Path | None, place: str) -> type[T]:
    """Imports the subclass of `base` that `reference` names as "module:Class".

    The module may be on Python's path or in `code_dir`. Error messages start with `place`, which names the setting.
    `code_dir` is appended to `sys.path`, and stays there.
    """
    parts = _CLASS_REFERENCE.fullmatch(reference)
    if not parts:
        raise UserError(f'{place} should look like "my.module:My{base.__name__}", not "{reference}".')
    if code_dir is not None and str(code_dir) not in sys.path:
        logger.debug("Adding %s to Python's path, to import %s.", code_dir, reference)
        sys.path.append(str(code_dir))
        importlib.invalidate_caches()  # or Python may miss a module that was written since it last listed the folder
    try:
        module = importlib.import_module(parts["module"])
    except ModuleNotFoundError as error:
        raise UserError(
            f'{place}: there is no module "{error.name}" in {code_dir} or on Python\'s path. '
            "If the code is elsewhere, add --set model.code_dir=FOLDER."
        ) from None
    member = getattr(module, parts["name"], None)
    if not (isinstance(member, type) and issubclass(member, base)):
        raise UserError(f'{place}: {module.__file__} has no subclass of {base.__name__} named "{parts["name"]}".')
    return member


def import_family(name: object, code_dir: Path | None, place: str, has_pretrained: bool) -> "type[Family]":
    """Imports the class that a value of `model.family` names: a built-in family, or a user's class in `code_dir`.

    `has_pretrained` says whether the job has the key `model.pretrained`.
    """
    from accel_asr.models.family import Family

    row = find_row(name)
    if row is None and not is_class_reference(name):
        raise UserError(
            f'{place} should be one of {format_list(FAMILIES)}, or like "my.module:MyFamily", not "{name}".'
        )
    if row is not None and row.extra is not None:
        import_extra(row.extra.module, row.extra.name)
    reference = str(name) if row is None else row.class_path
    if row is not None and row.one_model_class_path and has_pretrained:
        reference = row.one_model_class_path
    return import_class(reference, Family, code_dir, place)  # type: ignore[type-abstract]


def has_model_config(folder: Path) -> bool:
    """Returns whether the folder has the config file of a pretrained model, or of an adapter for one."""
    return any((folder / name).is_file() for name in (_TRANSFORMERS_CONFIG, _FUNASR_CONFIG, ADAPTER_CONFIG))


def family_of_model_type(model_type: str) -> str | None:
    """Returns the name of the family that takes a `model_type` of transformers, or None if there is none."""
    return next((name for name, row in FAMILIES.items() if model_type in row.model_types), None)


def refuse_nemo_file(source: Path | str, setting: str) -> None:
    """Raises `UserError` for a model in NeMo's own format, which is an archive of pickles."""
    if str(source).lower().endswith(".nemo"):
        raise UserError(
            f"{setting}: {source} is in NeMo's format, which is not read. "
            "Give a hub id or a folder in transformers' format, such as nvidia/parakeet-tdt-0.6b-v3."
        )


def family_for_pretrained(source: Path | str, setting: str, names_a_hub: bool = False) -> str:
    """Returns the name of the family that takes a pretrained model, which is a local path or a hub id.

    `setting` says where the user gave the model, for error messages. `names_a_hub` says whether the user also set
    `model.hub`, a key that only FunASR's models have.
    """
    refuse_nemo_file(source, setting)
    # A local model is a `Path`, and a hub id is a `str`. A transformers model is always a folder with a config.json. A
    # single file, or a config.yaml, means FunASR.
    if isinstance(source, Path) and (source.is_file() or (source / _FUNASR_CONFIG).is_file()):
        return "funasr"
    if isinstance(source, str) and names_a_hub:
        return "funasr"

    import_extra(_PRETRAINED_EXTRA.module, _PRETRAINED_EXTRA.name)
    from accel_asr.models.pretrained.source import read_model_type

    model_type = read_model_type(source, setting)
    if name := family_of_model_type(model_type):
        logger.debug("%s has the model type %s, so its family is %s.", source, model_type, name)
        return name
    known_types = [known for row in FAMILIES.values() for known in row.model_types]
    raise UserError(
        f"{setting}: {source} is a {model_type} model, which no family takes. "
        f"Give a model of one of these types: {', '.join(known_types)}."
    )
