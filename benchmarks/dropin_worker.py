"""A script for transformers, which knows nothing of Paceline. Only its environment differs between the two sides.

Usage: dropin_worker.py {train,train_lora,decode} MODEL RESULT_FILE
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from workloads import WORKLOADS

STEPS, TOKENS = 12, 32


class Clock(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def train(name, folder, with_lora=False):
    build, share, *_ = WORKLOADS[name]
    options = {"use_cpu": True, "report_to": [], "save_strategy": "no", "logging_steps": 1, "num_train_epochs": 1}
    arguments = TrainingArguments(folder, per_device_train_batch_size=share, **options)
    transformers.set_seed(0)
    model, inputs, targets, _ = build(share * arguments.world_size * STEPS)
    if with_lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    rows = [{"input_ids": x, "labels": y} for x, y in zip(inputs, targets, strict=True)]
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[clock := Clock()])
    seconds = trainer.train().metrics["train_runtime"]
    peak = trainer.accelerator.reduce(torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
    result = {
        "ms": median(torch.tensor(clock.times, dtype=torch.float64).diff().tolist()) * 1e3,
        "all_ms": seconds * 1e3,
    }
    result |= {
        "output": [each["loss"] for each in trainer.state.log_history if "loss" in each],
        "peak_mib": peak.item(),
    }
    return result if trainer.is_world_process_zero() else None


def train_lora(name, folder):
    return train(name, folder, with_lora=True)


def decode(name, folder):
    """Half of the model fits in the budget."""
    from huggingface_hub import snapshot_download

    checkpoint = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    with torch.device("meta"):
        size = (
            AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(checkpoint)).num_parameters() * 4
        )
    began = time.perf_counter()
    options = {"device_map": "auto", "max_memory": {"cpu": size // 2}, "offload_folder": folder, "dtype": torch.float32}
    model = AutoModelForCausalLM.from_pretrained(checkpoint, **options)
    assert "disk" in model.hf_device_map.values()
    times = []

    def note(tokens, _):
        times.append(time.perf_counter())
        return torch.zeros(len(tokens), dtype=torch.bool)

    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    tokens = model.generate(torch.arange(100, 108)[None], do_sample=False, stopping_criteria=[note], **lengths)
    return {
        "ms": median(torch.tensor(times, dtype=torch.float64).diff().tolist()) * 1e3,
        "all_ms": (times[-1] - began) * 1e3,
        "output": tokens[0].tolist(),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


if __name__ == "__main__":
    task, model_name, result_file = sys.argv[1:]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        if found := globals()[task](model_name, scratch):
            Path(result_file).write_text(json.dumps(found))
