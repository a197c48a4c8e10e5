import ast
import json

from support.loads import MIB, touched
from support.recordings import noisy_profile
from support.tools import ROOT

from llmprof_magic import Profiler, compare, load


def test_each_note_has_a_code_that_is_saved_with_it(tmp_path):
    with Profiler(reset_peaks=False) as outer:
        touched(50 * MIB).close()
        with Profiler(reset_peaks=False, gpus=[]) as profiler:
            pass
    profile = load(profiler.result.save(tmp_path / "run.json"))
    by_message = dict(zip(profile.notes, profile.note_codes, strict=True))
    assert (
        by_message["No VRAM, GPU power or GPU utilisation: no GPU was chosen."] == "sensor_missing"
    )
    assert {"peak_not_reset", "peak_sampled"} & set(profile.note_codes)
    assert {type(note) for note in profile.notes} == {str}
    assert "single_run" in compare(outer.result, profile).note_codes


def test_a_note_that_was_saved_without_a_code_is_kept(tmp_path):
    path = noisy_profile().save(tmp_path / "run.json")
    document = json.loads(path.read_text())
    document["recording"]["notes"] = ["From an older release."]
    del document["recording"]["note_codes"]
    path.write_text(json.dumps(document))
    assert (load(path).notes[0], load(path).note_codes[0]) == ("From an older release.", "other")


def test_every_code_in_the_source_is_in_the_manual():
    codes = {
        node.args[0].value
        for path in ROOT.glob("llmprof_magic/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).rpartition(".")[2] in ("Note", "note", "note_all")
        and isinstance(node.args[0], ast.Constant)
    }
    manual = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert len(codes) > 40
    assert {code for code in codes if f"`{code}`" not in manual and code[:3] != "no_"} == set()
