"""What is known of torch's optimizers."""

from torch import optim

ELEMENTWISE = {
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
}
"""Each element's update depends on no other element, so any part of a weight can be stepped as if it were one."""


def is_torchs_own(optimizer: optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")
