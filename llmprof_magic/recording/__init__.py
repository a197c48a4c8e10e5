"""Plain data: what a run leaves behind, how its figures are named, and how it is stored."""
