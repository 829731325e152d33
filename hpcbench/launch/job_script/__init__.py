"""Running a user's job script in place of a launcher of hpcbench's own.

`files` writes an attempt's `job-script/` folder: the script at the run's size, and the files here
that go with it. `watching` is the conductor's side. The side in the user's Python is
`probe/job_script/`.
"""
