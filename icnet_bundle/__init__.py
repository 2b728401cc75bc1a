"""Deformable registration of 3-D brain MRI, as a MONAI Bundle.

The public names load on first use, so that the command line pays only for what it runs.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "EDWInferer": "inferers",
    "AntiFoldingLoss": "losses",
    "ICNet": "networks",
    "InverseConsistencyLoss": "losses",
    "PyramidICNet": "networks",
    "apply": "studies.apply",
    "batch": "studies.batch",
    "bids": "studies.bids",
    "convert": "studies.convert",
    "landmarks": "studies.landmarks",
    "longitudinal": "studies.longitudinal",
    "morphometry": "studies.morphometry",
    "template": "studies.template",
    "segment": "studies.segment",
    "prepare": "studies.prepare",
    "Registerd": "workflows.registerd",
    "Registrar": "registration",
    "Route": "studies.route",
    "register": "registration",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
