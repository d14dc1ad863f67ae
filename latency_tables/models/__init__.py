"""Users' own model files, ONNX or TFLite: checking them, and reading what they compute."""
