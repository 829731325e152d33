"""Ways to use a GPU other than eager calls on the default stream, for `driver.py`.

The attempt's folder is named after the style. It gets `seen.json`: the device's faults, and the
time of a step on the device. Times are virtual.
"""

import json
from contextlib import suppress

import torch

from support import simulated_cuda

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


def attempt(folder):
    session.start()
    model = torch.nn.Linear(WIDTH, WIDTH).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = torch.utils.data.DataLoader(torch.randn(100 * ROWS, WIDTH), ROWS)
    gpu.kernel_s, ends = 0.01, []
    with suppress(session.EnoughMeasured):
        ends.extend(globals()[folder.name](model, optimizer, batches))
    seen = {"faults": gpu.faults, "step_s": (ends[-1] - ends[-5]) / 4}
    (folder / "seen.json").write_text(json.dumps(seen))
