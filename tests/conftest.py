import os
import signal

import mlx_lm
import pytest
import stand_in_hub
import tiny

import mlx_mtp
from mlx_mtp.device import use_device

# Checking and timing the kernels on first use has tests of its own.
os.environ["MLX_MTP_CHECK"] = "0"
# Tests that load no model get the settings that `load` gives MLX.
use_device()
# A shell starts background jobs deaf to Ctrl-C, which several tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionfinish(session):
    """In CI a skip is a failure: it would hide a missing compiler or model."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nerror: tests were skipped, which CI does not allow", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    return tiny.write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session", params=["llama", "qwen"])
def folder(request):
    """Each family's checkpoint in turn, in float32. Copy it before changing it."""
    return request.getfixturevalue(f"{request.param}_folder")


@pytest.fixture(scope="session")
def llama(llama_folder):
    """`(model, tokenizer)`, shared by all tests: load your own to change either."""
    return mlx_mtp.load(llama_folder)


@pytest.fixture(scope="session")
def qwen(qwen_folder):
    return mlx_mtp.load(qwen_folder)


@pytest.fixture(scope="session")
def loaded(folder):
    """Each family's `(model, tokenizer)` in turn."""
    return mlx_mtp.load(folder)


@pytest.fixture(scope="session")
def stock(folder):
    """The same checkpoint as `loaded`, as mlx-lm loads it."""
    return mlx_lm.load(str(folder))


@pytest.fixture(scope="session")
def stripped(qwen_folder, tmp_path_factory):
    """`qwen_folder` as mlx-lm converts it, without its head. Copy it before changing it."""
    return tiny.convert(qwen_folder, tmp_path_factory.mktemp("converted") / "qwen", head=False)


@pytest.fixture
def hub(llama_folder, qwen_folder, tmp_path_factory, monkeypatch):
    """A Hub on loopback, with empty caches."""
    with stand_in_hub.serving(tmp_path_factory.mktemp("caches"), monkeypatch) as server:
        server.repos |= {"some/llama": llama_folder, "some/qwen": qwen_folder}
        yield server
