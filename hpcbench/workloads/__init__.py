"""The built-in workloads: data preparation, tasks, engines and the profiler."""
