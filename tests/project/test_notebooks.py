"""The course: its files as they are shipped, and what each lesson claims of a fresh run."""

import json
import re

import nbformat
import pytest
from support.lessons import LESSONS, run_lesson
from support.manual import anchors_of
from support.tools import ROOT

# Each runs after its lesson's last cell. They are claims about counts and bytes, since a busy
# machine can upset any claim about time.
CLAIMS = {
    1: """
assert (run.summary["prompt_tokens"], run.summary["output_tokens"]) == (203, 96)
assert "lm_head" in set(parts.layers.module)
assert fit["fits"]
assert models.best == "SmolLM2-135M-Instruct"
""",
    2: """
assert run.steps.phase.value_counts().to_dict() == {"prefill": 1, "decode": 31}
assert long.prompt_tokens == 50 * short.prompt_tokens
""",
    3: """
assert run.memory["kv_bytes_per_token"] == 36_864
assert shared.memory["kv_bytes_per_token"] == 23_040
assert "no_kv_cache" in dict(both.profiles["use_cache=False"].findings)
assert run.forecast(16, 512, 256)["kv_cache_bytes"] > run.memory["weights_bytes"]
fits = [llmprof_magic.estimate(llama, gpu="T4", quantize=bits)["fits"] for bits in (None, "nf4")]
assert fits == [False, True]
""",
    4: """
assert ways.table.output_tokens.nunique() == 1
assert len(threads.steps) == len(in_turn.steps) == 8 * len(batched.steps)
""",
    5: """
assert round(full.phases.flops_per_byte["decode"], 1) == 0.5
assert 24 < full.phases.flops_per_byte["prefill"] < 27
assert (halved.phases.flops_per_byte / full.phases.flops_per_byte).round(1).tolist() == [2, 2]
assert abs(decode.flops_per_byte - ridge) < 0.5 + 0.1 * ridge
""",
    # The estimate follows CPU time, which other processes do not add to. A sensor counts them too.
    6: """
if energy == "cpu_energy_estimate_j":
    assert change.joules_a_token < 1
    assert written_j > read_j
""",
    7: """
assert run.models.prompt_tokens[0] > 1000 * faster.models.prompt_tokens[0]
assert turns.new_prompt_tokens.tolist() == [45] * 5
assert 0.7 < turns.repeated_tokens.sum() / turns.prompt_tokens.sum() < 0.75
assert "repeated_prefill" in dict(chat.findings)
weights = deep.layers.query("phase == 'decode'").set_index("module").weights_bytes / 2**20
names = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
assert [round(weights[f"transformer.h.*.{name}"]) for name in names] == [41, 14, 54, 54]
assert round(weights["lm_head"]) == 147
assert kinds.calls["matmul"] < kinds.calls.sum() / 4
""",
    8: """
assert "memory_leak" in dict(run.findings)
assert round(held.frees_bytes["last"] / 2**20) == 46
assert (caches / 2**20).round().to_dict() == {"remembers_all": 231, "remembers_two": 92}
left = " ".join(llmprof_magic.holders().table.holder)
assert not [name for name in ("losses", "last", "Out[8]", "remembers_all") if name in left], left
""",
    9: """
import pytest

assert precisions.table.weights_bytes.idxmin() == "4 bits"
assert (precisions.table.verdict["4 bits"], precisions.best) == ("damaged", "bfloat16")
assert precisions.table.kl_divergence["bfloat16"] < 0.01
with pytest.raises(llmprof_magic.RegressionError):
    llmprof_magic.compare(shipped, mistake).check(metrics=["weights_bytes"])
small, rival = choices.values()
assert small.weights_bytes < rival.weights_bytes and small.bits_per_byte < rival.bits_per_byte
""",
    10: """
assert run.summary["output_tokens"] == 8 * 4
assert crowds.table.in_flight_peak.tolist() == [1, 2, 4]
if has_llama_server:
    assert two_slots.samples.server_running.max() == 2
""",
}

each_lesson = pytest.mark.parametrize(
    ("number", "path"), list(enumerate(LESSONS, 1)), ids=[path.stem for path in LESSONS]
)


def cells_of(path):
    return nbformat.read(path, 4).cells


def links_in(markdown):
    """Return the text and the target of each link to a file."""
    return re.findall(r"\[([^]]*)\]\((?!https?:)([^)]+)\)", markdown)


@pytest.mark.example
@pytest.mark.model
@pytest.mark.timeout(900)
@each_lesson
def test_a_lesson_runs_and_its_claims_hold(number, path, tmp_path):
    assert run_lesson(path, tmp_path, CLAIMS[number])


@each_lesson
def test_a_lesson_has_its_number_and_true_links_and_leads_to_the_next(number, path):
    cells = cells_of(path)
    assert path.name.startswith(f"{number:02}_")
    assert cells[0].source.startswith(f"# Lesson {number}: ")
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    for text, target in links_in(prose):
        name, _, anchor = target.partition("#")
        assert (path.parent / name).is_file(), target
        assert not anchor or anchor in anchors_of(path.parent / name), target
        if named := re.match(r"[Ll]esson (\d+)", text):
            assert name == LESSONS[int(named[1]) - 1].name
    if number < len(LESSONS):
        assert links_in(cells[-1].source)[-1][1] == LESSONS[number].name


@pytest.mark.parametrize("path", LESSONS[1:], ids=lambda path: path.stem)
def test_each_exercise_has_a_solution_that_ran_and_is_explained(path):
    cells = cells_of(path)
    exercises = [i for i, cell in enumerate(cells) if "## Exercise" in cell.source]
    assert exercises
    for start in exercises:
        assert cells[start].source.endswith("### Solution")
        end = next(i for i in range(start + 1, len(cells)) if cells[i].cell_type == "markdown")
        assert any(cell.outputs for cell in cells[start + 1 : end])
        assert not cells[end].source.startswith(("#", "Next:"))


@each_lesson
def test_the_stored_outputs_are_of_one_whole_run_with_no_error_or_local_path(number, path):
    code = [cell for cell in cells_of(path) if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    for cell in code:
        failed = any(output.output_type == "error" for output in cell.outputs)
        assert failed == ("raises-exception" in cell.metadata.get("tags", ())), cell.source
        assert "stderr" not in [output.get("name") for output in cell.outputs], cell.source
        # The look-behind keeps a picture's base64 from matching by chance.
        local = r"(?<![\w+/])/(?:home|root|tmp|Users|var)/|site-packages"
        assert not re.findall(local, json.dumps(cell.outputs)), cell.source
        assert f"{ROOT}/" not in json.dumps(cell.outputs), cell.source
