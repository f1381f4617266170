"""`gpuq web`."""


def web() -> None:
    """Not written yet."""
