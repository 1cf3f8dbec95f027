"""Scripts for Accelerate, whose results must be the same on both libraries."""

import itertools
import json
import random
from pathlib import Path

import accelerate
import torch
from accelerate import Accelerator, DataLoaderConfiguration, hooks, utils
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from accelerate.local_sgd import LocalSGD
from scenario import DEVICE, main, scenario
from torch import nn
from torch.utils import data


class Stream(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Noisy(data.Dataset):
    def __init__(self, length):
        self.x, self.y = torch.randn(2, length, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(4, dtype=torch.float64), self.y[index]


def listed(loader):
    return [batch.tolist() for batch in loader]


def names_in(folder):
    names = (each.relative_to(folder).as_posix() for each in Path(folder).rglob("*") if each.is_file())
    return sorted(name for name in names if not name.endswith("paceline-manifest.json"))


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 4)).double()


@scenario()
def map_style_batches():
    accelerator, found = Accelerator(), {}
    for length, size, *switches in itertools.product((1, 7, 8, 13), (2, 4), *[(False, True)] * 3):
        splits, is_even, drops = switches
        accelerator.dataloader_config = DataLoaderConfiguration(splits, even_batches=is_even)
        loader = accelerator.prepare(data.DataLoader(range(length), size, drop_last=drops))
        batches = [(batch.tolist(), accelerator.gradient_state.end_of_dataloader) for batch in loader]
        skipped = listed(accelerator.skip_first_batches(loader, 1))
        found[length, size, *switches] = batches, len(loader), loader.total_batch_size, skipped
    return found


@scenario()
def streamed_batches():
    accelerator, found = Accelerator(), {}
    for length, *switches in itertools.product((4, 5, 6, 7, 9), (None, False), (False, True), (False, True)):
        dispatches, splits, drops = switches
        accelerator.dataloader_config = DataLoaderConfiguration(splits, dispatches)
        loader = accelerator.prepare(data.DataLoader(Stream(length), 2, drop_last=drops))
        found[length, *switches] = listed(loader), listed(accelerator.skip_first_batches(loader, 1))
    return found


@scenario({"seedable": False}, {"seedable": True})
def shuffles(seedable):
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_seedable_sampler=seedable))
    utils.set_seed(3)
    loaders = accelerator.prepare(
        data.DataLoader(range(11), 2, shuffle=True),
        data.DataLoader(range(11), 2, shuffle=True, generator=torch.Generator().manual_seed(5)),
        data.DataLoader(range(11), 2, sampler=data.WeightedRandomSampler(range(11), 9)),
        data.DataLoader(range(11), batch_sampler=data.BatchSampler(data.RandomSampler(range(11)), 3, True)),
    )
    epochs = [[listed(loader) for _ in range(2)] for loader in loaders]
    loaders[0].set_epoch(7)
    return epochs, listed(loaders[0]), torch.rand(1)


@scenario()
def samplers_on_their_own():
    found = []
    for length, rank, splits in itertools.product((2, 13, 17, 18), range(3), (False, True)):
        shard = BatchSamplerShard(data.BatchSampler(range(length), 3, False), 3, rank, splits)
        found.append((list(shard), len(shard), list(IterableDatasetShard(range(length), 3, False, 3, rank, splits))))
    return found, [list(BatchSamplerShard([[0, 1], [2], [3, 4, 5]], 2, rank)) for rank in range(2)]


