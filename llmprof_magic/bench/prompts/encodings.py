"""Finding the encoding of a text file."""

import math
from typing import IO

from llmprof_magic.data.units import MIB

# Of the encodings that fit a file equally well, the first is taken.
_ENCODINGS = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030"),
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"),
]
# charset-normalizer scores how garbled each reading looks (its chaos), and how much like a language
# (its coherence). Differences this small do not show which code page is right.
_CHAOS_MARGIN = 0.03
_COHERENCE_MARGIN = 0.02


def encoding_of(content: IO[bytes]) -> str | None:
    """Return the encoding that a file's first MiB suggests, or None if it is not text."""
    import charset_normalizer

    sample = _sample_of(content)
    # By default the library refuses a text that looks garbled, even if it is valid Unicode.
    matches = charset_normalizer.from_bytes(
        sample, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    for match in matches:
        # UTF-16 without a byte order mark can also be valid UTF-8, but then it has NULs.
        if match.bom or ("utf_8" in match.could_be_from_charset and b"\0" not in sample):
            return match.encoding if match.bom else "utf_8"
    if (best := matches.best()) is None:
        return None
    # English with signs such as £ or “ may score better as another alphabet, in which £ is Ł.
    letters = filter(str.isalpha, sample.decode("cp1252", "ignore"))
    if b"\0" not in sample and all(map(str.isascii, letters)):
        best = next((match for match in matches if "cp1252" in match.could_be_from_charset), best)
    ties = (
        name
        for match in matches
        if match.chaos <= best.chaos + _CHAOS_MARGIN
        and match.coherence >= best.coherence - _COHERENCE_MARGIN
        for name in match.could_be_from_charset
    )
    return min(ties, key=_ENCODINGS.index)


def _sample_of(content: IO[bytes]) -> bytes:
    """Return up to the first MiB, without cutting a character in two."""
    sample = content.read(MIB)
    content.seek(0)
    if len(sample) < MIB:
        return sample
    # In each of our encodings, a byte below "0" at such a place is the end of a character.
    return sample[: next((end for end in range(MIB, 0, -4) if sample[end - 1] < ord("0")), MIB)]
