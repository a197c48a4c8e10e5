"""Plain data: what a run leaves behind, how its metrics are named, and how it is stored."""
