"""Stands in for what is not there or must not be touched: GPU modules, the GPU, and the user's model."""
