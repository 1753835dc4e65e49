import pytest

from tests.funasr.small import Small


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return Small(tmp_path_factory.mktemp("funasr"))
