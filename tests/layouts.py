"""Models and scripts for the tests of split models."""

from functools import partial

import torch
from support import Plain, on, regression_data, squared_error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import Parallelism

LAYOUTS = {
    "shard": (2, {"shard": 2}),
    "tensor": (2, {"tensor": 2}),
    "replicate x shard": (4, {"replicate": 2, "shard": 2}),
    "replicate x tensor": (4, {"tensor": 2}),
    "shard x tensor": (4, {"shard": 2, "tensor": 2}),
}
WITH_CONTEXT = {
    "context": (2, {"context": 2}),
    "replicate x context": (4, {"context": 2}),
    "shard x context": (4, {"shard": 2, "context": 2}),
    "context x tensor": (4, {"context": 2, "tensor": 2}),
}
WITH_PIPELINE = {
    "pipeline": (2, {"pipeline": 2}),
    "pipeline x replicate": (4, {"pipeline": 2}),
    "pipeline x shard": (4, {"pipeline": 2, "shard": 2}),
    "pipeline x tensor": (4, {"pipeline": 2, "tensor": 2}),
}
EVERY = LAYOUTS | WITH_CONTEXT | WITH_PIPELINE | {"pipeline x context": (4, {"pipeline": 2, "context": 2})}


class Block(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.norm = nn.Sequential(nn.LayerNorm(5), *middle)
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)  # halves of 6 do not halve again

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Tower(nn.Module):
    """No transformer, and its sizes do not divide evenly."""

    PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise", "head": "colwise_gather_output"}  # noqa: RUF012

    def __init__(self, middle=tuple, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(4, 5), nn.Linear(5, 3)
        self.blocks = nn.ModuleList(Block(*middle()) for _ in range(depth))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.double()

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.gain

    @staticmethod
    def data(samples):
        return regression_data(samples)

    loss = squared_error


class Llama:
    """transformers computes its norms and its loss in fp32, so results agree only to that."""

    PLAN = None

    def __new__(cls, family="Llama", **options):
        import transformers

        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
        options = {"vocab_size": 19, "num_hidden_layers": 2, "head_dim": 4, "pad_token_id": 0} | sizes | options
        config = getattr(transformers, f"{family}Config")(initializer_range=0.2, **options)
        return getattr(transformers, f"{family}ForCausalLM")(config).double()

    @staticmethod
    def data(samples):
        tokens = torch.randint(19, (samples, 7), generator=torch.Generator().manual_seed(samples))
        return TensorDataset(tokens, tokens.masked_fill(tokens % 3 == 0, -100))

    @staticmethod
    def loss(model, tokens, labels):
        return model(input_ids=tokens, labels=labels).loss


def train(accelerator, kind, model=None, batch=6, make_optimizer=None, loss_of=None, norm_type=2):
    """Two epochs with clipping. The last batch has one sample, so some process runs filler."""
    model = model or kind()
    parameters = list(model.parameters())  # taken before prepare, as the optimizer's are
    optimizer = (make_optimizer or (lambda each: torch.optim.SGD(each, 0.1, momentum=0.5)))(parameters)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(kind.data(25), batch))
    norms = []
    for _ in range(2):
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.pipeline_step(partial(loss_of or kind.loss, model), *inputs)
                norms.append(accelerator.clip_grad_norm_(parameters, 0.5, norm_type).item())
                optimizer.step()
                optimizer.zero_grad()
    return dict(accelerator.get_state_dict(model)), [norm for norm in norms if norm]


def in_layout(name, script, *args, plan=Tower.PLAN, details=None, **options):
    processes, degrees = EVERY[name]
    return on(
        processes, script, *args, parallelism=Parallelism(**degrees, **details or {}, tensor_plan=plan), **options
    )


def expected(script, *args):
    return script(Plain(), *args)
