"""Gives every copy of the kernels the checkout's cache. Numba checks each entry against the source's hash."""

from pathlib import Path

from numba.core.caching import InTreeCacheLocator


class CheckoutLocator(InTreeCacheLocator):
    def get_cache_path(self):
        return str(Path(__file__).parents[3] / "handler_core/engine/kernels/__pycache__")
