"""Running a function on several processes. They are new ones, which get copies of what the function uses."""

from collections.abc import Callable, Sequence
from typing import Any

from paceline.launch import notebook


def notebook_launcher(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str = "29500",
    master_addr: str = "127.0.0.1",
    node_rank: int = 0,
    num_nodes: int = 1,
    rdzv_backend: str = "static",
    rdzv_endpoint: str = "",
    rdzv_conf: Any = None,
    rdzv_id: str = "none",
    max_restarts: int = 0,
    monitor_interval: float = 0.1,
    log_line_prefix_template: str | None = None,
) -> Any:
    """One process is the notebook's own."""
    if num_processes == num_nodes == 1 and mixed_precision == "no":
        return function(*args)
    host, _, port = rdzv_endpoint.partition(":")
    machines = (port or use_port, host or master_addr, node_rank, num_nodes) if num_nodes > 1 else ()
    options = {"rdzv_backend": rdzv_backend, "rdzv_conf": rdzv_conf, "rdzv_id": rdzv_id, "max_restarts": max_restarts}
    options |= {"tee": 3} if log_line_prefix_template else {}
    return notebook.notebook_launcher(function, args, num_processes, mixed_precision, *machines, **options)


def debug_launcher(function: Callable[..., Any], args: Sequence[Any] = (), num_processes: int = 2) -> Any:
    return notebook.notebook_launcher(function, args, num_processes, cpu=True)
