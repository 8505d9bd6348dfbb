"""A copy of Dynamo's graph with the rewrites in it.

A node that no rewrite touches is copied as it is. One that a rewrite reaches into, such as a
matmul or a whole multi_head_attention_forward, is replaced by those of its ATen ops that still
matter. The original graph is never changed, so a failure here loses nothing.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx

from attnfuse.compat import dispatch, dynamo, symints
from attnfuse.passes.capture import flex
from attnfuse.passes.capture.interpreter import reads_only_metadata
from attnfuse.passes.capture.trace import OPAQUE, AtenOp, Trace, Value, map_tree, values_in
from attnfuse.passes.rewrite.liveness import Liveness, StandIn

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Splicer:
    def __init__(
        self,
        trace: Trace,
        replacements: Mapping[AtenOp, StandIn],
        delays: Mapping[AtenOp, AtenOp],  # a write: the op that it must follow
    ) -> None:
        self.trace, self.replacements, self.delays = trace, replacements, delays
        self.live = Liveness(trace, replacements)
        self.graph = fx.Graph()
        self.nodes: dict[fx.Node, Any] = {}  # the stand-ins of Dynamo's nodes
        self.values: dict[Value, fx.Node] = {}
        self.symbols: dict[sympy.Expr, fx.Node] = {}
        self.emitted_for: dict[AtenOp, list[fx.Node]] = {}  # by the op that was replaced
        self.made_for: dict[fx.Node, list[fx.Node]] = {}  # by Dynamo's node
        self._source: fx.Node | None = None

    def build(self) -> fx.Graph:
        by_owner: dict[fx.Node | None, list[AtenOp]] = {}
        for op in self.trace.ops:
            by_owner.setdefault(op.owner, []).append(op)
        for node in self.trace.module.graph.nodes:
            self._source = node
            before = next(iter(reversed(self.graph.nodes)), None)
            self._visit(node, by_owner.get(node, []))
            newest = reversed(self.graph.nodes)
            self.made_for[node] = list(itertools.takewhile(lambda n: n is not before, newest))  # noqa: B023
        self._keep_examples_of_results()
        self.graph.lint()
        return self.graph

    def _visit(self, node: fx.Node, ops: list[AtenOp]) -> None:
        live = [op for op in ops if op in self.live.ops]
        result = self.trace.results[node]
        complete = all(source in self.nodes for source in node.all_input_nodes)
        if any(op.name == OPAQUE for op in ops) or (
            complete and self._is_intact(ops, live, result)
        ):
            self._copy(node, result)
            return
        for op in live:
            if op not in self.delays:
                self._emit_or_replace(op)
            for write in (w for w, after in self.delays.items() if after is op):
                self._emit_or_replace(write)
        if values_in(result):
            if all(value in self.values for value in values_in(result)):
                self.nodes[node] = map_tree(result, Value, self.values.__getitem__)
        elif not ops and reads_only_metadata(node):
            self.nodes[node] = map_tree(result, _SYMBOLIC, self._number)
        elif not ops:
            raise AssertionError(f"{node.name} has lost an input")

    def _keep_examples_of_results(self) -> None:
        """Only Dynamo's say what needs a gradient, and a subgraph's caller reads that off them."""
        for result in self.trace.module.graph.output_node().all_input_nodes:
            if isinstance(stand_in := self.nodes[result], fx.Node):
                stand_in.meta["example_value"] = dynamo.example(result)

    def _is_intact(self, ops: list[AtenOp], live: list[AtenOp], result: Any) -> bool:
        if ops and not live:
            return False
        if any(op in self.replacements or op in self.delays for op in live):
            return False
        if live and flex.is_beyond_inductor(live[0].owner):  # it can run the call's spelling
            return False
        needs = self.live.needed_by
        named = values_in(result)
        hidden = (v for op in ops for v in op.outputs if v in needs and v not in named)
        return not any(self._is_needed_elsewhere(value) for value in hidden)

    def _is_needed_elsewhere(self, value: Value) -> bool:
        assert value.op is not None
        return self.live.needed_by[value].owner is not value.op.owner

    def _copy(self, node: fx.Node, result: Any) -> None:
        copy = self.nodes[node] = dynamo.copy_node(self.graph, node, self.nodes.__getitem__)
        if node.op == "placeholder" or node.op == "get_attr" or node.op.startswith("call"):
            self._bind(result, copy)
        example = node.meta.get("example_value")
        if isinstance(example, _SYMBOLIC):
            for expr in symints.symbols_of(example):
                self.symbols.setdefault(expr, copy)

    def _bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Value):
            self.values.setdefault(result, node)
        elif isinstance(result, tuple | list):
            for position, item in enumerate(result):
                if any(v in self.live.needed_by and v not in self.values for v in values_in(item)):
                    self._bind(item, self._call(operator.getitem, (node, position), {}, item))

    def _emit_or_replace(self, op: AtenOp) -> None:
        stand_in = self.replacements.get(op, op)
        last = next(iter(reversed(self.graph.nodes)))
        if isinstance(stand_in, AtenOp):
            self._emit(stand_in)
        self.values.update(zip(op.outputs, map(self._node, values_in(stand_in))))
        if stand_in is not op:
            self.emitted_for[op] = []
            while (last := last.next).op != "root":
                self.emitted_for[op].append(last)

    def _emit(self, op: AtenOp) -> None:
        if op.name == "lift_fresh" and op.args[0].op is None and op.args[0] not in self.values:
            literal = op.args[0]
            with dispatch.real_tensors():
                data = literal.fake.tolist()
            options = {"dtype": literal.dtype, "device": literal.device}
            self._bind(op.result, self._call(torch.tensor, (data,), options, op.result))
            return
        args, kwargs = map_tree((op.args, op.kwargs), (Value, *_SYMBOLIC), self._argument)
        with self._below_autocast(op):
            self._bind(op.result, self._call(op.target, args, kwargs, op.result))

    @contextmanager
    def _below_autocast(self, op: AtenOp) -> Iterator[None]:
        """The trace holds autocast's casts already, so it must not act on an op a second time."""
        is_on = self._source in self.trace.under_autocast and op.inputs
        if not (is_on and dispatch.follows_autocast(op.target, op.inputs[0].device.type)):
            yield
            return
        settings = op.inputs[0].device.type, None, False, None
        region = self.graph.call_function(dynamo.ENTER_AUTOCAST, settings)
        yield
        self.graph.call_function(dynamo.EXIT_AUTOCAST, (region,))

    def _call(self, target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), kwargs)
        assert self._source is not None
        node.meta = {key: self._source.meta[key] for key in _PROVENANCE if key in self._source.meta}
        node.meta["example_value"] = map_tree(result, Value, lambda value: value.fake)
        return node

    def _argument(self, argument: Any) -> Any:
        return self._node(argument) if isinstance(argument, Value) else self._number(argument)

    def _node(self, value: Value) -> fx.Node:
        if value not in self.values:
            assert value.op is not None and value.op.owner is None, "a needed value was dropped"
            self._emit(value.op)
        return self.values[value]

    def _number(self, number: Any) -> Any:
        expr = symints.symbolic(number)
        if not isinstance(expr, sympy.Basic):
            return expr
        if expr not in self.symbols:
            for symbol in expr.free_symbols - self.symbols.keys():
                self.symbols[symbol] = self._measured(symbol)
            self.symbols[expr] = symints.emit_symbolic(self.graph, expr, self.symbols)
            self.symbols[expr].meta.setdefault("example_value", number)
        return self.symbols[expr]

    def _measured(self, symbol: sympy.Expr) -> fx.Node:
        """A symbol that no node holds is the size of some tensor."""
        for value, node in self.values.items():
            for dim, size in enumerate(value.sizes):
                if symints.symbolic(size) == symbol:
                    return self._call(torch.ops.aten.sym_size.int, (node, dim), {}, size)
        raise AssertionError(f"nothing in the graph gives {symbol}")
