"""Runs ONNX models, with the importer of the models library."""

from .runner import OnnxRunner, Port

__all__ = ["OnnxRunner", "Port"]
