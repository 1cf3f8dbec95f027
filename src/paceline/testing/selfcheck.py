"""What `paceline test` runs on each process."""

import socket
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from paceline.accelerator import Accelerator
from paceline.config.deepspeed import DeepSpeed
from paceline.config.parallelism import Parallelism
from paceline.config.placement import read_placement

_BANDWIDTH_BYTES = 32 * 2**20
_TIMING_SECONDS = 0.5


def check_collectives(accelerator: Accelerator) -> str:
    rank, size = accelerator.process_index, accelerator.num_processes
    ramp = torch.arange(1_000_003, device=accelerator.device)  # more than travels in one piece
    total = ramp * (rank + 1)
    dist.all_reduce(total)
    torch.testing.assert_close(total, ramp * (size * (size + 1) // 2))
    torch.testing.assert_close(accelerator.broadcast(ramp + rank, size - 1), ramp + size - 1)
    torch.testing.assert_close(accelerator.gather(ramp[: rank + 1]), torch.cat([ramp[: n + 1] for n in range(size)]))
    return "all-reduce, broadcast and gather are right"


def check_training(accelerator: Accelerator) -> str:
    dtype = torch.float32 if accelerator.device.type == "mps" else torch.float64
    torch.manual_seed(0)
    batch = 2 * accelerator.num_processes + 1  # uneven shares, and a last batch that leaves most of them empty
    data = TensorDataset(torch.randn(4 * batch + 2, 8, dtype=dtype), torch.randint(3, (4 * batch + 2,)))
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3)).to(dtype)
    reference = deepcopy(model)
    _fit(reference, _optimizer(reference), DataLoader(data, batch), Tensor.backward)
    model, optimizer, loader = accelerator.prepare(model, _optimizer(model), DataLoader(data, batch))
    _fit(model, optimizer, loader, accelerator.backward)
    actual, expected = (nn.utils.parameters_to_vector(each.parameters()).cpu() for each in (model, reference))
    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    difference = accelerator.reduce((actual - expected).abs().max().item(), "max")
    return f"the weights are within {difference:.0e} of one process's"


def measure(accelerator: Accelerator) -> str:
    if accelerator.num_processes == 1:
        return "one process has nothing to send"
    small, large = (_all_reduce_seconds(accelerator, size) for size in (4, _BANDWIDTH_BYTES))
    return (
        f"an all-reduce takes {small * 1e6:,.0f} us for 4 bytes, and {large * 1e3:,.1f} ms for "
        f"{_BANDWIDTH_BYTES // 2**20} MiB ({_BANDWIDTH_BYTES / large / 1e9:.2f} GB/s)"
    )


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)


def _fit(
    model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader[Any], backward: Callable[[Tensor], None]
) -> None:
    for _ in range(2):
        for inputs, labels in loader:
            backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()


def _all_reduce_seconds(accelerator: Accelerator, size: int) -> float:
    tensor = torch.zeros(size // 4, device=accelerator.device)

    def time_of(rounds: int) -> float:
        accelerator.wait_for_everyone()
        began = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(tensor)
        tensor[0].item()  # waits for the device
        return float(accelerator.reduce((time.perf_counter() - began) / rounds, "max"))

    return time_of(min(max(int(_TIMING_SECONDS / time_of(2)), 3), 1000))


def main() -> None:
    whole = Parallelism(
        replicate=read_placement().size, shard=1, tensor=1, context=1, pipeline=1, blocks=(), cpu_offload=False
    )
    # What would change the result on purpose, or is meant for the user's model, is left out of the comparison.
    accelerator = Accelerator(
        mixed_precision="no",
        gradient_accumulation_steps=1,
        split_batches=True,
        quiet=True,
        parallelism=whole,
        deepspeed=DeepSpeed(zero_stage=0),
        activation_checkpointing=False,
        compile=False,
        gradient_compression="no",
    )
    size, hosts = accelerator.num_processes, len(set(accelerator.gather([socket.gethostname()])))
    accelerator.print(
        f"{size} process{'es' * (size > 1)} on {hosts} machine{'s' * (hosts > 1)}, "
        f"on {accelerator.device.type} over {accelerator.transport}"
    )
    for title, check in (("Collectives", check_collectives), ("Training", check_training), ("Bandwidth", measure)):
        result = check(accelerator)
        accelerator.wait_for_everyone()
        accelerator.print(f"{title}: {result}")
    accelerator.print("All checks passed.")


if __name__ == "__main__":
    main()
