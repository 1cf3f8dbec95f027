"""Reading what a run has written, judging it, and showing it. Nothing here imports torch."""
