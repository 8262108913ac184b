"""The tests. Run them with ``python -m pytest``."""
