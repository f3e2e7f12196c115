"""A stored classifier as one ONNX file, which runs without featcache or torch."""

from .onnx_export import export_onnx

__all__ = ["export_onnx"]
