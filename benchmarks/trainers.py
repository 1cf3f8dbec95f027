"""One training step, as each library's manual has it written. All sum gradients, clip them and step."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler


class Trainer(NamedTuple):
    model: nn.Module
    loader: DataLoader
    train: Callable
    """Takes what computes a micro-batch's loss, and whether it is the last of its step. Returns the loss."""


def with_accelerator(kind, is_batch_global, model, make_optimizer, make_loader, case):
    accelerator = kind(cpu=True, mixed_precision=case.precision, gradient_accumulation_steps=case.accumulation)
    loader = make_loader(1 if is_batch_global else accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(), loader)

    def train(compute, _):
        with accelerator.accumulate(model) if case.accumulation > 1 else nullcontext():
            accelerator.backward(loss := compute())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return Trainer(model, loader, train)


def paceline(*parts):
    from paceline import Accelerator

    return with_accelerator(Accelerator, True, *parts)


def accelerate(*parts):
    from accelerate import Accelerator

    return with_accelerator(Accelerator, False, *parts)


def fabric(model, make_optimizer, make_loader, case):
    from lightning_fabric import Fabric

    precision = "bf16-mixed" if case.precision == "bf16" else "32-true"
    devices = case.processes // case.hosts
    fabric = Fabric(accelerator="cpu", devices=devices, num_nodes=case.hosts, precision=precision)
    fabric.launch()
    model, optimizer = fabric.setup(model, make_optimizer())

    def train(compute, is_last):
        with fabric.no_backward_sync(model, enabled=not is_last):
            fabric.backward((loss := compute()) / case.accumulation)
        if is_last:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return Trainer(model, fabric.setup_dataloaders(make_loader(case.processes)), train)


def ddp(model, make_optimizer, make_loader, case):
    """Tuned by hand: gradients as views of the buckets, a static graph where that works, and the fused optimizer."""
    dist.init_process_group("gloo")
    options = {"gradient_as_bucket_view": True, "static_graph": case.accumulation == 1}
    model, optimizer = nn.parallel.DistributedDataParallel(model, **options), make_optimizer(fused=True)

    def train(compute, is_last):
        with nullcontext() if is_last else model.no_sync():
            with torch.autocast("cpu", enabled=case.precision == "bf16"):
                loss = compute()
            (loss / case.accumulation).backward()
        if is_last:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return Trainer(model, _by_rank(make_loader, case), train)


def deepspeed(model, make_optimizer, make_loader, case):
    import deepspeed

    dist.init_process_group("gloo")
    loader = _by_rank(make_loader, case)
    config = {
        "train_micro_batch_size_per_gpu": loader.batch_size,
        "gradient_accumulation_steps": case.accumulation,
        "gradient_clipping": 1.0,
        "torch_autocast": {"enabled": case.precision == "bf16", "dtype": "bfloat16"},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(), config=config)

    def train(compute, _):
        engine.backward(loss := compute())
        engine.step()
        return loss

    return Trainer(engine, loader, train)


def _by_rank(make_loader, case):
    plain = make_loader(case.processes)
    sampler = DistributedSampler(plain.dataset, shuffle=isinstance(plain.sampler, RandomSampler))
    return DataLoader(plain.dataset, plain.batch_size, sampler=sampler, num_workers=plain.num_workers)


TRAINERS = {each.__name__: each for each in (paceline, accelerate, fabric, ddp, deepspeed)}
