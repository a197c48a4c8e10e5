"""The magics, and installing them in a shell."""

import contextlib
import functools
import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display

from llmprof_magic.api.comparison import Comparison, compare_named
from llmprof_magic.api.history import History, history
from llmprof_magic.api.holders import Holders, Released, holders, release
from llmprof_magic.api.profile import Profile
from llmprof_magic.bench.repeat.trial import collect_if_due
from llmprof_magic.collect.prepare import prepare_collectors
from llmprof_magic.collect.sensors import helper
from llmprof_magic.core import faults
from llmprof_magic.core.threads import import_whole, uninterrupted
from llmprof_magic.data import recovery
from llmprof_magic.data.units import counted
from llmprof_magic.display.page import notebook_shell
from llmprof_magic.display.prepare import prepare
from llmprof_magic.errors import OptionError
from llmprof_magic.ipython import cell, tracebacks
from llmprof_magic.ipython.auto import AutoProfiler
from llmprof_magic.ipython.execute import Code, MagicRun, as_usage_errors
from llmprof_magic.ipython.loads import Loads
from llmprof_magic.ipython.options import option_help, parse, split_statement, words_of
from llmprof_magic.ipython.repeats import Repeats
from llmprof_magic.ipython.rewrite import TextRewriter, TreeRewriter
from llmprof_magic.options import Parser

_PACKAGE = "llmprof_magic"
_OTHER_MAGICS = ("auto", "compare", "doctor", "estimate", "history", "memory")
MANUAL = f"""\
Profile tokens, VRAM, power, GPU use, CPU and RAM while code runs, with a live chart.

Usage::

    %%llmprof [NAME] [options]
    out = model.generate(**inputs, max_new_tokens=64)

    p = %llmprof [options] STATEMENT

The code runs once, as it would without the magic. The result goes into NAME,
and always into `llmprof_result`, even if the code fails or is interrupted.
On the option line, {{name}} expands to a variable's value; code never expands.

Options:

{option_help()}

With --threads, --rate or --users, the body runs on copies of the namespace, and
the option's value may be a swept variable. With --rate or --users it may await,
and each execution gets its own index: prompts[llmprof_index % len(prompts)].

The result:

.summary                    figures, such as ttft_s, tpot_s, ram_peak_bytes, gpu_energy_j
.lines                      a DataFrame of each statement's time, memory, energy and tokens
.layers, .operators         with --deep, DataFrames of where a step's time goes
.requests, .steps, .phases  DataFrames of what the model did
.samples, .gpus, .spans     DataFrames of what the hardware did
.runs, .warmups             DataFrames of the repeats
.metrics(), .tags           the figures as floats, for a tracker; the --tag values
.status                     "ok", "error" or "interrupted"
.notes                      why a figure is None, or only approximate
.environment                hardware and versions
.memory, .findings          where the memory went; likely causes of slowness
.explain()                  what bounds the speed, on a roofline
.forecast(8, 512, 128)      whether 8 prompts of 512 tokens, with 128 new ones, would fit
.replay()                   a slider through the run, token by token
.plot()                     the chart as a Bokeh layout
.show_tokens()              the generated text, coloured by latency
.save("run.json")           llmprof_magic.load reads a .json back

A sweep, or %llmprof_compare NAME NAME..., gives a Comparison with a .table, a
.best row and .check().

transformers, hand-written loops, llama.cpp, CTranslate2, ONNX Runtime, vLLM and the
openai, anthropic and ollama clients need no changes. %load_ext also gives you the
name llmprof_magic; for the help of one of its functions, type llmprof_magic.tune?

llmprof_magic.stream        counts the tokens of any other engine
llmprof_magic.watch         times the forward passes of a plain torch module
llmprof_magic.span("name")  names an interval of the timeline, in a with statement
llmprof_magic.tune          searches for a faster set-up of a model
llmprof_magic.load_test     finds the most requests a second that a server can take
llmprof_magic.history()     the last 100 results
llmprof_magic.recover()     what was measured before a kernel died or was restarted
%llmprof_memory             says what holds the memory
%llmprof_estimate gpt2 --gpu T4   says whether a model will fit, before its download
%llmprof_auto on            profiles every cell
%llmprof_history            draws the runs so far
%llmprof_doctor             says which sensors work here; --verify checks them

A run resets torch's and the system's peak-memory counters as it starts,
unless --no-reset-peaks is given.
"""


