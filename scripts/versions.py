"""Prints constraints for pip: the lowest versions that setup.cfg allows, or the versions in this environment."""

import argparse
import configparser
import importlib.metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

SETUP = Path(__file__).parent.parent / "setup.cfg"
_TOOL_EXTRAS = ("test", "dev")
_NOT_PINNED = ("accel-asr", "pip")
_GPU_LIBRARIES = ("cuda-", "nvidia-", "triton")  # prefixes of names; each build of torch chooses its own versions


def requirements() -> list[Requirement]:
    """Returns what setup.cfg requires for the package and its extras, without the tools for development."""
    setup = configparser.ConfigParser()
    setup.read(SETUP, encoding="utf-8")
    lines = setup["options"]["install_requires"].splitlines()
    for extra, text in setup["options.extras_require"].items():
        if extra not in _TOOL_EXTRAS:
            lines += text.splitlines()
    return [Requirement(line) for line in lines if line]


def lowest() -> dict[str, str]:
    """Returns the lower bound of each requirement that has one, by the name of its package."""
    return {
        canonicalize_name(requirement.name): bound.version
        for requirement in requirements()
        for bound in requirement.specifier
        if bound.operator == ">="
    }


def installed() -> dict[str, str]:
    """Returns the version of each package in this environment that the constraints should pin.

    A version is given without its build, such as torch's `+cpu`, so that it suits every platform.
    """
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        name = canonicalize_name(distribution.name)
        if name not in _NOT_PINNED and not name.startswith(_GPU_LIBRARIES):
            versions[name] = Version(distribution.version).public
    return versions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["lowest", "installed"])
    if parser.parse_args().which == "lowest":
        versions = lowest()
    else:
        print("# The versions that `make install` installs and the tests pass on. `make constraints` writes this file.")
        versions = installed()
    for name, version in sorted(versions.items()):
        print(f"{name}=={version}")


if __name__ == "__main__":
    main()
