"""Runs ONNX models. The `onnx` package reads the file; each node becomes ordinary lazy tensor ops."""

from .runner import OnnxRunner

__all__ = ["OnnxRunner"]
