import copy

import pytest

from tdahub.metrics import available_metrics, registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """Whatever a test registers or unregisters ends with it."""
    available_metrics()
    monkeypatch.setattr(registry.METRICS, "items", dict(registry.METRICS.items))
    for name in ("_by_task", "_official"):
        monkeypatch.setattr(registry, name, copy.deepcopy(getattr(registry, name)))
