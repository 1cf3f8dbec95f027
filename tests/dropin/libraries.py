"""transformers, PEFT, TRL and diffusers, used as their manuals say."""

from pathlib import Path

import accelerate
import torch
import transformers
from scenario import DEVICE, ON_CPU, main, scenario
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

WORDS = 40
QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": ON_CPU, "logging_steps": 1, "learning_rate": 0.01}


def llama(width=16, depth=2, **options):
    transformers.set_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, **sizes, **options))


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))


def texts(count):
    tokens = torch.randint(3, WORDS, (count, 8), generator=torch.Generator().manual_seed(count))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < at % 5, -100)} for at, row in enumerate(tokens)
    ]


def pretrained():
    if not Path("pretrained").exists():
        accelerate.PartialState().wait_for_everyone()
        llama().save_pretrained("pretrained")
        accelerate.PartialState().wait_for_everyone()
    return "pretrained"


def losses_of(trainer):
    return [[each["loss"], each["grad_norm"]] for each in trainer.state.log_history if "loss" in each]


def fine_tune(folder, lora=False, dropout=0.0, batch=2, **options):
    """The losses of a run, and of one that resumes it in the middle of an epoch."""

    def run(checkpoint):
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            save_steps=4,
            **QUIET | options,
        )
        model = llama(attention_dropout=dropout)
        trainer = Trainer(
            with_lora(model) if lora else model,
            arguments,
            train_dataset=texts(24),
            eval_dataset=texts(8),
            compute_metrics=lambda result: {"labels": int(result.label_ids.sum())},
        )
        trainer.train(checkpoint)
        losses = losses_of(trainer)
        metrics = trainer.evaluate()
        predicted = trainer.predict(texts(5))
        trainer.save_model(f"{folder}/final")
        trainer.accelerator.wait_for_everyone()
        return losses, metrics["eval_loss"], metrics["eval_labels"], torch.from_numpy(predicted.predictions)

    whole = run(None)
    names = sorted(each.name for each in Path(folder, "checkpoint-4").iterdir())
    return {"whole": whole, "resumed": run(f"{folder}/checkpoint-4"), "files": names}


@scenario({"lora": False}, {"lora": True})
def trainer(lora):
    return fine_tune(f"plain-{lora}", lora)


@scenario()
def trainer_with_dropout():
    return fine_tune("dropout", dropout=0.1)


@scenario({"precision": "bf16"}, {"precision": "fp16"})
def gpu_trainer(precision):
    return fine_tune(precision, **{precision: True})


@scenario({"lora": False, "files": "FULL"}, {"lora": True, "files": "SHARDED"})
def fsdp(lora, files):
    settings = {"state_dict_type": f"{files}_STATE_DICT", "version": 1 + lora}
    return fine_tune(f"fsdp-{lora}", lora, fsdp=True, fsdp_config=settings)


@scenario({"stage": 2}, {"stage": 3})
def deepspeed(stage):
    content = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    content |= {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": "auto"}
    if stage == 3:
        content["optimizer"] = {
            "type": "AdamW",
            "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
        }
    return fine_tune(f"zero-{stage}", deepspeed=content)


@scenario()
def deepspeed_from_pretrained():
    """At stage 3, transformers builds the model in slices."""
    folder = pretrained()
    content = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    content |= {"gradient_accumulation_steps": "auto"}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    arguments = TrainingArguments("sliced", deepspeed=content, **sizes, **QUIET)
    model = AutoModelForCausalLM.from_pretrained(folder)
    is_sliced = all(each.numel() == 0 for each in model.parameters())
    trainer = Trainer(model, arguments, train_dataset=texts(24))
    trainer.train()
    return is_sliced, losses_of(trainer)


@scenario({"degree": "tp_size"}, {"degree": "cp_size"})
def parallelism(degree):
    return fine_tune(degree, batch=4, fsdp=True, parallelism_config=accelerate.ParallelismConfig(**{degree: 2}))


@scenario()
def split_by_transformers():
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    arguments = TrainingArguments("split", save_strategy="no", **sizes, **QUIET)
    model = AutoModelForCausalLM.from_pretrained(pretrained(), distributed_config=DistributedConfig(tp_size=2))
    trainer = Trainer(model, arguments, train_dataset=texts(24))
    trainer.train()
    return losses_of(trainer)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w2")


@scenario({"method": "SFT"}, {"method": "DPO"})
def trl(method):
    import datasets
    import trl

    sentence = lambda start, length: " ".join(f"w{3 + (start + at) % 37}" for at in range(length)) + " "  # noqa: E731
    rows = [
        {"prompt": sentence(at, 3), "chosen": sentence(at + 3, 2 + at % 3), "rejected": sentence(2 * at, 2)}
        for at in range(14)
    ]
    if method == "SFT":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    sizes = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "bf16": False}
    arguments = getattr(trl, f"{method}Config")(f"trl-{method}", **sizes, **QUIET)
    parts = {"args": arguments, "train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    trainer = getattr(trl, f"{method}Trainer")(llama(), **parts | ({"ref_model": llama()} if method == "DPO" else {}))
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


@scenario()
def from_disk():
    from peft import PeftModel

    prompt, greedy = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 6, "do_sample": False}
    (model := llama(128, 2 if ON_CPU else 4).eval()).save_pretrained("large")
    in_memory = [model.generate(prompt, **greedy)]
    (model := with_lora(model).eval()).save_pretrained("adapter")
    in_memory.append(model(prompt).logits.detach())
    budget = {"max_memory": {"cpu": "1MB"} if ON_CPU else {0: "1.4MB", "cpu": "0.9MB"}, "offload_folder": "offload"}
    model = AutoModelForCausalLM.from_pretrained("large", device_map="auto", **budget)
    device_map, offloaded = dict(model.hf_device_map), [model.generate(prompt.to(DEVICE), **greedy).cpu()]
    model.save_pretrained("saved-again")
    offloaded.append(PeftModel.from_pretrained(model, "adapter", **budget)(prompt).logits.detach())
    again = AutoModelForCausalLM.from_pretrained("saved-again").generate(prompt, **greedy)
    return {"map": device_map, "in memory": in_memory, "offloaded": offloaded, "again": again}


@scenario()
def diffusion():
    import diffusers

    transformers.set_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "norm_num_groups": 4}
    unet = diffusers.UNet2DModel(8, block_out_channels=(16, 48), layers_per_block=1, **blocks).eval()
    unet.save_pretrained("unet")

    def draw(unet, offload=None):
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(10))
        if offload:
            pipeline.model_cpu_offload_seq = "unet"
            getattr(pipeline, offload)(device=DEVICE)
        step = unet(torch.ones(1, 3, 8, 8), 1).sample.detach().cpu()
        pipeline.remove_all_hooks()
        return step

    diffusers.UNet2DModel._no_split_modules = ["ResnetBlock2D", "Attention"]
    placed = diffusers.UNet2DModel.from_pretrained(
        "unet", device_map="auto", max_memory={"cpu" if ON_CPU else 0: "500KB"}, offload_folder="parts"
    )
    places = sorted(set(map(str, placed.hf_device_map.values())))
    ways = ("enable_sequential_cpu_offload", "enable_model_cpu_offload", None)
    return places, placed(torch.ones(1, 3, 8, 8), 1).sample.detach().cpu(), *(draw(unet, way) for way in ways)


if __name__ == "__main__":
    main()
