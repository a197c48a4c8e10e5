"""What the tests share: real kernels, a real browser, and simulated hardware."""
