"""A client's JAX function, compiled as one with the method that it calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from exjax._support.memory import collector_paused
from exjax.runtime.calling.structure import Binder, unflatten
from exjax.runtime.execution.executable import Executable
from exjax.runtime.execution.options import Options
from exjax.runtime.execution.table import ShapeTable
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import DELEGATE, Graph, Node, Value, map_values
from exjax_ir.program import Program


class Function(ShapeTable):
    """Takes arrays and lists of arrays by name, in the same dtypes at every call, and gives a list of arrays.

    The function calls the method with the model's own arguments, and gets the model's own result. The method's checks,
    such as those of indices, are not made, so the client must have made them.

    On a mesh, an argument stays where it lies, which must follow from its shape, and each device gets all of one from
    the host. The last results take the places of the arguments in `donate`, in that order, and each device gets all
    of the others. If nothing is donated, the results lie as the arguments that they are made from.
    """

    def __init__(
        self, function: Callable[..., Any], method: Program | None, options: Options, donate: Collection[str]
    ) -> None:
        graph = _only_delegate(method, options).args["graph"] if method else Graph((), (), ())
        super().__init__(graph, options.within(f"{function.__module__}.{function.__qualname__}"))
        self._function, self._method, self._donate = function, method, donate
        self._weights = {value: method.weights[name] for name, value in method.weight_inputs.items()} if method else {}

    def __call__(self, **arguments: Any) -> list[jax.Array]:
        arrays, executable = self._executable(arguments)
        results = executable.code([*arrays, *self._weights.values()])
        return jax.tree.leaves(results) if self.options.placement else results

    def prepare(self, **arguments: Any) -> None:
        """Compile for the shapes of these arguments, which may be `jax.ShapeDtypeStruct`s."""
        self._executable(arguments, for_good=True)

    def _executable(self, arguments: Mapping[str, Any], for_good: bool = False) -> tuple[list[Any], Executable]:
        arrays, tree = jax.tree_util.tree_flatten(arguments)
        return arrays, self._find((tree, *[array.shape for array in arrays]), arguments, for_good)

    @collector_paused()
    def _compile(self, call: Mapping[str, Any]) -> Executable:
        from exjax.runtime.execution.tracing import Compiler

        leaves, tree = jax.tree.flatten_with_path(call)
        donated = [index for index, (path, _) in enumerate(leaves) if path[0].key in self._donate]
        operands = [*((self._place_of(array), array) for _, array in leaves), *self._weights.items()]
        compiler, count = Compiler(self.graph, self.options, operands, frozenset()), len(leaves)

        def compute(*arrays: jax.Array) -> list[jax.Array]:
            arguments, weights = jax.tree.unflatten(tree, arrays[:count]), arrays[count:]
            function = self._function
            if self._method:
                method = partial(_call_method, self._method, compiler.run_graph, dict(zip(self._weights, weights)))
                function = partial(function, method)
            return list(function(**arguments))

        if not self.options.placement:
            return compiler.compile(compiler.lower(compute, donated), may_loop=True)

        def on_mesh(*arrays: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            results = compute(*arrays)
            others = len(results) - len(donated)
            return results[:others], results[others:]

        kept = [self._place_of(array) for name in self._donate for array in jax.tree.leaves(call[name])]
        places = (self.options.sharding, kept) if self._donate else None
        executable = compiler.compile(compiler.lower(on_mesh, donated, places), may_loop=True)
        executable.code = replace(executable.code, shardings=())  # nothing has to be moved
        return executable

    def _place_of(self, array: Any) -> jax.sharding.Sharding:
        return (self.options.placement and getattr(array, "sharding", None)) or self.options.sharding


def _only_delegate(method: Program, options: Options) -> Node:
    nodes = method.graph.nodes
    if [node.op for node in nodes] != [DELEGATE]:
        host = next(filter(options.target.needs_host, nodes), method)
        raise UnsupportedError(f"{host!r} needs values on the host, which a step on the device cannot have")
    if len(method.user_outputs) < len(method.graph.outputs):
        raise UnsupportedError(f"the method {method.name!r} writes to a buffer or an input, which a step cannot keep")
    return nodes[0]


def _call_method(
    method: Program, run_graph: Callable[..., Sequence[Any]], weights: dict[Value, jax.Array], /, **arguments: Any
) -> Any:
    """`run_graph` traces the graph of the method's delegate. Each argument is cast to the type of its input."""
    (delegate,) = method.graph.nodes
    given = zip(method.user_inputs.values(), Binder(method)((), arguments))
    env = weights | {value: array.astype(value.tensor.dtype) for value, array in given}
    env.update(zip(delegate.outputs, run_graph(*map_values(env.__getitem__, delegate.args["operands"]))))
    return unflatten(method.call.result, iter(map_values(env.__getitem__, method.graph.outputs)))
