"""The process group's lifetime, collectives and random streams."""
