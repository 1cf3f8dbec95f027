"""What a checkpoint holds of a run: collecting it, checking that it fits, and putting it back."""
