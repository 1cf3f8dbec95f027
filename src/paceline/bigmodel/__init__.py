"""Running a model that does not fit in memory."""