@scenario(
    {},
    {"window": 3},
    {"window": 2, "splits": True},
    {"window": 2, "optimizers": 2},
    {"window": 3, "follows_loader": False},
    {"plain_backward": True},
    {"own_seeds": True},
)
def training(window=1, splits=False, optimizers=1, follows_loader=True, plain_backward=False, own_seeds=False):
    plugin = utils.GradientAccumulationPlugin(window, sync_with_dataloader=follows_loader)
    accelerator = Accelerator(gradient_accumulation_plugin=plugin, dataloader_config=DataLoaderConfiguration(splits))
    utils.set_seed(0, device_specific=own_seeds)
    model = network()
    steppers = [torch.optim.AdamW(list(model.parameters())[at::optimizers], 0.01) for at in range(optimizers)]
    scheduler = torch.optim.lr_scheduler.LambdaLR(steppers[0], lambda tick: 1 / (1 + tick))
    loader = data.DataLoader(Noisy(27), 4, shuffle=True)
    model, scheduler, loader, *steppers = accelerator.prepare(model, scheduler, loader, *steppers)
    seen = []
    for x, y in itertools.chain(loader, loader):
        with accelerator.accumulate(model):
            loss = (model(x) - y).square().mean()
            loss.backward() if plain_backward else accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.5) if accelerator.sync_gradients else None
            for optimizer in steppers:
                optimizer.step()
            scheduler.step()
            for optimizer in steppers:
                optimizer.zero_grad()
        seen.append((loss.detach(), norm, scheduler.get_last_lr(), accelerator.sync_gradients))
    state = accelerator.get_state_dict(model) if accelerator.is_main_process else None
    return seen, state, list(model.state_dict()), isinstance(model, nn.parallel.DistributedDataParallel)


