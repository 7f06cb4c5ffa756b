"""Says what the backend did to a node, or why it did not, with the path of the node's module."""

import logging
import re

from torch.fx import Node

_logger = logging.getLogger("torch_pad_ext.compile")
# The key of `Node.meta` under which a replacement keeps the name of the node that was traced.
TRACED_NAME = "torch_pad_ext_name"


def _module_path(node: Node) -> str:
    """Dynamo spells "body.0" as `L['self']._modules['body']._modules['0']`, or in a like way."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    words = re.findall(r"[\w-]+", stack[-1][0]) if stack else []
    return ".".join([each for each in words if each not in ("getattr", "_modules")][2:])


def _label(node: Node) -> str:
    name, path = node.meta.get(TRACED_NAME, node.name), _module_path(node)
    return f"{name} ({path})" if path else name


def replaced(node: Node) -> None:
    _logger.info("replaced %s with our operator", _label(node))


def left(node: Node, reason: object, level: int) -> None:
    _logger.log(level, "left %s: %s", _label(node), reason)


def folded(node: Node, into: Node) -> None:
    _logger.info("folded %s into %s", _label(node), _label(into))


def one_pass(first: Node, last: Node) -> None:
    _logger.info("made the activation from %s to %s one pass", _label(first), _label(last))


def one_call(first: Node, last: Node, steps: int) -> None:
    _logger.info("made one call of %d steps from %s to %s", steps, _label(first), _label(last))


def not_in_run(node: Node, reason: object, level: int) -> None:
    _logger.log(level, "did not take %s into a run: %s", _label(node), reason)


def not_folded(node: Node, into: Node, reason: object, level: int = logging.INFO) -> None:
    _logger.log(level, "did not fold %s into %s: %s", _label(node), _label(into), reason)


def copied(node: Node, reason: str) -> None:
    _logger.info("copied the input of %s: %s", _label(node), reason)
