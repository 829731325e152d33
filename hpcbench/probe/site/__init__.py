"""The folder that a job has on its PYTHONPATH, through which the probe reaches its processes."""
