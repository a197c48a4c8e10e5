"""Taking measurements: sampler threads, the sensors they read, and counters at the edges."""
