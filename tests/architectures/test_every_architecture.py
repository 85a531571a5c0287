import pytest

from architectures import page


@pytest.mark.slow
def test_what_attaches_runs_and_trains_as_stock_does():
    found = page.outcomes(page.sweep())
    assert [it for it in found if it["state"] == "fault"] == []
    assert sum(it["state"] == "served" and bool(it["passes"]) for it in found) >= 350
