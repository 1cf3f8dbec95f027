"""One run of the offload benchmarks.

Usage: offload_worker.py {decode,large} {paceline,accelerate,transformers,torch} FOLDER RESULT_FILE [BUDGET]
"""

import json
import os
import re
import statistics
import sys
import time
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

GPT2, TOKENS = "openai-community/gpt2", 32
WIDTH, LAYERS, FILES = 2048, 32, 4  # 4.3 GB


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def write_large(folder):
    torch.manual_seed(0)
    index = {}
    for number in range(FILES):
        layers = range(number * LAYERS // FILES, (number + 1) * LAYERS // FILES)
        state = {f"{at}.{key}": each for at in layers for key, each in Block().state_dict().items()}
        save_file(state, folder / (name := f"model-{number + 1:05d}-of-{FILES:05d}.safetensors"), {"format": "pt"})
        index |= dict.fromkeys(state, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def files_under(folder):
    return sorted(each for each in folder.rglob("*") if each.suffix in (".safetensors", ".dat"))


def empty_cache(folder):
    for path in files_under(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_in_sequence(folder, size):
    """Seconds for the last `size` bytes of the checkpoint, from a cold cache."""
    empty_cache(folder)
    buffer, began = bytearray(2**22), time.perf_counter()
    for path in sorted(folder.glob("*.safetensors"), reverse=True):
        with path.open("rb", buffering=0) as file:
            file.seek(max(path.stat().st_size - size, 0))
            while length := file.readinto(buffer):
                size -= length
    return time.perf_counter() - began


def kibibytes(name):
    return int(re.search(name + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])


def decode(library, folder):
    import transformers
    from huggingface_hub import snapshot_download

    checkpoint = snapshot_download(GPT2, allow_patterns=["config.json", "model.safetensors"])
    config, kind = transformers.AutoConfig.from_pretrained(checkpoint), transformers.GPT2LMHeadModel
    prompt, options = torch.arange(100, 108)[None], {"do_sample": False, "pad_token_id": 0}
    tool = import_module("paceline" if library == "paceline" else "accelerate")
    build_empty, load = tool.init_empty_weights, tool.load_checkpoint_and_dispatch

    began = time.perf_counter()
    if library == "paceline":
        with build_empty():
            model = kind(config).eval()
        load(model, checkpoint, {"": "disk"})
    elif library == "transformers":  # on Accelerate, whose own loader fails on this file
        model = kind.from_pretrained(checkpoint, device_map={"": "disk"}, offload_folder=folder / "offload")
    else:
        model = kind.from_pretrained(checkpoint)
        if library == "accelerate":
            tool.disk_offload(model, folder / "offload")
    model.generate(prompt, max_new_tokens=1, **options)
    first, times = time.perf_counter() - began, []
    for _ in range(3):
        began = time.perf_counter()
        tokens = model.generate(prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, **options)
        times.append((time.perf_counter() - began) / TOKENS)
    return {"first_ms": first * 1e3, "token_ms": statistics.median(times) * 1e3, "output": tokens[0].tolist()}


def large(library, folder, budget=None):
    tool = import_module(library)
    empty_cache(folder)
    load_and_dispatch = tool.load_checkpoint_and_dispatch
    before, began = kibibytes("VmRSS"), time.perf_counter()
    with tool.init_empty_weights():
        model = nn.Sequential(*(Block() for _ in range(LAYERS)))
    options = {"no_split_module_classes": ["Block"], "offload_folder": folder / "offload"}
    load_and_dispatch(model, str(folder), "auto", budget and {"cpu": budget}, **options)
    load, times, reads = time.perf_counter() - began, [], []
    on_disk = [path for path, device in model.hf_device_map.items() if device == "disk"]
    streamed = sum(each.nbytes for path in on_disk for each in model.get_submodule(path).parameters())
    x = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))
    for _ in range(8):  # in turns, since a virtual disk's speed drifts
        reads.append(read_in_sequence(folder, streamed))
        empty_cache(folder)
        began = time.perf_counter()
        with torch.no_grad():
            output = model(x)
        times.append(time.perf_counter() - began)
    return {
        "load_s": load,
        "pass_s": statistics.median(times[1:]),
        "read_s": statistics.median(reads[1:]),
        "streamed": streamed,
        "peak": kibibytes("VmHWM") * 1024,
        "growth": (kibibytes("VmHWM") - before) * 1024,
        "output": output[0, :8].tolist(),
    }


if __name__ == "__main__":
    name, library, folder, result_file, *rest = sys.argv[1:]
    Path(result_file).write_text(json.dumps({"decode": decode, "large": large}[name](library, Path(folder), *rest)))
