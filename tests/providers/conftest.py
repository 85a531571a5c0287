import pytest

from hotshoe.selection import choice


@pytest.fixture(autouse=True)
def _no_provider_outlives_its_test():
    choice.forget()
    yield
    choice.forget()
