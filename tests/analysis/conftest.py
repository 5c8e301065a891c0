import pytest

import megasweep
from tests.helpers import write


@pytest.fixture
def load(tmp_path):
    return lambda text, **options: megasweep.load(write(tmp_path / "train.log", text), **options)