@scenario()
def manual_accumulation_and_local_sgd():
    accelerator = Accelerator()
    utils.set_seed(0)
    model = nn.Linear(4, 4).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, data.DataLoader(Noisy(24), 2))
    for step, (x, y) in enumerate(loader):
        with accelerator.autocast() if step % 2 else accelerator.no_sync(model):
            accelerator.backward((model(x) - y).square().mean())
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    accumulated = [each.detach().clone() for each in model.parameters()]
    with LocalSGD(accelerator, model, 2) as local:
        for x, y in loader:
            accelerator.backward((model(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            local.step()
    return accumulated, [each.detach() for each in model.parameters()]


@scenario()
def bf16():
    accelerator = Accelerator(mixed_precision="bf16")
    utils.set_seed(0)
    model = accelerator.prepare(nn.Linear(4, 4))
    accelerator.backward((output := model(torch.ones(2, 4, device=DEVICE) + accelerator.process_index)).sum())
    plain = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return output.detach(), plain.weight.grad, plain(torch.ones(4, device=DEVICE)).detach()


@scenario()
def collectives():
    accelerator = Accelerator()
    rank, own = accelerator.process_index, torch.tensor([[1.0, 2.0]], device=DEVICE) + accelerator.process_index
    with accelerator.split_between_processes({"a": [1, 2, 3], "b": torch.arange(3)}, apply_padding=True) as part:
        pass
    metrics = [
        (accelerator.gather(batch), accelerator.gather_for_metrics((batch, [batch * 2])))
        for batch in accelerator.prepare(data.DataLoader(range(7), 2))
    ]
    objects = [
        accelerator.gather_for_metrics([{"id": each} for each in batch.tolist()])
        for batch in accelerator.prepare(data.DataLoader(range(5), 2))
    ]
    accelerator.set_trigger() if accelerator.is_last_process else None
    return (
        accelerator.gather({"rows": own, "scalar": own.sum()}),
        [accelerator.reduce(own, how) for how in ("sum", "mean")],
        utils.reduce(own),
        utils.gather_object([rank, "a"]),
        utils.broadcast(own.clone(), accelerator.num_processes - 1),
        utils.broadcast_object_list([rank, {"own": own}]),
        accelerator.pad_across_processes(torch.ones(2, 1 + rank, device=DEVICE), 1, -100, pad_first=True),
        accelerator.gather_for_metrics(torch.tensor([rank], device=DEVICE)),
        part,
        metrics,
        objects,
        accelerator.check_trigger(),
        accelerator.distributed_type.value,
    )


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def small_run(seed, **options):
    accelerator, counter = Accelerator(**options), Counter()
    utils.set_seed(seed)
    models = [network(), nn.Linear(2, 2)]
    optimizer = torch.optim.AdamW(models[0].parameters())
    parts = accelerator.prepare(*models, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9))
    accelerator.register_for_checkpointing(counter)

    def step():
        accelerator.backward(parts[0](torch.randn(3, 4, dtype=torch.float64, device=DEVICE)).square().mean())
        parts[2].step(), parts[3].step(), parts[2].zero_grad()
        counter.count += 1
        return [each.detach().clone() for each in parts[0].parameters()], parts[3].get_last_lr(), counter.count

    return accelerator, parts, step


@scenario()
def files():
    project = utils.ProjectConfiguration("project", automatic_checkpoint_naming=True, total_limit=2)
    accelerator, parts, step = small_run(0, project_config=project)
    for _ in range(3):
        step()
        accelerator.save_state()
    project.automatic_checkpoint_naming = False
    accelerator.save_state("project/state")
    accelerator.save_state("project/pickled", safe_serialization=False)
    accelerator.save_model(parts[0], "project/model")
    accelerator.save_model(parts[0], "project/shards", max_shard_size=250, safe_serialization=False)
    accelerator.wait_for_everyone()
    contents = [torch.load(f"project/pickled/{name}.bin") for name in ("pytorch_model", "optimizer", "scheduler")]
    index = json.loads(Path("project/shards/pytorch_model.bin.index.json").read_text())
    return names_in("project"), contents, index["weight_map"], step()


def resumed(folder):
    accelerator, _, step = small_run(1)
    accelerator.load_state(folder)
    return step()


@scenario()
def resume():
    """From this library's checkpoint, and from the other's once that has run."""
    return resumed("project/state")


@scenario()
def resume_from_the_other():
    others = [each for each in Path.cwd().parent.glob("*/project/state") if each.parents[1] != Path.cwd()]
    return resumed(others[0]) if others else None


def tower(seed):
    draw = random.Random(seed)
    block = lambda width: nn.Sequential(nn.Linear(8, width), nn.LayerNorm(width), nn.Linear(width, 8))  # noqa: E731
    blocks = nn.ModuleList(block(draw.choice((8, 16, 48))) for _ in range(draw.randint(2, 5)))
    model = nn.ModuleDict({"embedding": nn.Embedding(draw.choice((10, 90)), 8), "blocks": blocks})
    model["head"] = nn.Linear(8, model["embedding"].num_embeddings, bias=False)
    if seed % 2:
        model["head"].weight = model["embedding"].weight
    return model


@scenario()
def device_maps():
    found = {}
    for seed, whole in itertools.product(range(150), (None, ["Sequential"])):
        model, draw = tower(seed), random.Random(seed)
        budgets = {device: draw.randint(4000, 12000) for device in draw.choice((["cpu"], [0, "cpu"], [0, 1, "cpu"]))}
        dtype = draw.choice((None, torch.float16))
        device_map = accelerate.infer_auto_device_map(model, budgets, whole, dtype)
        found[seed, bool(whole)] = dict(device_map), dict(utils.compute_module_sizes(model, dtype))
    return found


@scenario()
def offloading():
    folder, x = Path(f"offload-{accelerate.PartialState().process_index}"), torch.ones(3, 4, dtype=torch.float64)
    utils.set_seed(0)
    model = network().eval()
    folder.mkdir()
    torch.save(model.state_dict(), folder / "weights.bin")
    device_map = {"0": "cpu", "1": "cpu", "2": "disk", "3": "disk"}
    outputs = [accelerate.dispatch_model(model, device_map, offload_dir=folder / "dispatched")(x)]
    hook = model[3]._hf_hook
    described = model.hf_device_map, hook.offload, str(hook.execution_device), hook.weights_map["weight"].clone()
    with accelerate.init_empty_weights():
        model = network().eval()
    accelerate.load_checkpoint_in_model(model, str(folder / "weights.bin"), device_map, str(folder / "loaded"))
    outputs.append(accelerate.dispatch_model(model, device_map, offload_dir=folder / "loaded")(x))
    outputs.append(accelerate.disk_offload(network().eval(), folder / "all")(x))
    model = network().eval()
    hooks.attach_align_device_hook(model, "cpu", offload=True)
    outputs.append(model(x))
    devices = [str(each.device) for each in model.state_dict().values()]
    hooks.remove_hook_from_submodules(model)
    outputs.append(model(x))
    written = {name: (folder / name).read_bytes() for name in names_in(folder) if name.endswith(".dat")}
    indices = [json.loads((folder / name).read_text()) for name in names_in(folder) if name.endswith(".json")]
    return [each.detach() for each in outputs], described, devices, written, indices


class Shifting(hooks.ModelHook):
    def __init__(self, by):
        self.by = by

    def pre_forward(self, module, x):
        return (x + self.by,), {}

    def post_forward(self, module, output):
        return output * self.by


@scenario()
def own_hooks():
    utils.set_seed(0)
    model, x, seen = network().eval(), torch.ones(3, 4, dtype=torch.float64), []
    for change in (
        lambda: hooks.add_hook_to_module(model[0], Shifting(2)),
        lambda: hooks.add_hook_to_module(model[0], Shifting(3), append=True),
        lambda: hooks.add_hook_to_module(model[0], Shifting(5)),
        lambda: accelerate.cpu_offload(model, "cpu"),
        lambda: hooks.remove_hook_from_module(model, recurse=True),
    ):
        change()
        seen.append((model(x).detach(), hasattr(model[0], "_hf_hook")))
    return seen, model.state_dict()


@scenario({"place": "cpu"}, {"place": "disk"})
def gpu_offloading(place):
    folder, x = f"for-gpu-{accelerate.PartialState().process_index}", torch.ones(3, 4, dtype=torch.float64)
    utils.set_seed(0)
    model = accelerate.dispatch_model(network().eval(), {"0": 0, "1": place, "2": 0, "3": place}, offload_dir=folder)
    outputs = [model(x), model(x.cuda()), accelerate.cpu_offload(network().eval(), 0)(x)]
    first, handle = accelerate.cpu_offload_with_hook(network().eval(), 0)
    second, _ = accelerate.cpu_offload_with_hook(network().eval(), 0, handle)
    outputs.append(second(first(x)))
    hooks.attach_align_device_hook(model := network().eval(), 0, offload=True)
    outputs.append(model(x))
    hooks.remove_hook_from_submodules(model)
    outputs.append(model(x))
    return [each.detach() for each in outputs], str(first[0].weight.device), str(second[0].weight.device)


@scenario()
def gpu_fp16():
    accelerator = Accelerator(mixed_precision="fp16")
    utils.set_seed(0)
    model = nn.Linear(4, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    seen = []
    for size in (1e-2, 1e2, 1e-2):  # the second overflows
        accelerator.backward(model(torch.full((2, 4), size, device=DEVICE)).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seen.append((accelerator.optimizer_step_was_skipped, accelerator.scaler.get_scale()))
    return seen, [each.detach() for each in model.parameters()]


@scenario()
def utilities():
    model = tower(1)
    sizes = utils.compute_module_sizes(model)
    return (
        utils.find_tied_parameters(model),
        utils.get_max_layer_size(list(model.named_children()), sizes, ["Sequential"]),
        utils.calculate_maximum_sizes(model),
        utils.get_max_memory({"disk": "1GB", "cpu": "1KiB"}),
        [utils.convert_file_size_to_int(each) for each in ("1KB", "1Kb", "1.5GiB", "0GB", 7)],
        [utils.convert_bytes(each) for each in (1, 1024, 1234567)],
        [utils.dtype_byte_size(each) for each in (torch.bool, torch.bfloat16, utils.CustomDtype.INT4)],
        utils.concatenate([{"a": [torch.ones(1)]}, {"a": [torch.zeros(2)]}]),
        utils.recursively_apply(torch.neg, {"a": (torch.ones(1), "text")}),
        utils.listify(utils.convert_to_fp32([torch.ones(2).half()])),
        utils.find_batch_size({"a": torch.ones(3, 1)}),
        [name for name, _ in utils.named_module_tensors(network(), recurse=True)],
        utils.DistributedDataParallelKwargs(find_unused_parameters=True).to_kwargs(),
        utils.TorchDynamoPlugin(backend="inductor", dynamic=True).to_kwargs(),
        [str(each) for each in (utils.DistributedType.NO, utils.LoggerType.COMETML, utils.DynamoBackend.NO)],
        accelerate.ParallelismConfig(2, 2, 2, 2).dp_cp_dim_names,
    )


if __name__ == "__main__":
    main()
