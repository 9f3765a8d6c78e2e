"""The adapter for PyTorch.

Importing `loaders`, `tensors`, `training`, `distributed` or `scripted_saves` does not import torch.
"""
