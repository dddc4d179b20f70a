from numba.core import caching

from bayesnas.kernels.cpu import simd


def test_a_kernel_compiles_where_no_cache_folder_is_writable(monkeypatch):
    def read_only(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", read_only)
    assert simd.serial(lambda x: x + 1)(1) == 2
