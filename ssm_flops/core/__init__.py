"""Call records, conventions and errors. Imports no torch."""

from .calls import Call, Dims, Shape, TensorSpec, specs_in
from .conventions import Cost, Options, Part
from .request import Request

__all__ = ["Call", "Cost", "Dims", "Options", "Part", "Request", "Shape", "TensorSpec", "specs_in"]
