"""`compile=` and `mixed_precision="fp8"`."""

import pytest
import torch
from layouts import Llama, Tower, expected, in_layout, train
from support import assert_all_close, assert_refused, on

from paceline import Parallelism


def compiled(accelerator, kind):
    torch.compiler.reset()
    return train(accelerator, kind)


@pytest.mark.parametrize("layout", ["shard", "tensor"])
def test_compiled_llama_keeps_its_token_counts(layout):
    assert_all_close(in_layout(layout, compiled, Llama, plan=None, compile="aot_eager"), expected(train, Llama), 2e-6)


def test_a_repeated_block_is_compiled_once():
    def script(accelerator):
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        model = accelerator.prepare(Tower())
        output = model(x := torch.ones(2, 4).double())
        accelerator.backward(output.sum())
        torch.testing.assert_close(output, Tower()(x))
        return counters["stats"]["unique_graphs"]

    assert on(1, script, compile=True) == [1]


def test_a_loss_is_not_compiled():
    def script(accelerator):
        accelerator.prepare(torch.nn.MSELoss())(torch.ones(2, requires_grad=True), torch.ones(2))

    assert_refused(1, script, "MSELoss returns a loss", compile="eager")


@pytest.mark.parametrize("parallelism", [Parallelism(), Parallelism(shard=2)])
def test_fp8_trains_close_to_bf16_and_keeps_the_models_names(parallelism):
    def script(accelerator):
        model = Llama(hidden_size=32, intermediate_size=48, head_dim=8).float()
        before = {name: value.clone() for name, value in model.state_dict().items()}
        after, _ = train(accelerator, Llama, model)
        converted = [name for name, each in model.named_modules() if type(each).__name__ == "Float8Linear"]
        return torch.cat([(after[name] - value).flatten() for name, value in before.items()]), len(converted)

    (update, converted), _ = on(2, script, mixed_precision="fp8", parallelism=parallelism)
    reference, _ = on(1, script, mixed_precision="bf16")[0]
    assert converted == 2 * 7 - 1 and 0.9 < torch.cosine_similarity(update, reference, 0) < 0.9999
