"""Uses of a GPU that hide work from the hooks. Each figure is right, or null with the reason."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from hpcbench.probe.flops.step_flops import StepFlops
from support.ranks import result_in, run_attempts, write_job

STYLES = ["second_stream", "graph", "graph_without_update"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("styles")
    sections = {
        "workload": {"device": "cuda", "precision": "fp32"},
        "measure": {"warmup_steps": 4, "steps": 10},
        "batch": {"per_device": 8},
    }
    run_attempts(1, "simulated_styles", [write_job(root / name, **sections) for name in STYLES])
    return root


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_a_step_takes_what_it_takes_on_the_simulated_device(root, style):
    result, seen = result_in(root / style), json.loads((root / style / "seen.json").read_text())
    metrics = result.metrics
    assert (result.invalid, seen["faults"], metrics.samples) == ([], {}, 10 * 8)
    assert metrics.step_time_s == pytest.approx(seen["step_s"], rel=0.02)
    assert metrics.flops_per_sample == 2 * 2 * 16 * 16
    assert (metrics.forward_s is None) == style.startswith("graph")


class FusedAttention(torch.autograd.Function):
    """Its work is done where the dispatcher does not see it."""

    forward = staticmethod(lambda _, x: x + 0)
    backward = staticmethod(lambda _, gradient: gradient)


class OwnLinear(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x @ torch.eye(16))
    backward = staticmethod(lambda _, gradient: gradient @ torch.eye(16))


class Kernel:
    """Triton's JITFunction."""

    def __init__(self, src):
        self.src, self.__name__ = src, "fused"

    def run(self, x):
        return x


class Flex(torch.nn.Linear):
    def forward(self, x):
        from torch.nn.attention.flex_attention import flex_attention

        heads = x[None, None]
        return super().forward(x) + flex_attention(heads, heads, heads)[0, 0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_leaves_the_flops_unknown():
    """It always goes through torch.compile, so it is counted on a copy."""
    flops = StepFlops(on_copy=True)
    flops.keep_call(Flex(16, 16), (torch.randn(16, 16),), {}, 16 * 16)
    assert flops.total(16 * 16) is None
    assert "flex_attention" in flops.failure


def fp8(x):
    small, one = x.detach().to(torch.float8_e4m3fn), torch.ones(())
    return torch._scaled_mm(small, small.t(), one, one, out_dtype=torch.float32)


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (FusedAttention.apply, "FusedAttention"),
        (lambda x: Kernel("out = tl.dot(a, b)").run(x), "the Triton kernel fused"),
        (lambda x: x + fp8(x), "_scaled_mm"),
        (OwnLinear.apply, None),
        (lambda x: Kernel("out = tl.exp(a)").run(x), None),
    ],
)
def test_a_product_that_cannot_be_counted_is_named(monkeypatch, layer, named):
    monkeypatch.setitem(sys.modules, "triton.runtime.jit", SimpleNamespace(JITFunction=Kernel))
    flops, model = StepFlops(on_copy=False), torch.nn.Linear(16, 16)
    with flops.counting(backward=False):
        loss = layer(model(torch.randn(16, 16))).sum()
    flops.before_backward([loss])
    with flops.counting(backward=True):
        loss.backward()
    assert (flops.total(16 * 16) is None) == bool(named)
    assert (named or "") in flops.failure
