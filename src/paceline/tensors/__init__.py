"""Helpers for tensors and for the nested values that hold them."""
