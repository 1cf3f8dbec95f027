"""Running a scenario with the real clients, offline, in a folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

SWITCHES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_START_ONLINE": "0",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",  # or it asks the clouds' metadata services, even offline
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "CLEARML_OFFLINE_MODE": "1",
    "DVC_NO_ANALYTICS": "1",
    "SWANLAB_MODE": "offline",
    "SWANLAB_PROBE_HARDWARE": "false",
    "SWANLAB_PROBE_REQUIREMENTS": "false",
    "SWANLAB_PROBE_MONITOR": "false",
}

INIT_KWARGS = {
    # Looking for the repository comes with a check for updates, even offline.
    "clearml": {"auto_connect_frameworks": {"detect_repository": False}, "auto_resource_monitoring": False},
    "comet_ml": {"online": False},
    "aim": {"system_tracking_interval": None, "capture_terminal_logs": False},
    "trackio": {"auto_log_cpu": False},
}


def play(scenario, name, folder):
    """What the client has on disk afterwards, and what was printed."""
    (home := folder / "home").mkdir()
    (home / "clearml.conf").write_text("sdk.development.report_use_subprocess: false")  # which takes 12 s to end
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    variables = {**inherited, "HOME": str(home), "TMPDIR": str(home), **SWITCHES}
    command = [sys.executable, str(Path(__file__).with_name("scenarios.py")), scenario, name]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (refused := folder / "connections.txt").exists(), refused.read_text()
    return json.loads((folder / "runs.json").read_text()), done.stderr


def refuse_connections():
    """A client's new release might reach out in spite of the switches. That must fail the test, and not happen."""
    record = Path("connections.txt").absolute()

    def hook(event, arguments):
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if host not in (None, "localhost", "127.0.0.1", "::1", os.uname().nodename):
            record.write_text(f"{event} {host}")
            raise OSError(f"The tests are offline, and {host} is outside.")

    sys.addaudithook(hook)
