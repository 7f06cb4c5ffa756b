"""The command-line options that choose layers and set the machine up."""

import argparse

import torch

from torch_pad_ext._ops import select

from .seeded import odd_conv_layer, random_conv_layer
from .timing import keep_heap_warm
from .workloads import ConvLayer, conv_layers

_KINDS = {"plain": False, "transposed": True}
CAPS = """use this one in our kernels. To hold stock and OpenVINO to AVX2 as well, set
ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 in the environment.
ONNX Runtime has no such setting"""


def parse(parser: argparse.ArgumentParser, seconds: float) -> argparse.Namespace:
    """Adds the shared options to `parser`, reads the command line, and acts on them."""
    add = parser.add_argument
    add("--only", choices=_KINDS, help="only these convolutions")
    add("--family", nargs="+", help="only convolutions of these families")
    add("--match", nargs="+", help="only layers whose name contains one of these")
    add("--random", type=int, metavar="N", help="N seeded convolutions of each kind")
    add("--odd", action="store_true", help="draw them with odd shapes, in any dtype and layout")
    add("--hard", action="store_true", help="the listed hard cases, and not the models' layers")
    add("--first-seed", type=int, default=0, help="of the seeded convolutions")
    add("--seconds", type=float, default=seconds, help="for each row, at least")
    add("--instruction-set", choices=select.INSTRUCTION_SETS, help=CAPS)
    add("--default-allocator", action="store_true", help="do not keep the heap warm")
    options = parser.parse_args()
    if not options.default_allocator:
        keep_heap_warm()
    hold_to(options.instruction_set)
    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, {threads} threads, {select.instruction_set()}")
    return options


def hold_to(instruction_set: str | None) -> None:
    if instruction_set:
        torch.ops._torch_pad_ext.force_instruction_set(
            select.INSTRUCTION_SETS.index(instruction_set)
        )


def is_matched(name: str, options: argparse.Namespace) -> bool:
    return not options.match or any(part in name for part in options.match)


def chosen_layers(options: argparse.Namespace) -> dict[str, list[ConvLayer]]:
    """The plain and the transposed convolutions that the options ask for."""
    chosen = {}
    for kind in [options.only] if options.only else _KINDS:
        seeds = range(options.first_seed, options.first_seed + (options.random or 0))
        draw = odd_conv_layer if options.odd else random_conv_layer
        seeded = [draw(seed, _KINDS[kind]) for seed in seeds]
        chosen[kind] = [
            layer
            for layer in seeded or conv_layers(_KINDS[kind], options.hard)
            if is_matched(layer.name, options)
            and layer.family in (options.family or [layer.family])
        ]
    return chosen
