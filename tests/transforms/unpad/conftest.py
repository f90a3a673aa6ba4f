import pytest

from tests import alike


@pytest.fixture
def always_pays():
    with alike.always_pays():
        yield
