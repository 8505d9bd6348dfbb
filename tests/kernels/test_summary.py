"""Every lowering's mask summary against one made from the dense mask, tile by tile."""

import pytest
import torch

from attnfuse.errors import IndexOutOfRange
from attnfuse.ir import text
from attnfuse.ir.expr import apply
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import KEY_TILE, SOME_MASKED, SOME_VISIBLE, SUMMARY_ROWS, Summary
from attnfuse.runtime import ops
from tests.kernels.programs import MINIMUM, Shape, b, blocky_mask, g, i, j, operands, reader


def arguments(device, n, tensors, batch, rows, visible, unmasked):
    program = Summary(tuple(operands(tensors).values()), batch, rows, j, visible, unmasked)
    ints = [n.batch, n.heads, n.group, n.queries, n.keys]
    return text.dumps(program), [tensor.to(device) for tensor in tensors.values()], ints


def expected(visible, unmasked):
    """From masks of shape [batch, rows, keys]."""
    batch, rows, keys = visible.shape
    result = torch.zeros(batch, min(rows, SUMMARY_ROWS), -(-keys // KEY_TILE), dtype=torch.uint8)
    step = max(1, -(-rows // SUMMARY_ROWS))
    for block, row in enumerate(range(0, rows, step)):
        for tile, key in enumerate(range(0, keys, KEY_TILE)):
            part = slice(None), slice(row, row + step), slice(key, key + KEY_TILE)
            result[:, block, tile] = (
                visible[part].any((1, 2)) * SOME_VISIBLE + ~unmasked[part].all((1, 2)) * SOME_MASKED
            )
    return result


@pytest.mark.parametrize(
    "queries, keys", [(1, 1), (3, 63), (64, 64), (65, 65), (5, 1000), (2051, 130), (0, 5), (5, 0)]
)
def test_a_boolean_mask(device, queries, keys):
    n = Shape(queries, keys, batch=2)
    mask = blocky_mask(n, empty_rows=True)
    held = reader({"mask": mask})("mask", b, i, j)
    result = ops.mask_summary(*arguments(device, n, {"mask": mask}, (b,), (i,), held, held))
    assert torch.equal(result.cpu(), expected(mask, mask))


def test_a_bias_is_visible_but_not_open(device):
    n = Shape(9, 200, group=3)
    mask = torch.zeros(3, 9, 200)
    mask[1, :, 64:128], mask[2, 4, 199], mask[0, 2, 0] = MINIMUM, 0.5, torch.nan
    term = reader({"mask": mask})("mask", g, i, j)
    conditions = ~(term <= -3e38), apply(Op.EQ, term, 0.0)
    result = ops.mask_summary(*arguments(device, n, {"mask": mask}, (), (i, g), *conditions))
    flat = mask.transpose(0, 1).reshape(1, 27, 200)
    assert torch.equal(result.cpu(), expected(flat != MINIMUM, flat == 0))


def test_key_padding_has_no_rows(device):
    n = Shape(keys=200, batch=3)
    mask = torch.arange(200) < torch.tensor([[0], [64], [130]])
    held = reader({"mask": mask})("mask", b, j)
    call = arguments(device, n, {"mask": mask}, (b,), (), held, held)
    assert torch.equal(ops.mask_summary(*call).cpu(), expected(mask[:, None], mask[:, None]))
    torch.library.opcheck(ops.mask_summary, call)


def test_an_index_out_of_range_raises(device):
    if device.type != "cpu":
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    tensors = {"mask": torch.ones(70, dtype=torch.bool), "order": torch.arange(70) + 1}
    at = reader(tensors)
    held = at("mask", apply(Op.CHECKED, at("order", j), 70))
    with pytest.raises(IndexOutOfRange, match="index 70 in order"):
        ops.mask_summary(*arguments(device, Shape(keys=70), tensors, (), (), held, held))