class LLMProfMagics:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.profiler = AutoProfiler(shell)
        # Hints name the package. This runs before every cell, and is built from C functions, since
        # IPython would swallow an interrupt that came during Python code.
        self.binders = [
            functools.partial(names.setdefault, _PACKAGE, sys.modules[_PACKAGE])
            for names in (shell.user_ns, shell.user_ns_hidden)  # %who leaves out what is in both.
        ]

    def cell(self, line: str, body: str | int | None) -> Any:
        __tracebackhide__ = True
        if not isinstance(body, str):  # This is the first line of a rewritten cell.
            return cell.begin(self._shell, line, body)
        tracebacks.uncomment(tracebacks.restore_magic_line(line))
        with as_usage_errors():
            options = parse(line)
        code = Code(self._shell, body, line, may_await=bool(options.load))
        if options.load:
            Loads(self._shell, options, code).run()
            return None
        if options.repeats:
            repeats = Repeats(self._shell, options, code)
            repeats.run()
            return repeats.value
        return MagicRun(self._shell, options, code.program).run(code.run)

    @no_var_expand
    @needs_local_scope
    def line(self, line: str, local_ns: dict[str, Any] | None = None) -> Profile | Comparison:
        __tracebackhide__ = True
        words, statement = split_statement(line)
        if not statement:
            raise UsageError("%llmprof needs a statement to run; for a cell, write %%llmprof.")
        with as_usage_errors():
            options = parse(self._shell.var_expand(words, 2))
        code = Code(self._shell, statement, may_await=bool(options.load))
        if options.load:
            return Loads(self._shell, options, code, local_ns).run()
        if options.repeats:
            return Repeats(self._shell, options, code, local_ns).run()
        run = MagicRun(self._shell, options, code.program)
        run.run(functools.partial(code.run, local_ns))
        return run.result

    @needs_local_scope
    def compare(self, line: str, local_ns: dict[str, Any] | None = None) -> Comparison:
        """Show and return a Comparison of earlier results. The first is the baseline.

        Usage: %llmprof_compare NAME NAME... [--metric KEY] [--quiet]
        """
        parser = Parser(add_help=False)
        parser.add_argument("names", metavar="NAME", nargs="+")
        parser.add_argument("--metric")
        parser.add_argument("--quiet", action="store_true")
        known = {**self._shell.user_ns, **(local_ns or {})}
        results = {k: v for k, v in known.items() if issubclass(type(v), Profile | Comparison)}
        with as_usage_errors():
            given = parser.parse_intermixed_args(words_of(line.replace(",", " ")))
            for name in given.names:
                if name not in results:
                    raise OptionError(f"{name} is not the name of a result.")
            named = [(name, results[name]) for name in given.names]
            comparison = compare_named(named, given.metric, results)
        if not given.quiet:
            display(comparison)
        return comparison

    def doctor(self, line: str) -> None:
        """List each sensor, and whether it works. If it does not, say why and how to enable it.

        With --verify [--gpu I], run known workloads and compare our figures with independent ones.
        """
        import_whole("llmprof_magic.doctor")
        from llmprof_magic import doctor

        parser = Parser(add_help=False)
        doctor.DoctorOptions.add_flags(parser)
        with as_usage_errors():
            given = parser.parse_args(words_of(line))
            doctor.examine(doctor.DoctorOptions.pick(vars(given)))

    def estimate(self, line: str) -> Any:
        """Say whether a model will fit and how fast it will be, without its weights or a GPU.

        Usage: %llmprof_estimate MODEL [--gpu NAME] [--gpus N] [--batch-size N] [--prompt-tokens N]
        [--new-tokens N] [--dtype NAME] [--quantize NAME] [--attention NAME] [--like PROFILE]

        MODEL is a hub id, a folder, or a variable that holds a model or a config. --gpu, --dtype
        and --quantize may be repeated, which gives a row for each.
        """
        import_whole("llmprof_magic.bench.estimate")
        from llmprof_magic.bench.estimate import estimate_from_flags
        from llmprof_magic.bench.estimate.options import EstimateOptions

        parser = Parser(add_help=False)
        parser.add_argument("model", metavar="MODEL")
        parser.add_argument("--like")
        EstimateOptions.add_flags(parser)
        known = self._shell.user_ns
        with as_usage_errors():
            given = parser.parse_args(words_of(line))
            if given.like and given.like not in known:
                raise OptionError(f"{given.like} is not the name of a result.")
            model = known.get(given.model, given.model)
            return estimate_from_flags(model, known.get(given.like), vars(given))

    def memory(self, line: str) -> Holders | Released:
        """Show what holds the memory of RAM and of each card, with the code that frees it.

        With --release, drop what you never named instead: old outputs, the last traceback, garbage
        and the allocators' caches.
        """
        parser = Parser(add_help=False)
        parser.add_argument("--release", action="store_true")
        with as_usage_errors():
            given = parser.parse_args(words_of(line))
            return release() if given.release else holders(self._shell.user_ns)

    def auto(self, line: str) -> None:
        """Profile every cell, with one line under it: %llmprof_auto on, or %llmprof_auto off.

        A cell that uses any magic is left alone. %llmprof_history draws the runs.
        """
        parser = Parser(add_help=False)
        parser.add_argument("state", choices=("on", "off"), nargs="?")
        with as_usage_errors():
            state = parser.parse_args(words_of(line)).state
        if state:
            self.profiler.switch(on=state == "on")
        print(f"Profiling every cell is {'on' if self.profiler.is_on else 'off'}.")

    def history(self, line: str) -> History:
        """Draw the memory, time and energy of this kernel's last 100 runs.

        With --days N, add those of earlier kernels. They are kept for a week.
        """
        parser = Parser(add_help=False)
        parser.add_argument("--days", type=float)
        with as_usage_errors():
            return History(history(days=parser.parse_args(words_of(line)).days))

    cell.__doc__ = line.__doc__ = MANUAL


