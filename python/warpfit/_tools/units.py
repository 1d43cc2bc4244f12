"""Words quantities for the commands' output, without PyTorch."""


def as_text(seconds: float) -> str:
    """Writes a time in s, ms or us."""
    for unit, scale in (("s", 1.0), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"
