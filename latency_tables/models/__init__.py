"""Checks users' own model files, ONNX or TFLite, and reads what they compute.

`loading` is the way in. Each format's reader gives a `ModelGraph`, which is all that the rest of
latlab sees of a model.
"""