def install(shell: Any) -> None:
    uninstall(shell)
    magics = LLMProfMagics(shell)
    shell.register_magic_function(magics.cell, "cell", "llmprof")
    shell.register_magic_function(magics.line, "line", "llmprof")
    for name in _OTHER_MAGICS:
        shell.register_magic_function(getattr(magics, name), "line", f"llmprof_{name}")
    # First, so that other transformers see the body once, as they would in a plain cell.
    shell.input_transformers_post.insert(0, TextRewriter(shell))
    shell.ast_transformers.append(TreeRewriter(shell))
    for bind_package in magics.binders:
        bind_package()
        shell.events.register("pre_execute", bind_package)  # For after a %reset.
    if left := len(list(recovery.orphans(unseen_only=True))):
        runs = counted(left, "profiled run")
        print(f"A process ended during {runs}. To see what was kept, run:")
        print(recovery.HOW_TO_RECOVER)
    uninterrupted(helper.start)
    if notebook_shell():
        try:
            prepare_collectors()
            prepare()
            collect_if_due()  # Or the first run would pay for scanning all that has been imported.
        except Exception as error:  # The first cell tries again, and its card says what failed.
            faults.report("Preparing", error)


def uninstall(shell: Any) -> None:
    for hooks in (shell.input_transformers_post, shell.ast_transformers):
        hooks[:] = [h for h in hooks if type(h).__module__ != TextRewriter.__module__]
    if auto := shell.magics_manager.magics["line"].get("llmprof_auto"):
        magics = auto.__self__
        magics.profiler.switch(on=False)
        with contextlib.suppress(ValueError):  # The user may have cleared the shell's events.
            for bind_package in magics.binders:
                shell.events.unregister("pre_execute", bind_package)
    for table in shell.magics_manager.magics.values():
        for name in ("llmprof", *(f"llmprof_{name}" for name in _OTHER_MAGICS)):
            table.pop(name, None)
