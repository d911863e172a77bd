"""Rolling back: when a run does, when it must not, and what becomes of the data."""

import json
import random
import shutil
from dataclasses import replace

import pytest
from helpers import metrics, saved_steps, sentences, status, train, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.data.sample.sampler import Position, skip_past
from minimind_ds.errors import InputError, RunError
from minimind_ds.model.folder import open_model
from minimind_ds.objectives.objective import Watch
from minimind_ds.run_files import read_lines, read_run
from minimind_ds.runs.checkpoint import read_checkpoint
from minimind_ds.runs.divergence import DivergenceGuard, StepRange
from minimind_ds.train.guards.rollback import MAX_ROLLBACKS
from minimind_ds.train.step import Stepper

SMALL = {"tokens_per_step": 128, "micro_batch_size": 2}


def guard_at(out, step):
    return read_checkpoint(out / f"checkpoints/step-{step}").state.guard


def spoil(monkeypatch, is_bad, loss_factor=1.0, rate_factor=1.0):
    """In the steps that start at some positions, scale the loss as data would, or the rate, which wrecks the model."""
    original = Stepper.run

    def run(self, state, schedule, wants_save):
        if not is_bad(state.position):
            return original(self, state, schedule, wants_save)
        with self._engine._model.lm_head.register_forward_hook(lambda module, inputs, loss: loss * loss_factor):
            return original(
                self,
                state,
                replace(schedule, recipe=replace(schedule.recipe, lr=schedule.recipe.lr * rate_factor)),
                wants_save,
            )

    monkeypatch.setattr(Stepper, "run", run)


@pytest.mark.parametrize(
    ("fault", "rows", "bad_steps"),
    [({"loss_factor": float("nan")}, range(20, 32), 3), ({"rate_factor": 1e3}, [20], 11)],
)
@pytest.mark.parametrize("save_every", [2, None])
def test_a_rollback_passes_over_the_bad_data(corpus, tmp_path, monkeypatch, fault, rows, bad_steps, save_every):
    spoil(monkeypatch, lambda start: start.row in rows, **fault)
    for stop in (7, None):
        train(corpus, tmp_path, steps=20, save_every=save_every, stop_after=stop, **SMALL)
    assert metrics(tmp_path, "step") == list(range(1, 21))
    assert max(metrics(tmp_path, "loss")) < 7
    guard = guard_at(tmp_path, 20)
    assert (guard.rollbacks, len(guard.passed_over)) == (1, bad_steps)
    assert f"passed over the data of {bad_steps} steps" in read_run(tmp_path)["message"]
    assert len(read_lines(tmp_path / "abandoned.jsonl")) >= bad_steps


