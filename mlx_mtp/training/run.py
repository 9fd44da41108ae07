"""A training run, from the model to the head's folder."""

import logging
import math
import random
import time
from collections import deque
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..checkpoints import (
    Layout,
    check_made_for,
    local_files,
    model_fingerprint,
    named_head,
    read_layout,
)
from ..errors import MTPError, require_number
from ..files import fingerprint, weights_fingerprint
from ..loading.load import load, why_unsupported
from ..loading.target import model_folder, require_mlx_lm
from ..machine import chip
from ..models import Target, attach_head, can_take_head
from . import prompts
from .advice import next_step
from .dataset import Dataset
from .head_folder import check_free, finished_runs, write_folder
from .phases import HeldOut, describe, generate_data, train_head
from .recipe import DATA_SHARE, SCORING_SHARE, SPEEDUP_SHARE, Recipe
from .speedup import measure_speedup
from .student import stored, student
from .trainer import Trainer
from .workspace import Workspace, workspace

log = logging.getLogger("mlx_mtp")

MIN_DRAFT_VOCAB, MAX_DRAFT_VOCAB = 4096, 32_768


def train(
    recipe: Recipe,
    out: Path,
    minutes: float | None = None,
    *,
    spent: float = 0.0,
    quantize: bool = False,
    overwrite: bool = False,
    continues: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Train a head and write it to `out`. Progress and results are logged.

    `spent` is the seconds of the budget that are gone already, as on imports.
    With `continues`, the head that is in `out` is trained further, on new answers.
    """
    began = time.monotonic() - spent
    if minutes is not None:
        require_number("--minutes", minutes, 0.01)
    out, seconds = out.resolve(), math.inf if minutes is None else minutes * 60
    earlier = finished_runs(out) if continues else []
    if earlier:
        if recipe.head is not None:
            raise MTPError("--continue starts from the head in --out; leave out --head")
        # Another seed, or the model would give the same answers again.
        recipe, overwrite = replace(recipe, head=str(out), seed=recipe.seed + len(earlier)), True
    check_free(out, overwrite)
    deque(prompts.read_prompts(recipe.data), maxlen=0)  # a bad line is found before the long work

    with workspace(out, recipe) as work:
        progress = work.progress
        deadline = began + seconds - progress.answering_seconds - progress.learning_seconds
        if earlier and not progress.prompts:
            progress.prompts = earlier[-1]["prompts"]
        folder = model_folder(recipe.model, None, trust_remote_code)
        require_mlx_lm(folder, "generate with its own head, or without one")
        model, tokenizer, config = load(
            folder,
            adapter_path=recipe.adapter_path,
            return_config=True,
            draft_model="none",
            trust_remote_code=trust_remote_code,
        )
        if not can_take_head(model) or Target(model).fresh_caches().without_rollback:
            raise MTPError(f"{why_unsupported(config)}; generate without one")
        if model.mtp.head is not None and recipe.head is None:
            log.info("This model has a head already. To start from it, name it with --head.")
        model.mtp.head = model.mtp.draft_output = None
        target = Target(model)
        mx.random.seed(recipe.seed % 2**64)
        start = _start(recipe, config)
        work.require_same(
            model=model_fingerprint(folder),
            adapter_path=weights_fingerprint(Path(recipe.adapter_path))
            if recipe.adapter_path
            else "",
            head=fingerprint(local_files(start)) if start else "",
        )
        head = student(target, read_layout(start) if start else None)
        mx.eval(head.parameters())

        if (saved := work.saved_arrays()) is None:
            # A slow load takes its time from both phases.
            left = max(1e-3, deadline - time.monotonic() + progress.answering_seconds)
            generate_data(target, tokenizer, recipe, work, left * DATA_SHARE)
        dataset = Dataset(work.folder)
        vocab = _draft_vocab(dataset, target.vocab_size, recipe.draft_vocab)
        held_out = HeldOut(Trainer(target, head, vocab), dataset, seconds * SCORING_SHARE)
        trainer = Trainer(target, head, vocab, saved)
        del saved  # or it would hold the checkpoint's arrays for the whole run
        closing = held_out.seconds + (minutes or 0) * 60 * SPEEDUP_SHARE
        left = deadline - closing - time.monotonic()
        train_head(trainer, recipe, work, held_out, progress.learning_seconds + left)

        acceptance = held_out.acceptance(trainer)
        if earlier and acceptance[0] < held_out.at_start[0]:
            log.warning(
                "%s is left as it was, since its held-out acceptance fell from %s to %s. "
                "Give the next run more time, so that it has more answers to learn from.",
                out,
                f"{held_out.at_start[0]:.1%}",
                f"{acceptance[0]:.1%}",
            )
            return
        record = _record(recipe, work, acceptance)
        if earlier:
            record["earlier_runs"] = earlier
        result = stored(head, target, vocab, record["recipe"]["model"], quantize)
        check_free(out, overwrite)
        write_folder(out, result, config, record)
    log.info("Wrote %s; %s", out, describe(acceptance))

    del trainer, head
    attach_head(model, result)
    rng = random.Random(f"{recipe.seed} gain")
    unseen = prompts.stream(tokenizer, recipe.data, progress.prompts, rng)
    if speedup := measure_speedup(model, tokenizer, unseen, recipe.context, deadline):
        log.info("Speed-up over plain decoding, measured on %s: %s", chip(), speedup)
    else:
        log.info("No time was left to measure the speed-up. 'mlx_mtp doctor' forecasts it.")
    log.info("%s", next_step(recipe, out, minutes, acceptance[0], speedup))


def _start(recipe: Recipe, config: dict[str, Any]) -> Layout | None:
    if recipe.head is None:
        return None
    layout = named_head(recipe.head)
    check_made_for(layout, config)
    if layout.facts.config:
        raise MTPError(f"{recipe.head} is a Gemma assistant, which cannot train; leave out --head")
    return layout


def _draft_vocab(dataset: Dataset, vocab_size: int, size: int | None) -> mx.array:
    """The commonest tokens. Ties go to the lowest ids, which tokenizers give to common pieces."""
    size = size or min(max(vocab_size // 8, MIN_DRAFT_VOCAB), MAX_DRAFT_VOCAB)
    commonest = np.argsort(-dataset.counts(vocab_size), kind="stable")[:size]
    return mx.array(np.sort(commonest).astype(np.uint32))


def _record(recipe: Recipe, work: Workspace, acceptance: list[float]) -> dict[str, Any]:
    dataset = Dataset(work.folder)
    return {
        "recipe": recipe.record(),
        "tokens": sum(ref.length for ref in dataset.refs()),
        **{key: round(value) for key, value in asdict(work.progress).items()},
        "chip": chip(),
        "held_out_acceptance": [round(share, 4) for share in acceptance],
    }
