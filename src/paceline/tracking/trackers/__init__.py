"""Sending a run's values to experiment trackers. No client is imported until it is asked for."""

from paceline.tracking.trackers.group import Trackers

__all__ = ["Trackers"]
