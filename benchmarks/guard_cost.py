"""What guarding the user's files adds to a loader that opens a file a sample.

One process has the guard and one has not. They take turns at a pass over the same JPEG files.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

CLASSES, IMAGES, PAIRS = 40, 10, 100


def make_images(folder: Path) -> None:
    """As ImageNet is laid out, and about as large."""
    import numpy as np
    from PIL import Image

    noise = np.random.default_rng(0).integers(256, size=(94, 125, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((500, 375))
    for label in range(CLASSES):
        (folder / f"train/{label}").mkdir(parents=True)
        for number in range(IMAGES):
            image.save(folder / f"train/{label}/{number}.jpg", quality=90)


def serve(folder: str) -> None:
    """Time a pass for each line of input: one that decodes each image, or one that only reads."""
    import torch
    from PIL import Image

    paths = sorted(map(str, Path(folder).glob("train/*/*.jpg")))

    class Images(torch.utils.data.Dataset):
        def __getitem__(self, index: int) -> torch.Tensor:
            with open(paths[index], "rb") as file:  # noqa: PTH123 - as torchvision does
                if not self.decodes:
                    return torch.tensor(len(file.read()))
                pixels = Image.open(file).convert("RGB").resize((224, 224)).tobytes()
            return torch.frombuffer(bytearray(pixels), dtype=torch.uint8)

    images = Images()
    torch.save({"weight": 1}, "last.pt")  # once anything is diverted, there is more to look up
    for line in sys.stdin:
        images.decodes = line.strip() == "decoding"
        began = time.process_time()
        for _ in torch.utils.data.DataLoader(images, 32, sampler=torch.randperm(len(paths))):
            pass
        print((time.process_time() - began) / len(paths), flush=True)


def compare(folder: str, out: str) -> None:
    """In a job, whose environment brings the guard to every Python."""
    from hpcbench.probe.guard import GUARD_VARIABLE

    command = [sys.executable, __file__, "serve", folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    plain = subprocess.Popen(command, env=os.environ | {GUARD_VARIABLE: ""}, **pipes)
    guarded = subprocess.Popen(command, **pipes)

    def sample_s(server: subprocess.Popen, kind: str) -> float:
        print(kind, file=server.stdin, flush=True)
        return float(server.stdout.readline())

    medians = {}
    for kind in ("reading", "decoding"):
        pairs = [(sample_s(plain, kind), sample_s(guarded, kind)) for _ in range(PAIRS)]
        medians[kind] = median(a for a, _ in pairs), median(b - a for a, b in pairs)
    Path(out).write_text(json.dumps(medians))


if sys.argv[1:2] == ["serve"]:
    serve(sys.argv[2])
elif sys.argv[1:2] == ["job"]:
    compare(*sys.argv[2:])
else:
    from local_runs import run_spec

    with tempfile.TemporaryDirectory() as data, tempfile.NamedTemporaryFile("r") as file:
        make_images(Path(data))
        command = [sys.executable, str(Path(__file__).resolve()), "job", data, file.name]
        workload = {"command": command, "device": "cpu", "timing": "wall", "writes": file.name}
        run_spec(workload=workload, grid={"cpus_per_gpu": 1})
        for kind, (usual_s, added_s) in json.load(file).items():
            print(
                f"{kind}: {usual_s * 1e6:,.0f} µs a sample, and {added_s * 1e6:.1f} µs more "
                f"({added_s / usual_s:.2%}) under the guard"
            )
