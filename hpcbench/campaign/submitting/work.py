"""What a campaign's jobs do with their nodes, which follows from its kind."""

from hpcbench.campaign.tuning.trials import run_search
from hpcbench.cluster.check.work import run_check
from hpcbench.launch.attempt import Work
from hpcbench.launch.supervisor import run_program
from hpcbench.store.folder import Kind

WORK: dict[Kind, Work] = {
    "benchmark": run_program,
    "smoke": run_program,
    "tune": run_search,
    "check": run_check,
}
