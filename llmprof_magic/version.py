"""The release number, read by the build and written into saved results."""

__version__ = "0.1.0"
