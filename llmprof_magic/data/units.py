"""Numbers and words as people read them."""

import math
from collections.abc import Sequence

MIB = 2**20
GIB = 2**30
UNKNOWN = "n/a"

# By key suffix, longest first. Each scale is (size, symbol), and applies from its size upwards.
_SCALES: dict[str, Sequence[tuple[float, str]]] = {
    "tokens_per_s": [(1, " tok/s")],
    "bytes_per_s": [(1e6, " MB/s"), (1e9, " GB/s")],
    "flops_per_s": [(1e9, " GFLOP/s"), (1e12, " TFLOP/s")],
    "_per_s": [(1, "/s")],
    "_bytes": [(1024, " KiB"), (MIB, " MiB"), (GIB, " GiB")],
    "_pct": [(1, "%")],
    "_mhz": [(1, " MHz")],
    "_s": [(1e-3, " ms"), (1, " s")],
    "_w": [(1, " W")],
    "_j": [(1e-3, " mJ"), (1, " J"), (1e3, " kJ")],
    "_c": [(1, " °C")],
}
# These keys have no unit suffix, but their values are not counts.
FRACTIONAL_KEYS = ("cost_per_million_tokens", "kl_divergence", "bits_per_byte", "real_time_factor")


def unit_suffix(key: str) -> str:
    """Return the suffix that names a key's unit, or nothing for a count."""
    return next((suffix for suffix in _SCALES if key.endswith(suffix)), "")


def scale_for(key: str, value: float) -> tuple[float, str]:
    """Return the divisor and the symbol that suit `value`."""
    scales = _SCALES.get(unit_suffix(key), [(1, "")])
    return next((scale for scale in reversed(scales) if abs(value) >= scale[0]), scales[0])


def show(key: str, value: float | None) -> str:
    """Format a value in the unit that its key names, to three significant digits."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if key in FRACTIONAL_KEYS:
        return f"{value:,.{0 if value >= 100 or not value else 2 if value >= 1 else 4}f}"
    size, symbol = scale_for(key, 1.0005 * value)  # What rounds up to 1,000 ms is shown as 1.00 s.
    if not symbol:
        return f"{value:,.0f}"
    scaled = value / size
    decimals = 0 if abs(scaled) >= 99.95 or not scaled else 1 if abs(scaled) >= 9.995 else 2
    if symbol == "%":
        decimals = max(decimals - 1, 0)
    return f"{scaled:,.{decimals}f}{symbol}"


def counted(count: float, noun: str) -> str:
    return (
        f"{count:,g} {noun}{'' if count == 1 else 's'}" if count < 1e6 else f"{count:,.0f} {noun}s"
    )


def listed(words: Sequence[str], last: str = "and") -> str:
    """Join words as in a sentence: "a, b and c"."""
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def times(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 else f"{ratio:.3g}"


def printable(text: str, longest: int) -> str:
    """Return one line with no control characters, which a terminal would obey and XML refuses."""
    if len(text) > longest:
        text = text[: longest - 1] + "…"
    return "".join(letter if letter.isprintable() else " " for letter in text)


def request_rate(per_s: float | None) -> str:
    return show("requests_per_s", per_s).replace("/s", " requests/s")
