"""What a node costs, and how often it runs."""

import math
from collections.abc import Callable, Iterator, Sequence

from fnn.ir.nodes import Node


def flops(node: Node) -> int:
    """Two for each multiply-add of a matrix product or a convolution, in one run."""
    fields, name = node.fields, node.name
    if name == "Matmul":
        return 2 * fields["out"].size * fields["lhs"].shape[-1]
    if name.startswith("ConvTranspose"):
        # An input reaches at most every output. That binds in the gradient of a weight.
        taps = list(map(min, fields["weight"].shape[2:], fields["out"].shape[2:]))
        return 2 * fields["x"].size * fields["weight"].shape[1] * math.prod(taps)
    if name == "DeformableConv2dBackward":
        return 4 * fields["out_grad"].size * math.prod(fields["weight"].shape[1:])
    if name.startswith(("Conv", "DeformableConv")):
        return 2 * fields["out"].size * math.prod(fields["weight"].shape[1:])
    if name == "dot_general":
        (summed, _), _ = node.eqn.params["dimension_numbers"]
        return 2 * node.outputs[0].size * math.prod(node.inputs[0].shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        weight, p = node.inputs[1], node.eqn.params
        taps = [weight.shape[axis] for axis in p["dimension_numbers"].rhs_spec[1:]]
        return 2 * node.outputs[0].size * math.prod(taps) // math.prod(p["lhs_dilation"])
    return 0


def traffic(node: Node) -> int:
    """The bytes of a node's inputs and outputs. Those of a loop or cond count inside it."""
    return 0 if node.flow else sum(x.size * x.dtype.itemsize for x in node.inputs + node.outputs)


def counted(
    nodes: Sequence[Node], cost: Callable[[Node], int] = flops
) -> Iterator[tuple[Node, int]]:
    """Every node with its number of runs. Of a cond's branches, only the costliest runs."""

    def total(block: list[tuple[Node, int]]) -> list[int]:
        return [sum(n * measure(node) for node, n in block) for measure in (cost, traffic)]

    for node in nodes:
        if flow := node.flow:
            blocks = [list(counted(block, cost)) for block in flow.blocks]
            costliest = max(blocks, key=total) if node.name == "cond" else None
            for block in blocks:
                runs = len(flow.indices) if costliest is None else int(block is costliest)
                yield from ((inner, n * runs) for inner, n in block)
        yield node, 1
