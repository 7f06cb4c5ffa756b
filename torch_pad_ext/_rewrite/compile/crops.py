"""Keeps Inductor from leaving the end of a cropped tensor unwritten.

Inductor's CPU code splits a loop whose index is divided by a constant, and drops the remainder of
its range. A crop or a slice that is fused with what precedes it makes such a range.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..._spec.symbolic import always


def may_crop(widths: Sequence[Any]) -> bool:
    return not all(always(width >= 0) for width in widths)


def without_remainders(split: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's `try_loop_split`, for the loops that it would split exactly."""

    def try_loop_split(scheduling: Any, nodes: list[Any]) -> Any:
        bodies = [node.node.get_default_sizes_body()[1] for node in nodes if _is_loop(node)]
        divisions = {
            part.args
            for body in bodies
            for index in body.indexing_exprs.values()
            for part in (index.find(_is_division) if hasattr(index, "find") else ())
        }
        for variable, divisor in divisions:
            ranges = [body.var_ranges[variable] for body in bodies if variable in body.var_ranges]
            if any(size % divisor != 0 for size in ranges):
                return nodes
        return split(scheduling, nodes)

    return try_loop_split


def _is_loop(node: Any) -> bool:
    return hasattr(node.node, "get_default_sizes_body")


def _is_division(part: Any) -> bool:
    return any(kind.__name__ == "FloorDiv" for kind in type(part).__mro__)
