"""The operators in plain torch, for other devices, tensor subclasses and export."""
