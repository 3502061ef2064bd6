"""Tensors with no data, and the values that can be worked out for them."""
