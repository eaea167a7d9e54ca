import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Set before JAX is imported, here and in every process that a test starts.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("NO_GCE_CHECK", "true")


def pytest_configure(config):
    if config.option.markexpr == "gpu":  # The tests share the card with the commands they start.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["JAX_NUM_CPU_DEVICES"] = "8"
    if config.option.markexpr != "peers":
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["JAXPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def messages(caplog):
    """What jaxpt told the user, as `messages.text`."""
    from jaxpt.system.console import log

    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)


@pytest.fixture
def config(tmp_path):
    """The path of a small run's config. It trains into `tmp_path / "run"`."""
    from tests import toy

    return toy.write_config(tmp_path)


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    from tests import toy

    config = toy.write_config(tmp_path_factory.mktemp("finished"))
    toy.train(config)
    return config.with_name("run")


@pytest.fixture
def finished(_finished, tmp_path):
    """A copy of that run after its 12 steps, with checkpoints at 4, 8 and 12."""
    return shutil.copytree(_finished, tmp_path / "finished")
