"""Recorder scripts on the simulated GPU, for `driver.py`. An attempt's folder is named in PACES."""

import json

PACES = {
    # name: a kernel's seconds on the host and on the device, and whether the script reads its loss
    "launch_bound": (2e-4, 1e-5, False),
    "device_bound": (1e-5, 1e-3, False),
    "device_bound_with_a_sync": (1e-5, 1e-4, True),
    "auto": (1e-5, 4e-3, False),
}


def attempt(folder):
    from support import simulated_cuda

    gpu = simulated_cuda.install()
    import torch

    from hpcbench import Recorder

    gpu.launch_s, gpu.kernel_s, reads_loss = PACES[folder.name]
    model, batch = torch.nn.Linear(4, 4).cuda(), torch.ones(8, 4, device="cuda")
    syncs = []
    with Recorder(model) as recorder:
        for _ in recorder.timed(range(10_000)):
            syncs.append(gpu.syncs.total())
            loss = model(batch).square().mean()
            recorder.mark("forward")
            loss.backward()
            recorder.step(samples=8, loss=loss.item() if reads_loss else loss)
    facts = {"syncs": syncs[-1] - syncs[1], "faults": list(gpu.faults)}
    (folder / "gpu.json").write_text(json.dumps(facts))
