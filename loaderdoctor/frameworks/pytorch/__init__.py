"""The adapter for PyTorch. `loaders`, `tensors`, `training` and `distributed` do not import it."""
