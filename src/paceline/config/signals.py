"""The signals that ask a job to stop."""

import signal

WARNINGS = [signal.SIGUSR1] if hasattr(signal, "SIGUSR1") else []
STOP_SIGNALS = [signal.SIGTERM, *WARNINGS]
INSISTING_SECONDS = 5.0  # a scheduler and a launcher may each pass on one request, at about the same time
