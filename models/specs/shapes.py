"""The shapes of weights, by name."""

Shapes = dict[str, tuple[int, ...]]


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    return shapes | {f"{name}.bias": (outputs,)} if bias else shapes


def prefix_shapes(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
