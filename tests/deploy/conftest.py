import pytest
import torch

pytest.importorskip("onnxruntime")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
