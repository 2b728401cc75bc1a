"""Phrases that several messages share."""

PASS_OVERWRITE = "pass --overwrite (in Python, overwrite=True)"


def counted(count: int, noun: str) -> str:
    """Such as `1 scan` and `2 scans`."""
    return f"{count} {noun}{'s' * (count != 1)}"
