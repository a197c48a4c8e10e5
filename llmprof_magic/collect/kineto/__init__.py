"""Reading what torch.profiler writes, for `--deep` and `read_trace` alike."""
