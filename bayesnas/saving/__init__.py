"""A compressed or searched model as a JSON file and a safetensors file, and back."""

from bayesnas.saving.loading import load
from bayesnas.saving.writing import save

__all__ = ["load", "save"]
