"""Leaves: the specs of single tensors, and of non-tensor values."""
