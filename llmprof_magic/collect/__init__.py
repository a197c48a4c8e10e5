"""Taking measurements: a session, and the collectors that it runs."""
