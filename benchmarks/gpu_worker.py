"""One library on one case of the GPU benchmark. At each line of its input it does the next part, and prints the result.

Usage: gpu_worker.py {paceline,accelerate} {default,best} CASE
"""

import itertools
import json
import os
import sys
import tempfile
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from workloads import Workload, mlp

CHECKED_STEPS, WARM_UP_STEPS, TOKENS = 3, 3, 16


def llama_model(width=2048, depth=22):
    """TinyLlama's shape: 1.1 billion parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": depth}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 4}
    with torch.device("cuda"):
        return LlamaForCausalLM(LlamaConfig(vocab_size=32000, use_cache=False, **sizes, **heads))


def llama(samples, length=1024, **shape):
    tokens = torch.randint(32000, (samples, length))
    return Workload(llama_model(**shape), tokens, tokens, lambda model, x, y: model(input_ids=x, labels=y).loss)


def resnet50(samples):
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    images, classes = torch.randn(samples, 3, 224, 224), torch.randint(1000, (samples,))
    return Workload(model, images, classes, lambda model, x, y: F.cross_entropy(model(x).logits, y))


# name: (builder, batch size, steps in a round, precision)
STEPS = {
    "mlp": (mlp, 64, 300, "bf16"),
    "small_transformer": (partial(llama, length=64, width=256, depth=4), 8, 60, "bf16"),
    "resnet50": (resnet50, 128, 20, "bf16"),
    "llama": (llama, 4, 6, "bf16"),
    "llama_fp8": (llama, 4, 6, "fp8"),
}


def accelerator_of(library, precision="bf16", compiles=False, is_small=False):
    """Compiling is in whichever way is fastest: CUDA graphs for a small model, and otherwise block by block."""
    if library == "paceline":
        from paceline import Accelerator

        return Accelerator(mixed_precision=precision, compile=compiles, quiet=True)
    from accelerate import Accelerator, DataLoaderConfiguration, utils

    options = {"kwargs_handlers": [utils.AORecipeKwargs()]} if precision == "fp8" else {}
    if compiles:
        how = {"mode": "reduce-overhead"} if is_small else {"use_regional_compilation": True}
        options["dynamo_plugin"] = utils.TorchDynamoPlugin(backend="inductor", **how)
        options["dataloader_config"] = DataLoaderConfiguration(non_blocking=True)
    return Accelerator(mixed_precision=precision, **options)


def training(library, is_best, case):
    build, batch, steps, precision = STEPS[case]
    accelerator = accelerator_of(library, precision, is_best, is_small=case in ("mlp", "small_transformer"))
    torch.manual_seed(0)
    model, inputs, targets, loss_of = build(2 * batch)
    is_convolutional = any(isinstance(each, nn.Conv2d) for each in model.modules())
    if is_best and is_convolutional:
        torch.backends.cudnn.benchmark = True
        model, inputs = (each.to(memory_format=torch.channels_last) for each in (model, inputs))
    # Ready-made batches, as workers would hand them over, so that the host's speed at collating is left out.
    batches = list(zip(inputs.split(batch), targets.split(batch), strict=True))
    if is_best:
        batches = [(x.pin_memory(), y.pin_memory()) for x, y in batches]
    loader = DataLoader(batches * 10**4, batch_size=None, pin_memory=is_best)
    optimizer = torch.optim.AdamW(model.to(accelerator.device).parameters(), lr=1e-5, fused=is_best or None)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    def losses():
        for x, y in loader:
            accelerator.backward(loss := loss_of(model, x, y))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.detach()

    loop = losses()
    yield [each.item() for each in itertools.islice(loop, CHECKED_STEPS)]
    while True:
        take(loop, WARM_UP_STEPS)
        yield {"a step": milliseconds(take, loop, steps) / steps}


def decoding(place):
    """Through transformers, with room on the GPU for a third of the weights."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        llama_model().bfloat16().save_pretrained(folder)
        torch.cuda.empty_cache()
        budgets = {0: "800MB", "cpu": "100GB" if place == "memory" else "1MB"}
        options = {"device_map": "auto", "max_memory": budgets, "offload_folder": f"{folder}/offload"}
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        prompt = torch.arange(100, 108, device="cuda")[None]
        generate = partial(model.generate, prompt, use_cache=True, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        yield generate()[0].tolist()
        while True:
            yield {"a token": milliseconds(generate) / TOKENS}


def checkpoint(library):
    """Accelerate has no background save, and does not sync its files."""
    accelerator = accelerator_of(library)
    torch.manual_seed(0)
    model = llama_model(1024, 16)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    yield [sum(each.numel() for each in model.parameters())]
    while True:
        with tempfile.TemporaryDirectory() as folder:
            save = partial(accelerator.save_state, folder, **({"blocking": False} if library == "paceline" else {}))
            found = {"the pause": milliseconds(save)}
            accelerator.end_training() if library == "paceline" else os.sync()
            found["loading"] = milliseconds(accelerator.load_state, folder)
        yield found


def take(items, count):
    for _ in itertools.islice(items, count):
        pass


def milliseconds(function, *arguments):
    torch.cuda.synchronize()
    began = time.perf_counter()
    function(*arguments)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3


def parts_of(library, settings, case):
    if case in STEPS:
        return training(library, settings == "best", case)
    return checkpoint(library) if case == "checkpoint" else decoding(case.rpartition("_")[2])


if __name__ == "__main__":
    parts = parts_of(*sys.argv[1:])
    if sys.argv[3] != "mlp":
        from transformers import LlamaForCausalLM  # noqa: F401  while the others build
    for _ in sys.stdin:
        result = next(parts)
        if isinstance(result, dict):
            result["mib"] = torch.cuda.max_memory_allocated() / 2**20
        torch.cuda.empty_cache()  # the next one's turn
        torch.cuda.reset_peak_memory_stats()
        print("result", json.dumps(result), flush=True)
    parts.close()
