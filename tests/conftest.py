import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    for name in [name for name in os.environ if name.startswith("HOTSHOE_")]:
        monkeypatch.delenv(name)
    torch.manual_seed(0)
