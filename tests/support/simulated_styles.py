"""Ways to use a GPU other than eager calls on the default stream, for `driver.py`.

The attempt's folder is named after the style. It gets `seen.json`: the device's faults, and the
time of a step on the device. Times are virtual.
"""

import json
from contextlib import suppress

import torch

from support import simulated_cuda
from support.simulated_cuda.streams import Event

gpu = simulated_cuda.install()

from hpcbench.probe.attach import session  # noqa: E402

ROWS, WIDTH = 8, 16


def second_stream(model, optimizer, batches):
    stream = torch.cuda.Stream()
    for batch in batches:
        with torch.cuda.stream(stream):
            model(batch.pin_memory().cuda(non_blocking=True)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        yield stream.busy_until


class Graph:
    """`torch.cuda.CUDAGraph`. A capture takes no time, and nothing may be timed inside it."""

    def capture_begin(self):
        self.before = gpu.kernels, gpu.kernel_s, Event.record
        gpu.kernel_s, Event.record = 0, lambda *_: gpu.fault("an event inside a capture")

    def capture_end(self):
        kernels, gpu.kernel_s, Event.record = self.before
        self.kernels = gpu.kernels - kernels

    def replay(self):
        gpu.stream.launch(self.kernels * gpu.kernel_s)


def graph(model, optimizer, batches, *, with_update=True):
    """As torch's manual has it: warm-up on a second stream, the capture, and then replays."""
    inputs, stream, captured = torch.randn(ROWS, WIDTH).cuda(), torch.cuda.Stream(), Graph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()
    torch.cuda.current_stream().wait_stream(stream)
    captured.capture_begin()
    model(inputs).sum().backward()
    if with_update:
        optimizer.step()
    captured.capture_end()
    for batch in batches:
        inputs.copy_(batch.pin_memory(), non_blocking=True)
        captured.replay()
        if not with_update:
            optimizer.step()
        yield gpu.stream.busy_until


def graph_without_update(*arguments):
    return graph(*arguments, with_update=False)


def attempt(folder):
    torch.cuda.CUDAGraph = Graph
    session.start()
    model = torch.nn.Linear(WIDTH, WIDTH).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = torch.utils.data.DataLoader(torch.randn(100 * ROWS, WIDTH), ROWS)
    gpu.kernel_s, ends = 0.01, []
    with suppress(session.EnoughMeasured):
        ends.extend(globals()[folder.name](model, optimizer, batches))
    seen = {"faults": gpu.faults, "step_s": (ends[-1] - ends[-5]) / 4}
    (folder / "seen.json").write_text(json.dumps(seen))
