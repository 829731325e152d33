"""A benchmark logs to none of the user's trackers, and pushes nothing, unless its spec asks."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hpcbench.launch.protection import guard_environment
from hpcbench.store.job import Job
from support.guarded import Guarded
from support.ranks import write_job


@pytest.fixture
def server():
    """Stands for a tracker's server, and lists the requests that it gets."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listening.requests.append(self.path)
            self.send_error(401)

        do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.requests, listening.url = [], f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.mark.slow
def test_wandb_is_off_though_the_script_turns_it_on(tmp_path, server):
    job = Guarded(tmp_path)
    job.variables |= {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40}
    job.variables |= {"WANDB_ERROR_REPORTING": "false"}
    printed = job.run("""
        import wandb
        run = wandb.init(project="thesis", id="real-run", resume="allow", mode="online")
        run.log({"loss": 1})
        print(run.disabled)
    """)
    assert (printed, server.requests) == ("True\n", [])


PUSH = """
    import huggingface_hub as hub
    name = hub.create_repo("me/model", exist_ok=True).repo_id
    hub.HfApi().upload_folder(repo_id=name, folder_path=".", run_as_future=True).result()
    hub.upload_file(path_or_fileobj=b"1", path_in_repo="x", repo_id=name)
"""


@pytest.mark.parametrize("asked", [False, True])
def test_a_push_to_the_hub_happens_only_if_it_is_asked_for(tmp_path, server, asked):
    job = Guarded(tmp_path, trackers=["hub"] * asked)
    job.variables |= {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0"}
    job.run(PUSH, status=int(asked))
    assert ("/api/repos/create" in server.requests, bool(server.requests)) == (asked, asked)


def test_the_spec_can_ask_for_each_tracker(tmp_path):
    job = Job.load(write_job(tmp_path, workload={"trackers": "comet"}))
    slurm = job.slurm.model_copy(update={"env": {"WANDB_MODE": "offline"}})
    names = " ".join(guard_environment(job.model_copy(update={"slurm": slurm}), tmp_path))
    turned_off = [each in names for each in ("COMET", "WANDB", "MLFLOW", "NEPTUNE", "CLEARML")]
    assert turned_off == [False, False, True, True, True]
