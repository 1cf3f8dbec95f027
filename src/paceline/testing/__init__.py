"""Running a function on several processes, for tests."""

from paceline.testing.pool import run

__all__ = ["run"]
