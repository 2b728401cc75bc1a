"""The one pipeline: read, affine, predict, refine, unfold, invert, check."""

from .brain import Brain, find_brain
from .intensity import normalise
from .model import Model, ModelSettings
from .registrar import Registrar, register
from .result import Result

__all__ = ["Brain", "Model", "ModelSettings", "Registrar", "Result", "find_brain", "normalise", "register"]
