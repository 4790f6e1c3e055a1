"""The one private name of torch that export uses."""

import torch


def hush_exporter() -> None:
    """Stop a failing export from printing its whole graph. Call it from inside the traced code.

    The exporter turns its log on as it starts, whatever `verbose` says.
    """
    torch._C._jit_set_onnx_log_enabled(False)
