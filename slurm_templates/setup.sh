export HPCBENCH_JOB_STARTED=$$(date +%s)
# Outlive SLURM's SIGTERM, so that hpcbench can stop the ranks and record why.
trap : TERM USR2
# A job whose campaign was moved or deleted ends at once. It takes its log along, for which SLURM
# may have made a folder in another campaign of the same path.
hpcbench_log=$$(readlink /proc/$$$$/fd/1)
hpcbench_end_if_moved() {
    case $$hpcbench_log in */submissions/*_0_log.out) ;; *) return ;; esac
    [ -e "$${hpcbench_log%/*}/intent.json" ] && return
    [ -e "$${hpcbench_log%_0_log.out}_submitted.pkl" ] && return
    rm -f "$$hpcbench_log"
    rmdir "$${hpcbench_log%/*}" "$${hpcbench_log%/*/*}"
    exit 1
}
hpcbench_end_if_moved
# The job's start, from which its time is counted once SLURM has forgotten it.
case $$hpcbench_log in */submissions/*_0_log.out) touch "$${hpcbench_log%_0_log.out}_started" ;; esac
# A set-up step that fails ends the job at once.
set -e
$setup
set +e
hpcbench_end_if_moved
# Keeps files in the working directory from standing in for modules. The ranks do not inherit it.
export PYTHONSAFEPATH=1
# On its first node, the job picks a free port and starts $program on every node:
#   $srun
