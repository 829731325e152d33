"""Attached, through the callback or through the Recorder, one training gives the same counts."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count
from transformers import default_data_collator

from hpcbench.probe.flops.counting import FlopCounter, count_flops
from support.ranks import result_in, run_attempts, write_job
from support.route_scripts import PADDING, ROWS, SOURCE, TARGET, samples, t5

pytestmark = pytest.mark.slow

ROUTES = ("attached", "callback", "recorder")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    home = tmp_path_factory.mktemp("routes")
    sections = {"batch": {"per_device": ROWS}, "measure": {"warmup_steps": 3, "steps": 4}}
    folders = [write_job(home / route, ranks=2, **sections) for route in ROUTES]
    run_attempts(2, "route_scripts", folders)
    return {folder.name: result_in(folder) for folder in folders}


def torchs_count(model, batch):
    """By `FlopCounterMode`, told of the CPU's attention, for which it has no formula."""

    def forward(query, key, value, *_, **__):
        return sdpa_flop_count(query, key, value)

    def backward(_, *shapes, **__):
        return 2 * forward(*shapes)

    formulas = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: forward,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(**batch).loss.backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_same_counts(results, route):
    result = results[route]
    metrics = result.metrics
    assert (result.invalid, len(result.steps.time_s)) == ([], 4)
    assert metrics.samples_per_s * metrics.step_time_s == pytest.approx(2 * ROWS)
    assert metrics.tokens_per_s / metrics.samples_per_s == pytest.approx(SOURCE - PADDING + TARGET)
    assert result.parameters == sum(each.numel() for each in t5().parameters())


@pytest.mark.parametrize("route", ["attached", "callback"])
def test_the_routes_that_see_the_models_calls_count_the_same_flops(results, route):
    metrics = results[route].metrics
    flops = torchs_count(t5(), default_data_collator(samples(ROWS))) / ROWS
    assert metrics.flops_per_s / metrics.samples_per_s == pytest.approx(flops)


def test_a_real_step_and_a_copy_count_as_torch_does():
    model, batch = t5(), default_data_collator(samples(ROWS))
    with FlopCounter() as counter:
        model(**batch).loss.backward()
    assert counter.total == sum(count_flops(model, batch)) == torchs_count(model, batch)
