"""The signals that ask a job to stop."""

import signal

from paceline.config.system import IS_WINDOWS

WARNINGS = [] if IS_WINDOWS else [signal.SIGUSR1]
STOP_SIGNALS = [signal.SIGTERM, *WARNINGS]
INSISTING_SECONDS = 5.0  # a scheduler and a launcher may each pass on one request, at about the same time
