"""Seeing a run: trackers, logging, progress and profiles."""
