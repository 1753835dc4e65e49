"""What setup.cfg and constraints.txt say, against the source. `make test-lowest` runs these on the lower bounds."""

import ast
import importlib.metadata
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from accel_asr.data.audio import audio_io
from accel_asr.data.utterance import Utterance
from scripts import versions
from tests.data.audio.test_loading import encode, sweep
from tests.support import ROOT, command

# Import names that differ from the name of their package.
PACKAGES = {"yaml": "pyyaml", "piper": "piper-tts"}


def imported_modules():
    """The other libraries' modules that the package imports, each with a file that does."""
    found = {}
    for path in (ROOT / "accel_asr").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for module in modules_of(node):
                if module.partition(".")[0] not in {"accel_asr", *sys.stdlib_module_names}:
                    found[module] = path.relative_to(ROOT)
    return found


def modules_of(node):
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, names=names, level=0):
            return [f"{module}.{alias.name}" for alias in names]
        case ast.Call(func=ast.Name(id="import_extra"), args=[ast.Constant(value=module), *_]):
            return [module]
    return []


def package_of(module):
    library = module.partition(".")[0]
    return canonicalize_name(PACKAGES.get(library, library))


def declared():
    return {canonicalize_name(requirement.name): requirement.specifier for requirement in versions.requirements()}


def pins():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def test_every_imported_package_is_declared():
    modules = imported_modules()
    assert {"torch", "peft"} <= modules.keys()
    packages = declared()
    assert {module: path for module, path in modules.items() if package_of(module) not in packages} == {}


def test_every_requirement_has_a_lower_bound():
    assert declared().keys() - versions.lowest().keys() == {"pydantic-core"}


def test_a_library_whose_private_names_are_imported_has_an_upper_bound():
    capped = {name for name, bounds in declared().items() if any(bound.operator == "<" for bound in bounds)}
    private = {package_of(module) for module in imported_modules() if "._" in module}
    assert private and private <= capped


def test_the_constraints_pin_every_requirement_within_its_bounds():
    pinned = {pin.name: next(iter(pin.specifier)).version for pin in pins()}
    for name, bounds in declared().items():
        assert name in pinned and pinned[name] in bounds, f"Install {name}{bounds}, and run `make constraints`."


def test_the_constraints_name_no_source_and_no_build():
    for pin in pins():
        assert pin.url is None and "+" not in str(pin) and not pin.name.startswith("nvidia")


def test_the_written_constraints_leave_out_what_belongs_to_one_machine(tmp_path, monkeypatch):
    for name, version in {"torch": "2.13.0+cu126", "nvidia_cublas": "13.1", "PyYAML": "6.0", "accel_asr": "1"}.items():
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    distributions = list(importlib.metadata.distributions(path=[str(tmp_path)]))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: distributions)
    assert versions.installed() == {"torch": "2.13.0", "pyyaml": "6.0"}


@pytest.mark.parametrize("name", ["train", "resume", "evaluate", "check"])
def test_a_command_without_its_arguments_gets_a_usage_error(name):
    """typer 0.16 beside click 8.5 passed None to the command instead."""
    assert "Missing" in command(name, expect=2).err


def test_a_file_that_libsndfile_refuses_is_still_open_for_ffmpeg(tmp_path):
    """soundfile 0.12 closed the file."""
    encode("a.m4a", "aac", sweep(1))
    wave = audio_io.load(Utterance("a", str(tmp_path / "a.m4a"), "a"), 16_000)
    assert len(wave) == pytest.approx(16_000, abs=800)
