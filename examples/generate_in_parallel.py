"""Complete prompts on several processes, which share one copy of the model's weights.

paceline launch -n 2 examples/generate_in_parallel.py
"""

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from paceline import Accelerator, init_empty_weights, load_checkpoint_and_dispatch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "Water boils at",
    "The opposite of early is",
    "A week has",
    "The largest planet is",
]

accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
with init_empty_weights():
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME)).eval()
load_checkpoint_and_dispatch(model, NAME, device_map={"": accelerator.device})

with accelerator.split_between_processes(PROMPTS, apply_padding=True) as prompts:
    batch = tokenizer(prompts, return_tensors="pt", padding=True).to(accelerator.device)
    tokens = model.generate(**batch, max_new_tokens=6, do_sample=False)
    texts = accelerator.gather_for_metrics(tokenizer.batch_decode(tokens, skip_special_tokens=True))

for text in texts:
    accelerator.print(repr(text))
