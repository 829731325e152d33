"""What the Recorder is made of: clocks, stopping rules, self-checks and hardware probes."""
