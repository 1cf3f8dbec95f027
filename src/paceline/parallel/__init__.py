"""Keeping the copies of a model equal."""
