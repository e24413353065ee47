"""Runs a trained model: on our devices, or as an ONNX graph."""
