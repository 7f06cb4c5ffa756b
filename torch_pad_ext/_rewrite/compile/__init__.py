"""The `torch.compile` backend and its folds."""
