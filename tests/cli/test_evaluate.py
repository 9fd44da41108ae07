"""`mlx_mtp evaluate` gives lm-eval the answers of `mlx_lm.evaluate`. A stand-in asks for them."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace as Bag

import pytest
from command import mlx_mtp


def test_it_scores_and_writes_what_mlx_lms_does(qwen_folder, tmp_path, monkeypatch):
    def simple_evaluate(model, **_):
        pairs = [Bag(args=("Sphinx of", ending)) for ending in (" black", " quartz")]
        scores = [score for score, _ in model.loglikelihood(pairs)]
        texts = model.generate_until([Bag(args=("Sphinx", {"until": ["z"], "max_gen_toks": 9}))])
        answers.append((hasattr(model._model, "mtp"), texts, scores))
        return {"results": {}}

    answers = []
    harness = Bag(LM=object, register_model=lambda name: lambda model: model)
    harness.__spec__, harness.simple_evaluate = ModuleSpec("lm_eval", None), simple_evaluate
    for name in ("lm_eval", "lm_eval.api.model", "lm_eval.api.registry"):
        monkeypatch.setitem(sys.modules, name, harness)
    theirs = import_module("mlx_lm.evaluate")
    monkeypatch.setattr(theirs, "version", lambda _: "0")
    flags = ["--model", str(qwen_folder), "--tasks", "a", "b", "--output-dir", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["evaluate", *flags])
    theirs.main()
    result = mlx_mtp("evaluate", *flags)
    assert result.status == 0 and "Drafts: " in result.out
    (_, texts, scores), ours = answers
    assert ours == (True, texts, pytest.approx(scores, abs=1e-3))
