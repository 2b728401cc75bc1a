"""Settings as command lines hand them over."""

from typing import Any

from .errors import InputError


def switch(name: str, value: Any) -> bool:
    """A setting that is on or off. The command line hands over `false` as text, which Python would take as true."""
    if str(value).lower() not in ("true", "false"):
        raise InputError(f"--{name}: must be true or false, not {value!r}")
    return str(value).lower() == "true"
