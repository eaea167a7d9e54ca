import pytest

from jaxpt.system.files import locate
from jaxpt.tokenizer import load_tokenizer
from tests.corpus.stores import write_byte_tokenizer


@pytest.fixture(scope="session")
def bytewise(tmp_path_factory):
    """A tokenizer whose ids are the text's UTF-8 bytes, and 256 for the end."""
    return load_tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("bytewise")))


@pytest.fixture
def cache(tmp_path_factory):
    return locate(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory, so that files have short names."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
