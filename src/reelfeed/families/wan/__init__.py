"""The Wan families."""
