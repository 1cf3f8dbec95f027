"""Fine-tune SmolLM2 with its weights, gradients and optimizer state sharded over the processes.

    paceline launch -n 4 examples/finetune_sharded.py

It teaches the model to summarise Python's built-in functions. No process ever holds all of the model.
"""

import argparse
import builtins
import resource
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from paceline import Accelerator, Parallelism, init_empty_weights, set_seed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations():
    for name, function in sorted(vars(builtins).items()):
        if isinstance(function, type(len)) and not name.startswith("_"):
            summary = next(line for line in function.__doc__.splitlines() if line and "->" not in line)
            yield [{"role": "user", "content": f"What does {name} do?"}, {"role": "assistant", "content": summary}]


def bytes_held(model, optimizer):
    tensors = [tensor for each in model.parameters() for tensor in (each, each.grad, *optimizer.state[each].values())]
    return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a Hub id, or a folder")
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--output", type=Path, help="a folder for the trained model")
    arguments = parser.parse_args()
    set_seed(0)
    accelerator = Accelerator(parallelism=Parallelism(shard="all"))
    with accelerator.main_process_first():
        wanted = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
        folder = (
            arguments.model
            if Path(arguments.model).is_dir()
            else snapshot_download(arguments.model, allow_patterns=wanted)
        )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)

    def collate(samples):
        batch = tokenizer.apply_chat_template(samples, padding=True, return_tensors="pt", return_dict=True)
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    loader = DataLoader(list(conversations())[: arguments.samples], 8, shuffle=True, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4), loader)
    accelerator.load_model(model, folder)

    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        accelerator.print(f"Step {step}: loss {accelerator.mean(loss):.4f}")

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    held, peak = accelerator.reduce([bytes_held(model, optimizer) / 2**20, peak], "max")
    accelerator.print(
        f"A process holds {held:.0f} MiB of weights, gradients and optimizer state, and peaked at {peak:.0f} MiB."
    )
    if arguments.output:
        accelerator.save_model(model, arguments.output)
        if accelerator.is_main_process:
            tokenizer.save_pretrained(arguments.output)
    accelerator.end_training()


if __name__ == "__main__":
    main()
