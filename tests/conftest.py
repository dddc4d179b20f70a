import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_root():
    """The folder of real data sets, for the tests that skip without them."""
    root = Path(os.environ.get("BAYESNAS_DATA", "no-data"))
    if not (root / "cifar-10-batches-py").is_dir():
        pytest.skip("BAYESNAS_DATA names no folder with CIFAR-10")
    return root
