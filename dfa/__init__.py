"""Direct Feedback Alignment: layer-parallel training on MPI and OpenCL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dfa.errors import DfaError, LearningWarning

if TYPE_CHECKING:
    from dfa.api import Epoch, fit, load
    from dfa.estimators import DFAClassifier, DFARegressor
    from dfa.model import Model

__all__ = ["DFAClassifier", "DFARegressor", "DfaError", "Epoch", "LearningWarning", "Model", "fit", "load"]
_HOMES = {
    "Epoch": "api",
    "fit": "api",
    "load": "api",
    "Model": "model",
    "DFAClassifier": "estimators",
    "DFARegressor": "estimators",
}


def __getattr__(name: str) -> Any:
    """Loads late, because the commands must set thread counts before NumPy is imported."""
    if name == "tensor":
        return import_module("dfa.tensor")
    if name not in _HOMES:
        raise AttributeError(f"module 'dfa' has no attribute {name!r}")
    return getattr(import_module(f"dfa.{_HOMES[name]}"), name)
