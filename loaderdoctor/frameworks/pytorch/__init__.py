"""The adapter for PyTorch.

Importing `loaders`, `tensors`, `training`, `distributed`, `scripted_saves` or `shared_storages`
does not import torch.
"""
