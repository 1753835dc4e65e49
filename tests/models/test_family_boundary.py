"""Only `models/` knows the model families. The rest of the package reaches them through the `Family` protocol."""

import ast

import pytest

from accel_asr.models.registry import FAMILIES
from tests.support import ROOT

PACKAGE = ROOT / "accel_asr"
# The FunASR config translator and the demo are each about one family. These are prefixes of paths in the package.
EXEMPT = ("models/", "cli/demo", "cli/init/translation", "cli/init/funasr_config")
# The default of `model.family` is part of the job's schema, which lies below `models/`.
SCHEMA_DEFAULT = ("job/schema.py", "conformer")

FAMILY_FOLDERS = [row.class_path.rpartition(".family:")[0] for row in FAMILIES.values()] + [
    "accel_asr.models.pretrained",
    "accel_asr.models.prompted",
    "accel_asr.models.audio_llm",
]
# An identifier may contain "ctc", which is also a loss, and "funasr", which is also a format of manifests.
NAME_FRAGMENTS = [name.replace("-", "") for name in FAMILIES if name not in ("ctc", "funasr")]


def find_family_names(source):
    """Returns what names a family in the code: imports of its folder, its name as a string, and identifiers.

    Docstrings, comments and messages may mention a family within a sentence.
    """
    names = []
    for node in ast.walk(ast.parse(source)):
        names += [module for module in imported_modules(node) if is_in_family_folder(module)]
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value in FAMILIES or is_in_family_folder(node.value):
                names.append(node.value)
        elif not isinstance(node, ast.alias):
            identifiers = [getattr(node, field, None) for field in ("id", "attr", "name", "arg")]
            names += [name for name in identifiers if isinstance(name, str) and contains_family_name(name)]
    return names


def imported_modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def is_in_family_folder(module):
    return any(f"{module}.".startswith(f"{folder}.") for folder in FAMILY_FOLDERS)


def contains_family_name(identifier):
    return any(fragment in identifier.lower().replace("_", "") for fragment in NAME_FRAGMENTS)


def test_no_module_outside_models_names_a_family():
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    mentions = [
        (module, name)
        for module, path in sorted(paths.items())
        if not module.startswith(EXEMPT)
        for name in find_family_names(path.read_text(encoding="utf-8"))
    ]
    assert mentions == [SCHEMA_DEFAULT]


@pytest.mark.parametrize(
    "source",
    [
        'if job.model.family == "ctc": pass',
        'LIMITS = {"speech-llm": 30}',
        "from accel_asr.models.ctc.family import Network",
        "from accel_asr.models import ctc",
        "import accel_asr.models.pretrained.lora",
        'import_module("accel_asr.models.ctc.export")',
        "def is_speech_llm(job): pass",
        "limit = family.WHISPER_SECONDS",
    ],
)
def test_the_scan_finds_each_way_to_name_a_family(source):
    assert find_family_names(source)
