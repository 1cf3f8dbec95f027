"""Turning off one of Paceline's means of speed, to see what it gives."""

import os
from unittest import mock

SWITCHES = {
    "fused_optimizer": "paceline.tuning.fused._can_fuse",
    "kept_memory": "paceline.tuning.pinning.keep_freed_memory",
    "pinning": "paceline.tuning.pinning.pin",
    "onednn": "paceline.tuning.matmul.onednn_is_faster",
    "dropout_masks": "paceline.tuning.dropout.use_quick_masks",
    "tensor_rows": "paceline.data.rows.can_take",
}
LEVERS = ["shared_memory", *SWITCHES]


def turn_off(lever):
    if lever == "shared_memory":
        os.environ["PACELINE_TRANSPORT"] = "gloo"
    # gloo's threads would be pinned to the core of the process that waits for them.
    mock.patch(SWITCHES["pinning" if lever == "shared_memory" else lever], lambda *_: False).start()
