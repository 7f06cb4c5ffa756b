"""Lets `FlopCounterMode` count the convolutions with the formulas that it uses for stock's."""

import importlib.util
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from .. import library, programs

_COUNTER = "torch.utils.flop_counter"


def _register(counter: ModuleType) -> None:
    def product(transposed: bool, input: Any, weight: Any, *_: Any, out_shape: Any) -> int:
        return counter.conv_flop_count(input, weight, out_shape, transposed=transposed)

    def weight_gradient(transposed: bool, input: Any, grad: Any, *rest: Any, out_val: Any) -> int:
        _, _, stride, offset, dilation, groups, _ = rest
        stock = counter.flop_registry[torch.ops.aten.convolution_backward]
        arguments = (None, stride, offset, dilation, transposed, None, groups, (False, True, False))
        return stock(grad, input, out_val[0], *arguments, out_val=(None, out_val[0], None))

    def fused(
        input: Any, weight: Any, _bias: Any, transposed: bool, *_: Any, out_shape: Any
    ) -> int:
        return product(transposed, input, weight, out_shape=out_shape)

    def program(*arguments: Any, out_shape: Any) -> int:
        total = 0
        for step, input, output in programs.shapes(programs.decode(*arguments)):
            if step.op is programs.Op.CONV:
                total += product(step.transposed, input, step.weight, out_shape=output)
        return total

    register = counter.register_flop_formula
    register(torch.ops._torch_pad_ext.fused_conv)(fused)
    register(programs.run_program.overloadpacket)(program)
    for forward, input, weight, transposed in library.FAMILIES:
        register(forward.overloadpacket)(partial(product, transposed))
        register(input.overloadpacket)(partial(product, not transposed))
        register(weight.overloadpacket, get_raw=True)(partial(weight_gradient, transposed))


class _RegisterOnImport:
    """Waits for the counter's first import, which loads Triton and takes 0.2 s on CUDA builds."""

    def __init__(self) -> None:
        self.searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _COUNTER or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


if _COUNTER in sys.modules:
    _register(sys.modules[_COUNTER])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
