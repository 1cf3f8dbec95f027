"""One process of the layout benchmark: Paceline, or the same layout written by hand in torch on gloo.

Usage: layout_worker.py {paceline,torch} {shard,tensor,pipeline,zero3} MODEL RESULT_FILE
"""

import json
import resource
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

# width, layers, global batch, tokens, timed steps
LLAMAS = {"llama-4M": (256, 4, 4, 32, 20), "llama-50M": (768, 6, 4, 128, 6)}
LAYOUTS = ["shard", "zero3", "tensor", "pipeline"]
WARM_UP_STEPS = 3
MICRO_BATCHES = 4


def with_paceline(model, loader):
    from paceline import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4), loader)

    def step(tokens):
        loss = accelerator.pipeline_step(lambda tokens: model(tokens, labels=tokens).loss, tokens)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, loader


def on_deepspeed(model, batch):
    import deepspeed

    size = dist.get_world_size()
    config = {"train_micro_batch_size_per_gpu": batch // size, "gradient_clipping": 1.0}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config | {"zero_optimization": {"stage": 3}}
    )

    def step(tokens):
        tokens = tokens.chunk(size)[dist.get_rank()]
        engine.backward(loss := engine(tokens, labels=tokens).loss)
        engine.step()
        return loss

    return step


class Stage(torch.nn.Module):
    def __init__(self, model, rank, size):
        super().__init__()
        count, self.rotary = len(model.model.layers), model.model.rotary_emb
        self.layers = model.model.layers[rank * count // size : (rank + 1) * count // size]
        self.start = model.model.embed_tokens if rank == 0 else torch.nn.Identity()
        self.end = torch.nn.Sequential(*([model.model.norm, model.lm_head] if rank == size - 1 else []))

    def forward(self, hidden):
        hidden = self.start(hidden)
        positions = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=positions)
        return self.end(hidden)


def as_pipeline(model):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loss_of(logits, tokens):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    rank, size = dist.get_rank(), dist.get_world_size()
    stage = Stage(model, rank, size)
    schedule = Schedule1F1B(PipelineStage(stage, rank, size, torch.device("cpu")), MICRO_BATCHES, loss_of)
    optimizer = torch.optim.AdamW(stage.parameters(), 1e-4)

    def step(tokens):
        losses = []
        schedule.step(*[tokens] * (rank == 0), target=tokens, losses=losses, return_outputs=False)
        dist.all_reduce(square := torch.nn.utils.get_total_norm([each.grad for each in stage.parameters()]) ** 2)
        torch.nn.utils.clip_grads_with_norm_(stage.parameters(), 1.0, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses, torch.zeros(())) * size / MICRO_BATCHES  # as if every stage had it

    return step


def by_hand(model, layout):
    split(model, layout)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(tokens):
        tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()] if layout == "shard" else tokens
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        clip_by_hand(list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def split(model, layout):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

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
        step, loader = with_paceline(model, loader)
    else:
        dist.init_process_group("gloo")
        others = {"zero3": partial(on_deepspeed, batch=batch), "pipeline": as_pipeline}
        step = others.get(layout, partial(by_hand, layout=layout))(model)
    del model  # a stage keeps only its own layers
    rank, losses, times = dist.get_rank(), [], []
    for tokens in loader:
        losses.append(step(tokens).item())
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
