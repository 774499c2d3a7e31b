import os
from pathlib import Path

import pytest


@pytest.fixture
def built():
    """Gives the path of a program that `make` builds."""
    folder = Path(os.getenv("TINSMITH_BUILD", Path(__file__).parents[2] / "build"))
    return lambda name: folder / name