def test_rollbacks_are_bounded_across_restarts(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        spoil(patch, lambda start: start >= (0, 0, 16), rate_factor=1e3)
        for restart in range(2):
            with pytest.raises(RunError, match=r"diverges.*lower --lr"):
                train(corpus, tmp_path, steps=50, save_every=1, **SMALL)
            # Nine unhealthy checkpoints came after this one each time, and did not push it out.
            assert saved_steps(tmp_path)[-1] == 4
            assert guard_at(tmp_path, 4).rollbacks == MAX_ROLLBACKS + 1 + restart
    assert status(tmp_path) == "failed"
    assert train(corpus, tmp_path, steps=8, lr=1e-3, **SMALL).status == "finished"


@pytest.mark.parametrize("stop_after", [None, 3])
def test_after_the_recipe_is_mended_an_epoch_trains_every_target_once(corpus, tmp_path, monkeypatch, stop_after):
    options = {"tokens_per_step": 512, "warmup_steps": 0, "epochs": 4, "optimizer": "adamw"}
    if stop_after:
        with monkeypatch.context() as patch:
            spoil(patch, lambda start: start.row in (16, 32, 48), loss_factor=float("nan"))
            train(corpus, tmp_path / "run", stop_after=5, **options)
        assert len(guard_at(tmp_path / "run", 5).passed_over) == 3
    else:
        with pytest.raises(RunError, match="diverges"):
            train(corpus, tmp_path / "run", lr=100, **options)
    for out in ("run", "whole"):
        train(corpus, tmp_path / out, lr=2e-3, **options | {"epochs": 1})
    assert sorted(metrics(tmp_path / "run", "tokens")) == sorted(metrics(tmp_path / "whole", "tokens"))


@given(dropped=st.sets(st.integers(0, 19)), reached=st.integers(0, 20))
def test_restoring_data_leaves_exactly_the_untrained_rows(dropped, reached):
    guard = DivergenceGuard(passed_over=[(Position(row=row), Position(row=row + 1)) for row in dropped])
    guard, position = guard.with_data_restored(skip_past(Position(row=reached), guard.passed_over))
    rows = []
    while (position := skip_past(position, guard.ranges_to_skip)).row < 20:
        rows.append(position.row)
        position = Position(row=position.row + 1)
    assert rows == sorted(dropped | set(range(reached, 20)))


def test_a_step_of_harder_data_is_not_divergence(corpus, tmp_path, monkeypatch):
    spoil(monkeypatch, lambda start: start.row == 40, loss_factor=3.0)
    train(corpus, tmp_path, steps=20, **SMALL)
    assert guard_at(tmp_path, 20).rollbacks == 0
    assert "harder data" in (tmp_path / "events.jsonl").read_text()


def test_rows_are_held_against_their_own_earlier_loss():
    """Easy steps lower the average. A hard step that is as hard as it ever was is no sign of damage."""
    guard = DivergenceGuard()
    for step, loss in enumerate([1.0] * 30 + [1.9], 1):
        guard = guard.after_step(StepRange(step, Position(row=step), Position(row=step + 1)), {"loss": loss})
    assert (guard.lowest_average_loss, guard.earlier_harm(guard.last_good)) == (1.0, 1.9)


@pytest.mark.parametrize("steps", [90, 91, 92])
def test_a_mixture_of_easy_and_hard_rows_ends_well_at_any_step(tmp_path, steps):
    chance = random.Random(0)
    forms = [f"Order {number} was packed, weighed and sent. Thank you, and come again. " * 2 for number in range(200)]
    noise = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz ", k=150)) for _ in range(200)]
    data = [write_jsonl(tmp_path / "forms.jsonl", forms), write_jsonl(tmp_path / "noise.jsonl", noise)]
    options = {"data_weights": [3, 1], "max_seq_len": 64, "tokens_per_step": 64, "lr": 1e-2}
    assert train(data, tmp_path / "run", steps=steps, **options).status == "finished"
    assert guard_at(tmp_path / "run", steps).rollbacks == 0


def test_a_long_stretch_of_harder_data_rolls_nothing_back(corpus, tmp_path, monkeypatch):
    spoil(monkeypatch, lambda start: start.row >= 20, loss_factor=3.0)
    train(corpus, tmp_path, steps=20, **SMALL)
    assert (guard_at(tmp_path, 20).rollbacks, guard_at(tmp_path, 20).healthy) == (0, True)
    assert (tmp_path / "events.jsonl").read_text().count('"harder data"') == 1


def test_the_guard_can_be_turned_off(corpus, tmp_path):
    assert train(corpus, tmp_path, steps=14, lr=100, divergence_guard=False, **SMALL).status == "finished"
    assert guard_at(tmp_path, 14).rollbacks == 0


@pytest.mark.parametrize(("more_steps", "message"), [(1, "blew up"), (2, "blew up"), (8, "blew up"), (14, "diverges")])
def test_a_blow_up_in_the_last_steps_keeps_the_good_model(corpus, tmp_path, capsys, more_steps, message):
    train(corpus, tmp_path, steps=6, **SMALL)
    good = (tmp_path / "model/model.safetensors").read_bytes()
    with pytest.raises(RunError, match=f"{message}.*checkpoint of step 6"):
        train(corpus, tmp_path, steps=6 + more_steps, lr=3, **SMALL)  # far more would overflow on some CPUs
    assert (tmp_path / "model/model.safetensors").read_bytes() == good
    assert ("gradient norm of" in capsys.readouterr().err) == (more_steps > 1)
    assert (status(tmp_path), saved_steps(tmp_path), len(metrics(tmp_path))) == ("failed", [6], min(6 + more_steps, 17))
    assert (message == "diverges") or open_model(tmp_path / f"checkpoints/step-{6 + more_steps}.ruined").weights()
    with pytest.raises(InputError, match="has failed, so its weights may be untrained or ruined"):
        open_model(tmp_path)
    assert train(corpus, tmp_path, steps=6 + more_steps, lr=1e-3, **SMALL).status == "finished"


def test_a_checkpoint_that_holds_the_bad_update_is_not_rolled_back_to(corpus, tmp_path, monkeypatch):
    spoil(monkeypatch, lambda start: start.row == 20, rate_factor=1e3)
    train(corpus, tmp_path, steps=20, stop_after=6, **SMALL)  # its only checkpoint has a good loss, and bad weights
    assert train(corpus, tmp_path, steps=20, **SMALL).status == "finished"
    assert guard_at(tmp_path, 20).rollbacks == 1
    assert "from step 16 to 0" in (tmp_path / "events.jsonl").read_text()


def test_a_rollback_keeps_what_its_checkpoint_had_passed_over():
    earlier = DivergenceGuard(passed_over=[(Position(row=8), Position(row=12))])
    assert DivergenceGuard().rolled_back_to(earlier).passed_over == earlier.passed_over


def test_a_loss_that_is_not_finite_stays_out_of_the_average():
    guard = DivergenceGuard().after_step(StepRange(1, Position(), Position(row=1)), {"loss": float("nan")})
    assert (guard.average_loss, guard.non_finite_steps) == (None, 1)


def test_overfitting_is_no_blow_up(tmp_path):
    data, valid = (write_jsonl(tmp_path / name, texts) for name, texts in (("a", sentences(4)), ("b", ["QZ#@ ~~ JKV"])))
    train(data, tmp_path / "run", valid=valid, steps=20, lr=3e-2, eval_every=2, dropout=0, weight_decay=0)
    held_out = [record["valid_loss"] for record in metrics(tmp_path / "run") if "valid_loss" in record]
    assert held_out[-1] > min(held_out) + Watch().least_margin
    assert status(tmp_path / "run") == "finished"


def test_with_only_a_damaged_checkpoint_a_rollback_goes_to_the_start(corpus, tmp_path, monkeypatch):
    original = Stepper.run

    def run(self, state, schedule, wants_save):
        if state.step == 5 and not state.guard.rollbacks:
            (tmp_path / "checkpoints/step-4/model.safetensors").write_bytes(b"")
        return original(self, state, schedule, wants_save)

    monkeypatch.setattr(Stepper, "run", run)
    spoil(monkeypatch, lambda start: start.row in (20, 24, 28), loss_factor=float("nan"))
    assert train(corpus, tmp_path, steps=9, save_every=4, **SMALL).status == "finished"
    assert "from step 8 to 0" in (tmp_path / "events.jsonl").read_text()


def test_a_rollback_never_takes_random_weights_for_a_base_that_is_gone(corpus, trained_run, tmp_path, monkeypatch):
    base = tmp_path / "base"
    base.symlink_to(trained_run)
    options = {"init_from": base, "model": None, "steps": 2, **SMALL}
    train(corpus, tmp_path / "run", stop_after=1, lr=100, **options)
    base.unlink()
    shutil.rmtree(tmp_path / "run/checkpoints/start")
    monkeypatch.setattr("minimind_ds.train.checkpoint.saver.Saver.newest", lambda *arguments: None)
    with pytest.raises(RunError, match="--init-from, which is gone"):
        train(corpus, tmp_path / "run", **options)


def test_a_length_below_the_step_reached_is_refused_with_the_way_to_end_early(corpus, tmp_path):
    train(corpus, tmp_path, steps=50, stop_after=10, **SMALL)
    for length in ({"steps": 5}, {"tokens": 200}):
        with pytest.raises(InputError, match="such as --steps 12"):
            train(corpus, tmp_path, **length, **SMALL)
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "stopped"
    train(corpus, tmp_path, steps=12, **SMALL)
    peak = max(metrics(tmp_path, "lr"))
    assert metrics(tmp_path, "lr")[-2:] == pytest.approx([peak, peak / 2])  # in a line, from where it was to 0
