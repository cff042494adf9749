"""Runs PyTorch's own operators as ops of the executor. pytorch.proto has the model.

Nothing imports it unless the worker has `--pytorch`.
"""
