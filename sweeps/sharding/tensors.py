"""A model as tensors with logical axes, and the operations between them."""

import math
from typing import Literal, NamedTuple


class Tensor(NamedTuple):
    name: str
    role: Literal["weight", "activation", "index"]  # an index has no gradient
    axes: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Operation(NamedTuple):
    """It sums over each dimension that its operands have and its result lacks."""

    name: str
    kind: Literal["product", "lookup", "elementwise", "norm", "attention", "reduction"]
    operands: tuple[Tensor, ...]
    result: Tensor
    whole: tuple[tuple[str, str], ...] = ()  # (operand, logical axis) that it needs unsplit
    regathers: bool = False  # it keeps its share of an input, and gathers it again going backward

    @property
    def weights(self) -> list[Tensor]:
        return [operand for operand in self.operands if operand.role == "weight"]


def weight(name: str, **sizes: int) -> Tensor:
    return Tensor(name, "weight", tuple(sizes), tuple(sizes.values()))


def activation(name: str, **sizes: int) -> Tensor:
    return Tensor(name, "activation", tuple(sizes), tuple(sizes.values()))
