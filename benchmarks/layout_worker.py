"""One process of the layout benchmark: Paceline, or the same layout written by hand in torch on gloo.

Usage: layout_worker.py {paceline,torch} {shard,tensor} MODEL RESULT_FILE
"""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

# width, layers, global batch, tokens, timed steps
LLAMAS = {"llama-4M": (256, 4, 4, 32, 20), "llama-50M": (768, 6, 4, 128, 6)}
WARM_UP_STEPS = 3


def by_hand(model, layout):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if layout == "shard":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    parallelize_module(model, mesh, plan | {"lm_head": ColwiseParallel(output_layouts=Replicate())})


def clip_by_hand(parameters):
    """torch's own function refuses a mix of split and whole parameters."""
    kinds = [[each for each in parameters if hasattr(each, "placements") == is_split] for is_split in (True, False)]
    norms = [torch.nn.utils.get_total_norm([each.grad for each in kind]) for kind in kinds]
    total = torch.hypot(norms[0].full_tensor(), norms[1])
    for kind in filter(None, kinds):
        torch.nn.utils.clip_grads_with_norm_(kind, 1.0, total)


def main(library, layout, name, result_file):
    width, layers, batch, length, timed_steps = LLAMAS[name]
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3 // 64 * 64, "num_attention_heads": width // 64}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=width * 6, num_hidden_layers=layers, use_cache=False, **sizes))
    loader = DataLoader(torch.randint(width * 6, (batch * (WARM_UP_STEPS + timed_steps), length)), batch)
    if library == "paceline":
        from paceline import Accelerator

        accelerator = Accelerator(cpu=True)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4), loader)
    else:
        by_hand(model, layout)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    rank, size, losses, times = dist.get_rank(), dist.get_world_size(), [], []
    for tokens in loader:
        tokens = tokens.chunk(size)[rank] if (library, layout) == ("torch", "shard") else tokens
        loss = model(tokens, labels=tokens).loss
        if library == "paceline":
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        else:
            loss.backward()
            clip_by_hand(list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter())

    totals = torch.tensor([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, *losses])
    dist.all_reduce(totals)
    steps = [end - start for start, end in zip(times[WARM_UP_STEPS - 1 :], times[WARM_UP_STEPS:], strict=False)]
    if rank == 0:
        result = {"ms": statistics.median(steps) * 1e3, "peak_mib": totals[0].item(), "losses": totals[1:].tolist()}
        Path(result_file).write_text(json.dumps(result))
    if library == "torch":
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
