"""What `freeze` adds to a model's own module that calls `F.pad` or a convolution itself."""

from typing import Any

from torch import nn

from .._ops import enabling, torch_private


class Calling(nn.Module):
    """Runs as under `enable`, in its own thread only. Pickles name this class, so it stays."""

    @torch_private.start_dynamo_below
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch_private.is_capturing():
            return super().__call__(*args, **kwargs)
        before = enabling.enable_thread(True)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            enabling.enable_thread(before)
