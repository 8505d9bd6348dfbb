import pytest
import torch

from attnfuse.errors import ProgramError
from attnfuse.runtime import ops
from tests.passes.rewrite import test_writes as writes
from tests.test_backend import causal, qkv


def calls_of(function, args):
    """The arguments that each op is given when `function` is compiled."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from attnfuse.backend import eager_backend

    found = {}

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "attnfuse":
                found[op] = args
            return op(*args, **kwargs or {})

    def backend(module, inputs):
        forward = eager_backend(module, inputs)

        def run(*values):
            with Spy():
                result = forward(*values)
                if result[0].requires_grad:
                    result[0].sum().backward(retain_graph=True)
            return result

        return run

    torch.compile(function, backend=backend)(*args)
    return found


def masked(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


def test_every_op_passes_opcheck():
    calls = calls_of(writes.by_index_copy, writes.step_inputs())
    calls |= calls_of(masked, [*qkv(length=130), torch.randn(130, 130)])
    calls |= calls_of(causal, [x.requires_grad_() for x in qkv()])
    calls[ops.checked_index] = torch.tensor([2, 0]), 3, "positions"
    calls[ops.snapshot] = (torch.randn(3, 4).T.requires_grad_(),)
    backward = calls[ops.site_gradients]
    calls[ops.site_gradients] = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, backward
    )
    assert set(calls) == {op for op in vars(ops).values() if isinstance(op, type(ops.attention))}
    for op, args in calls.items():
        torch.library.opcheck(op, args)


def test_a_direct_call_with_the_wrong_tensors_is_refused():
    program, (q, k, v), ints, _ = calls_of(causal, qkv())[ops.attention]
    for tensors, words in (
        ([q, k], "takes 3 tensors"),
        ([q, k.double(), v], "k must be torch.float32"),
        ([q, k, v[:, :, :5]], "may leave dimension 2 of v"),
    ):
        with pytest.raises(ProgramError, match=words):
            ops.attention(program, tensors, ints, None)
    with pytest.raises(ProgramError, match="program characters"):
        ops.attention(program + " " * 70_000, [q, k, v], ints, None)
