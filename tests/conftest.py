import os
import tempfile
from functools import cache

import pytest

USERS_ENVIRONMENT = dict(os.environ)

# Before the Hub's client is imported: no test may see the user's login, caches or namespace.
_hf_home = tempfile.TemporaryDirectory()
os.environ["HF_HOME"] = _hf_home.name
for _name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "TDAHUB_NAMESPACE"):
    os.environ.pop(_name, None)

# Whole builds, servers, browsers and transformers, by how a test's path begins.
SLOW = (
    *("benchmarks/", "cli/", "hub/", "leaderboard/", "explainers/wrappers/", "testing/"),
    *("test_docs", "test_tutorial", "test_pretrained", "results/test_pages"),
    *("training/test_ray_workers", "training/test_scheduler", "explainers/test_gradients"),
    *("explainers/test_unrolled", "explainers/test_model_kinds", "explainers/test_text_"),
    *("explainers/test_embedding", "explainers/test_index", "explainers/test_tokens_and_top"),
)


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(SLOW):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _home(tmp_path_factory):
    """One TDAHUB_HOME for all workers, so that each built-in benchmark is built once."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("TDAHUB_HOME", str(shared / "home"))
        yield


@pytest.fixture(scope="session")
def digits(_home):
    """``digits("class_detection")`` is that built-in benchmark. It is shared: do not change it."""
    from tdahub import Benchmark

    home = os.environ["TDAHUB_HOME"]
    return cache(lambda task: Benchmark.load_pretrained(f"digits_{task}", home))


@pytest.fixture
def users_environment():
    """The variables as they were before the tests hid the user's Hub cache and settings."""
    return USERS_ENVIRONMENT | {"TDAHUB_HOME": os.environ["TDAHUB_HOME"]}


@pytest.fixture
def mirror():
    """The folder of real data sets."""
    if not os.environ.get("TDAHUB_DATA_MIRROR"):
        pytest.skip("TDAHUB_DATA_MIRROR is not set")
    return os.environ["TDAHUB_DATA_MIRROR"]


@pytest.fixture
def make_card(tmp_path):
    """``make_card(**changes)`` is a card on 300 digits that trains in a moment."""

    def make(**changes):
        return {
            "id": "small",
            "task": "class_detection",
            "model": {"name": "linear", "args": {"in_features": 64, "num_outputs": 10}},
            "training": {"optimizer": "adam", "lr": 0.05, "epochs": 6, "num_checkpoints": 2},
            "train_dataset": {"source": "builtin:digits", "split": "train", "limit": 300},
            "eval_dataset": {"source": "builtin:digits", "split": "test", "limit": 200},
            "bench_save_dir": str(tmp_path / "out"),
            **changes,
        }

    return make
