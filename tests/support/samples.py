"""Waiting for a running profile's samples, however busy the machine is."""

from support.charts import until


def wait_for_samples(profiler, count):
    """Return once the host has been sampled this many more times."""

    def rows():
        return len(profiler._session.snapshot().recording.tracks["host"])

    enough = rows() + count
    until(lambda: rows() >= enough)
