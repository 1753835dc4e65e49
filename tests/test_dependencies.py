"""What setup.cfg and constraints.txt say, against the source. `make test-lowest` runs these on the lower bounds."""

import ast
import functools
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
# The standard library documents these, in spite of their underscore.
DOCUMENTED_NAMES = {"_exit", "_replace", "_asdict", "_fields", "_make", "_field_defaults"}


@functools.cache
def package_sources():
    """The syntax tree of each file of the package, by its path."""
    paths = sorted((ROOT / "accel_asr").rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def imported_modules():
    """The other libraries' modules that the package imports, each with a file that does."""
    importers = {}
    for path, tree in package_sources().items():
        for node in ast.walk(tree):
            for module in filter(is_of_another_library, modules_of(node)):
                importers[module] = path
    return importers


def is_of_another_library(module):
    return module.partition(".")[0] not in {"accel_asr", *sys.stdlib_module_names}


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


def is_private(name):
    return name.isidentifier() and name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED_NAMES


def library_confined_to(path):
    """The library whose private names this file may use: torch for torch_private.py, and None for most files."""
    return path.stem.removesuffix("_private") if path.stem.endswith("_private") else None


def defined_names(tree):
    """The names of a file's functions, classes and variables, and of the attributes that it sets on `self`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store())
            ):
                names.add(name)
    return names


def find_foreign_private_names(tree, package_names):
    """The private attributes, arguments and keys that a file uses but that are not ours, with their lines.

    Types are not known here, so a name is ours if this file defines it. On `self`, `super()` or a class, it may also
    come from a base class in another file, and so be any of `package_names`.
    """
    file_names = defined_names(tree)
    uses = []
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super")), attr=name):
                known_names = package_names
            case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner[0].isupper() and owner in package_names:
                known_names = package_names
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.Subscript(slice=ast.Constant(value=str(name)))
                | ast.Call(func=ast.Name(id="getattr" | "setattr" | "hasattr"), args=[_, ast.Constant(value=name), *_])
            ):
                known_names = file_names
            case _:
                continue
        if is_private(name) and name not in known_names:
            uses.append((node.lineno, name))
    return uses


def find_private_imports(tree):
    """The private modules and names that a file imports from other libraries, with their lines."""
    uses = []
    for node in ast.walk(tree):
        for module in filter(is_of_another_library, modules_of(node)):
            if any(is_private(part) for part in module.split(".")):
                uses.append((node.lineno, module))
    return uses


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


def test_a_librarys_private_names_are_used_only_in_its_own_module():
    package_names = set().union(*map(defined_names, package_sources().values()))
    misplaced = []
    for path, tree in package_sources().items():
        library = library_confined_to(path)
        uses = [(line, module) for line, module in find_private_imports(tree) if package_of(module) != library]
        if library is None:
            uses += find_foreign_private_names(tree, package_names)
        misplaced += [f"{path}:{line}: {name}" for line, name in uses]
    assert not misplaced, "Put each of these behind a function in <library>_private.py:\n" + "\n".join(misplaced)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import torch._dynamo", ["torch._dynamo"]),
        ("from torch.utils._pytree import tree_map", ["torch.utils._pytree.tree_map"]),
        ("from torch.nn.modules.batchnorm import _BatchNorm", ["torch.nn.modules.batchnorm._BatchNorm"]),
        ("torch._foreach_copy_(a, b)", ["_foreach_copy_"]),
        ("model._no_split_modules = []", ["_no_split_modules"]),
        ("getattr(model, '_lengths', None)", ["_lengths"]),
        ("state['_growth_tracker']", ["_growth_tracker"]),
        ("Config(_attn_implementation='sdpa')", ["_attn_implementation"]),
        ("self._modules.clear()", ["_modules"]),
        ("module._inherited", ["_inherited"]),
        ("self._inherited(); super()._inherited()", []),
        ("def _helper(other): other._helper()", []),
        ("os._exit(0); row._replace(a=1); torch.__version__", []),
    ],
)
def test_the_scan_tells_a_librarys_private_names_from_ours(code, expected):
    tree = ast.parse(code)
    uses = find_private_imports(tree) + find_foreign_private_names(tree, package_names={"_inherited"})
    assert [name for _, name in uses] == expected


def test_each_module_of_private_names_has_its_test():
    for path in filter(library_confined_to, package_sources()):
        assert (ROOT / "tests" / path.relative_to("accel_asr").with_name(f"test_{path.name}")).is_file()


def test_a_library_whose_private_names_are_used_has_an_upper_bound():
    capped = {name for name, bounds in declared().items() if any(bound.operator == "<" for bound in bounds)}
    private = {library_confined_to(path) for path in package_sources()} - {None}
    assert {"torch", "accelerate", "deepspeed"} <= private <= capped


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
