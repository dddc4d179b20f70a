import pytest
import torch

from bayesnas.kernels.cpu_products import fast_products


@pytest.mark.parametrize("shape", [(300, 700), (3, 200, 520), (4096, 64)])
def test_products_keep_the_precision_of_float32(shape):
    torch.manual_seed(0)
    rows = torch.randn(shape)
    with fast_products():
        found = rows.mT @ rows
    exact = rows.double().mT @ rows.double()
    assert (found - exact).abs().max() < 1e-5 * exact.abs().max()


@pytest.mark.parametrize("given", ["none", "ieee"])
def test_the_callers_precision_is_left_as_it_was(given):
    switches = torch.backends.mkldnn.matmul
    switches.fp32_precision = given
    try:
        with pytest.raises(KeyError), fast_products(), fast_products():
            assert given == "none" or switches.fp32_precision == given
            raise KeyError
        assert switches.fp32_precision == given
    finally:
        switches.fp32_precision = "none"
