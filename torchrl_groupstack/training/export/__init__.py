"""From a TorchRL actor to the ONNX model that Unity runs."""
