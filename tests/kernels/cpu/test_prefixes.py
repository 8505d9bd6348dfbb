"""Decoding reads the pages that requests begin with once for all of them."""

import pytest
import torch

from attnfuse import serving
from tests.kernels.programs import BF16, E4M3, F32
from tests.serving.oracle import cumulative, ints

PAGE, HEADS, SIZE = 16, 2, 32


class Requests:
    """Each is (queries, keys, whose pages it begins with, how many of them)."""

    def __init__(self, requests, dtype=F32, group=3, storage=None):
        self.queries, self.keys = ([request[n] for request in requests] for n in (0, 1))
        width = -(-max(self.keys) // PAGE)
        self.table = torch.randperm(len(requests) * width).view(-1, width).int()
        for row, (*_, source, pages) in zip(self.table, requests):
            row[:pages] = self.table[source, :pages].clone()
        self.q = torch.randn(sum(self.queries), HEADS * group, SIZE).to(dtype)
        shape = (2, self.table.numel(), PAGE, HEADS, SIZE)
        self.k, self.v = torch.randn(shape).to(storage or dtype)

    def run(self, **options):
        sizes = {"max_seqlen_q": max(self.queries), "max_seqlen_k": max(self.keys)}
        pages = {"seqused_k": ints(self.keys), "block_table": self.table}
        starts = cumulative(self.queries)
        return serving.flash_attn_varlen_func(
            self.q, self.k, self.v, starts, causal=True, **sizes, **pages, **options
        )

    def unshared(self):
        """The same requests, each with a copy of its pages."""
        self.k, self.v = (x.float()[self.table.flatten()].to(x.dtype) for x in (self.k, self.v))
        self.table = torch.arange(self.table.numel()).view_as(self.table).int()
        return self

    def check(self, **options):
        out, alone = self.run(**options), self.unshared().run(**options)
        tolerance = 1e-5 if out.dtype == F32 else 1e-2
        torch.testing.assert_close(out, alone, rtol=tolerance, atol=tolerance)
        return not torch.equal(out, alone)  # the products round otherwise when they are shared


MIXTURE = [
    *[(1, 700 + 9 * n, 0, 43) for n in range(5)],
    (1, 300, 0, 9),  # leaves early
    (2, 690, 0, 43),  # more rows
    (40, 720, 0, 43),  # a chunk of a prompt
    (1, 688, 0, 43),  # nothing of its own
    (0, 700, 0, 43),
    *[(1, 260, 10, 12)] * 2,
    (1, 50, 0, 3),
]


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("dtype, storage", [(F32, None), (BF16, None), (F32, E4M3)], ids=str)
def test_a_mixture(set_threads, threads, dtype, storage):
    set_threads(threads)
    is_shared = Requests(MIXTURE, dtype, storage=storage).check()
    assert is_shared or dtype == BF16  # whose own rounding may hide the difference


@pytest.mark.parametrize("group", [1, 7])
def test_more_requests_than_share_one_pass(group):
    assert Requests([(1, 150 + n, 0, 9) for n in range(70)], group=group).check()


def test_each_request_keeps_its_own_scores_and_window():
    requests = Requests([(1, 600 + 30 * n, 0, 37) for n in range(4)])
    options = {"alibi_slopes": torch.rand(4, 6) / 50, "s_aux": torch.randn(6), "softcap": 9.0}
    assert requests.check(window_size=(400, 0), **options)


def test_a_page_of_its_own_amid_the_shared_ones():
    requests = Requests([(1, 600, 0, 36)] * 4)
    requests.table[2, 5] = requests.table[3, -1]
    assert requests.check()


def test_batch_invariant_mode_shares_nothing():
    with serving.set_batch_invariant():
        assert not Requests(MIXTURE).check()
