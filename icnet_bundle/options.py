"""Settings as command lines hand them over."""

from typing import Any

from .errors import InputError


def one_of(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value


def switch(name: str, value: Any) -> bool:
    """A setting that is on or off. The command line hands over `false` as text, which Python would take as true."""
    if str(value).lower() not in ("true", "false"):
        raise InputError(f"--{name}: must be true or false, not {value!r}")
    return str(value).lower() == "true"
