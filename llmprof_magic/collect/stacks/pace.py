"""Choosing how often to sample stacks: seldom while one function runs, often while they change."""

import math

from llmprof_magic.collect.stacks import switching
from llmprof_magic.collect.stacks.threads import Moment, View

_SHORTEST_PERIOD_S = 0.0015
_BRIEF_PERIOD_S = 0.02  # Whole samples come no faster than this, if glimpses will do instead.
_LONGEST_PERIOD_S = 0.08  # In a short run. A longer one may wait twice as long.
_FEWEST_SAMPLES = 25  # A wait is at most the run so far divided by this.
# The variance that a second of samples may add to a function's time, in square seconds. It gives a
# share an error of about half a point after 3 s. A longer run can afford more.
_VARIANCE_PER_S = 5e-5
_CATCHING_VARIANCE_PER_S = 3e-4  # The same for changes so frequent that less would cost too much.
_SHORT_RUN_S = 3.0  # After this, samples become rarer as the run goes on.
_MOST_OF_A_CORE = 0.05  # What sampling may cost in a short run. In a long one, a tenth of this.
_SMOOTHING = 0.1  # The weight of the latest sample in a moving average.
_MOST_COST_RATIO = 4  # One sample counts as at most this many times the usual cost.
_CHEAP_SAMPLE_S = 0.002  # A cost up to this always counts in full.
_MEMORY_S = 1.5  # A change counts towards their rate for about this long.
_QUICKLY_CHANGING = 0.15  # Code changes quickly if this share of samples differ from the last.
_ALL_WORK = 0.9  # Code that is on a CPU for this share of its time never waits.
# After an operation has held the GIL, the switch interval stays coarse for this many times as long.
_COARSE_AFTER_A_HOLD = 5
_IN_A_ROW = 3  # This many like samples in a row count as steady.


class Pace:
    """It learns from each sample how much the next ones are needed."""

    def __init__(self) -> None:
        self._changing = 1.5 * _QUICKLY_CHANGING
        """The share of recent samples, or of glimpses, that differed from the one before."""
        self._had_changed = False
        self._recent_changes = 0.0
        self._plain = _IN_A_ROW
        """How many samples in a row needed no other thread or task, so that glimpses would do."""
        self._unchanged = 0
        self._cost_s = 0.0
        self._coarse_for_s = 0.0
        self._since_callback_s = math.inf
        self.is_in_model = False
        """Whether a model is running that has not lately been seen to call the user's code."""
        self.switch_interval_s = switching.COARSE_S

    @property
    def changes_quickly(self) -> bool:
        return self._changing > _QUICKLY_CHANGING

    @property
    def is_steady(self) -> bool:
        return (
            self._unchanged >= (1 if self.is_in_model else _IN_A_ROW) and not self.changes_quickly
        )

    def learn(self, view: View, moment: Moment, glimpses: int, changes: int) -> None:
        """Take a sample, with the number of glimpses before it and of the changes among them."""
        self._recent_changes *= math.exp(-moment.interval_s / _MEMORY_S)
        self._since_callback_s += moment.interval_s
        if view.is_in_callback:
            self._since_callback_s = 0.0
        is_in_model = view.is_in_model and self._since_callback_s > _MEMORY_S
        if not (is_in_model or self.is_in_model):  # A model's edges are known exactly.
            self._recent_changes += max(changes, view.has_changed)
        if glimpses < 2:
            # The previous change counts, not this one, or a sample's weight would depend on it.
            self._changing += _SMOOTHING * (self._had_changed - self._changing)
        else:
            self._changing += 3 * _SMOOTHING * (changes / (glimpses - 1) - self._changing)
        self._had_changed = view.has_changed
        self._unchanged = 0 if view.has_changed or changes else self._unchanged + 1
        self._plain = self._plain + 1 if view.is_plain else 0
        self.is_in_model = is_in_model
        if self.is_in_model and self._unchanged:
            self._changing /= 2
        self._choose_switch_interval(view, moment)

    def _choose_switch_interval(self, view: View, moment: Moment) -> None:
        self._coarse_for_s = max(self._coarse_for_s - moment.interval_s, 0.0)
        if moment.gil_was_held:
            self._coarse_for_s += _COARSE_AFTER_A_HOLD * moment.interval_s
        # Code that is on a CPU for only a part of its time may be two functions that take turns.
        is_mixed = any(0 < (each.working or 0) < _ALL_WORK for each in view.activities)
        is_quick = self.changes_quickly and self._recent_changes > _IN_A_ROW
        is_opaque = all(each.path[-1].kind in ("model", "import") for each in view.activities)
        is_fine = (is_quick or is_mixed) and not (is_opaque or self._coarse_for_s)
        self.switch_interval_s = switching.FINE_S if is_fine else switching.COARSE_S

    def learn_cost(self, cpu_s: float) -> None:
        """Take a sample's CPU time. A garbage collection that fell into one says nothing of it."""
        usual_s = min(cpu_s, max(_MOST_COST_RATIO * self._cost_s, _CHEAP_SAMPLE_S))
        self._cost_s += _SMOOTHING * (usual_s - self._cost_s)

    def rest(self, interval_s: float) -> None:
        """Say that a sample was not needed."""
        self._recent_changes *= math.exp(-interval_s / _MEMORY_S)
        self._changing -= _SMOOTHING * self._changing

    def next_waits(self, elapsed_s: float) -> tuple[float, float]:
        """Return the time until the next sample, and that between glimpses until then."""
        length = max(elapsed_s / _SHORT_RUN_S, 1.0)
        # Each change is placed wrongly by a part of the period, whose variance is a twelfth of its
        # square. When changes are frequent, some are also missed.
        per_s = 0.0 if self.is_in_model else self._recent_changes / _MEMORY_S
        to_place_s = math.sqrt(12 * _VARIANCE_PER_S / max(per_s, 1e-9))
        to_catch_s = _CATCHING_VARIANCE_PER_S / max(self._changing**2, 1e-9)
        needed_s = max(min(to_place_s, to_catch_s), _SHORTEST_PERIOD_S) * length
        longest_s = max(elapsed_s / _FEWEST_SAMPLES, _BRIEF_PERIOD_S)
        if self.is_in_model:
            longest_s *= 2
        longest_s = min(longest_s, _LONGEST_PERIOD_S * min(length, 2))
        if needed_s < _BRIEF_PERIOD_S * min(length, 2) and self._plain >= _IN_A_ROW:
            return min(2 * _BRIEF_PERIOD_S * length, longest_s), needed_s
        affordable_s = self._cost_s / _MOST_OF_A_CORE * min(length**2, 10)
        return max(min(needed_s, longest_s), affordable_s), math.inf
