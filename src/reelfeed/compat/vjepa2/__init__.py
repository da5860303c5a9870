"""In place of V-JEPA 2's `src.datasets.data_manager`."""

from reelfeed.compat.vjepa2.arguments import init_data, init_data_miniimagenet

__all__ = ["init_data", "init_data_miniimagenet"]
