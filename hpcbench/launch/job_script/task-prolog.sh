#!/bin/sh
# srun runs this before each task to which it passes only some variables, and exports what it prints.
job=${0%/*}
echo "export PYTHONPATH=$job/site${PYTHONPATH:+:$PYTHONPATH}"
echo "export BASH_ENV=$job/prelude.sh"
