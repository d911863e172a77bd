import json

import pytest
from helpers import ROOT, ds_json, metrics, train
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.errors import InputError
from minimind_ds.recipe import optimizers, recipe
from minimind_ds.recipe.stages import Defaults
from minimind_ds.runs.merge import merge
from minimind_ds.zero import batch, deepspeed_file, engine_config, precision
from minimind_ds.zero.lint import SCHEMA, ZERO, lint, lint_batch, load_checked

SHIPPED = sorted((ROOT / "ds_configs").glob("*.json"))
TRAINER_STYLE = {
    **dict.fromkeys((*batch.KEYS, "gradient_clipping"), "auto"),
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    "zero": {"reduce_bucket_size": "auto", "allgather_bucket_size": 5e8, "sub_group_size": 1e9},
}


def loaded(folder, content):
    (folder / "ds.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return deepspeed_file.load(str(folder / "ds.json"))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_files_are_clean_and_plain_deepspeed(path):
    from deepspeed.runtime.config import DeepSpeedConfig

    file, findings = load_checked(path.name)
    assert not findings
    size = batch.resolve(file, 1)
    # DeepSpeed itself takes no "auto", and gets that file only with our numbers in it.
    theirs = DeepSpeedConfig(engine_config.build(file, size, "fp32", 1.0, 1000) if batch.has_auto(file) else str(path))
    assert (size.micro_batch_size, size.rows_per_step) == (
        theirs.train_micro_batch_size_per_gpu,
        theirs.train_batch_size,
    )


def test_our_list_of_keys_is_deepspeeds():
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    for ours, model in (
        (ZERO, DeepSpeedZeroConfig),
        (SCHEMA["fp16"], DeepSpeedFP16Config),
        (SCHEMA["bf16"], DeepSpeedBF16Config),
    ):
        assert set(ours) == {name for key, field in model.model_fields.items() for name in (key, field.alias) if name}


@pytest.mark.parametrize(
    ("content", "level", "message"),
    [
        ({"gradient_acumulation_steps": "auto"}, "error", "did you mean gradient_accumulation_steps"),
        ({"stage": 2}, "error", "belongs in zero_optimization"),
        ({"optimizer": {"type": "Adam", "params": {"Lr": 1}}}, "error", "optimizer.params.Lr; did you mean lr"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', "error", "given twice"),
        ({"bf16": {"enabled": "false"}}, "error", 'must be true or false, not "false"'),
        ({"train_batch_size": 2.5}, "error", "whole number"),
        ({"train_batch_size": 0}, "error", "above 0"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "error", "together"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "error", "use the fp16 section"),
        ({"optimizer": {"type": "Lamb", "params": {"max_coeff": 1}}}, "error", "optimizer Lamb is not supported"),
        ({"scheduler": {"type": "OneCycle"}}, "error", "scheduler OneCycle"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "error", "nvme"),
        ({"zero_optimization": {"stage": 2, "overlap_comm": True}}, "warning", "NaN"),
        ({"tensorboard": {"enabled": True}}, "warning", "--report-to"),
        ({"gradient_clipping": 1}, "note", "stage 0 runs as stage 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_lint(tmp_path, content, level, message):
    first = lint(loaded(tmp_path, content))[0]
    assert first.level == level
    assert message in first.message


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    text = SHIPPED[0].read_text()
    for saved in (text.encode("utf-8-sig"), text.encode("utf-16"), f"// mine\n{text}".replace("\n", "\r\n").encode()):
        (tmp_path / "ds.json").write_bytes(saved)
        assert deepspeed_file.load(str(tmp_path / "ds.json")).values == json.loads(text)


NAMES = st.sampled_from([*SCHEMA, *ZERO, "enabled", "type", "params", "betas", "device", "dtype"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 3, -1, 1e300, "auto", "cpu", "Adam", [], [0.5, "x"]]),
    lambda inner: st.dictionaries(NAMES, inner, max_size=3),
)


@given(values=st.dictionaries(NAMES, VALUES, min_size=1, max_size=3))
def test_lint_never_crashes(tmp_path_factory, values):
    findings = lint(loaded(tmp_path_factory.getbasetemp(), values))
    assert all(finding.message for finding in findings)


@pytest.mark.parametrize(
    ("stated", "ranks", "flags", "expected"),
    [
        ((None, 4, 8), 2, {}, (64, 4, 8)),
        ((64, 4, None), 2, {}, (64, 4, 8)),
        ((64, None, 4), 2, {}, (64, 8, 4)),
        ((None, None, None), 1, {}, (16, 8, 2)),
        ((32, 4, 8), 1, {"micro_batch_size": 2}, (32, 2, 16)),
        ((None, 4, 8), 1, {"accumulation_steps": 3}, (12, 4, 3)),
        ((None, 8, 2), 3, {"rows_per_step": 26}, (26, 5, 2)),
    ],
)
def test_batch_arithmetic(tmp_path, stated, ranks, flags, expected):
    size = batch.resolve(loaded(tmp_path, dict(zip(batch.KEYS, stated, strict=True))), ranks, **flags)
    assert (size.rows_per_step, size.micro_batch_size, size.accumulation_steps) == expected


def test_a_batch_that_does_not_add_up_is_spelled_out(tmp_path):
    file = loaded(tmp_path, dict(zip(batch.KEYS, (32, 4, 8), strict=True)))
    assert "train_batch_size is 32, but micro-batch 4 x accumulation 8 x ranks 2 = 64" in lint_batch(file, 2)[0].message


@pytest.mark.parametrize(
    ("flag", "content", "native", "expected", "notice"),
    [
        (None, {"bf16": {"enabled": "auto"}}, ["bf16", "fp16"], "bf16", False),
        (None, {"bf16": {"enabled": True}}, ["bf16", "fp16"], "bf16-weights", False),
        (None, {"bf16": {"enabled": True}}, ["fp16"], "fp16", True),
        (None, {"fp16": {"enabled": True}}, [], "fp32", True),
        (None, {"fp16": {"enabled": False}}, ["bf16"], "fp32", False),
        ("auto", {"fp16": {"enabled": True}}, ["bf16", "fp16"], "bf16", False),
        ("bf16", {"fp16": {"enabled": True}}, [], "bf16", True),
    ],
)
def test_precision(tmp_path, flag, content, native, expected, notice):
    chosen, message = precision.choose(flag, loaded(tmp_path, content), native, can_emulate=True)
    assert (chosen, bool(message)) == (expected, notice)


def new_recipe(file, **flags):
    run = recipe.RunSize(recipe.Length(1, "epochs"), steps=10, tokens_per_step=100)
    return Defaults("text", width=32).recipe(merge({"deepspeed_config": file.path, **flags}).recipe, run)


def test_flags_beat_the_json_and_the_json_beats_defaults(tmp_path):
    blocks = {
        "optimizer": {"type": "Adam", "params": {"lr": 2e-4, "betas": [0.8, 0.9]}},
        "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 50, "warmup_num_steps": 5}},
    }
    chosen = new_recipe(loaded(tmp_path, blocks), warmup_steps=7)
    stated = {"beta1": 0.8, "beta2": 0.9, "length": 50, "length_unit": "steps"}
    stated |= {"cosine_floor": 0.0001, "warmup_type": "log", "decays_after_warmup": True}
    assert chosen == recipe.Recipe("adamw", 2e-4, 7, "cosine", **stated)


def test_muons_rate_in_a_json_stays_muons(tmp_path):
    file = loaded(tmp_path, {"optimizer": {"type": "Muon", "params": {"lr": 0.02}}})
    assert new_recipe(file).muon_lr == 0.02
    assert new_recipe(file, optimizer="adamw").lr == optimizers.OPTIMIZERS["adamw"].pretraining_rate(32, 100)


@pytest.mark.parametrize(("scaling", "factor"), [("none", 1), ("sqrt", 2), ("linear", 4)])
def test_the_rate_warms_up_decays_and_scales(corpus, tmp_path, scaling, factor):
    options = {"lr": 1e-3, "lr_scaling": scaling, "lr_reference_tokens": 32, "tokens_per_step": 128}
    train(corpus, tmp_path, steps=5, warmup_steps=2, schedule="linear", **options)
    assert metrics(tmp_path, "lr") == pytest.approx([1e-3 * factor * share for share in (0.5, 1, 1, 2 / 3, 1 / 3)])


@pytest.mark.parametrize("stage", [0, "auto", 3])
def test_trainer_style_files_train_as_they_are(corpus, tmp_path, stage):
    file = ds_json(tmp_path / "ds.json", stage, **TRAINER_STYLE)
    assert train(corpus, tmp_path / "run", deepspeed_config=file, precision=None, steps=2).status == "finished"


def test_train_runs_the_lint(corpus, tmp_path):
    with pytest.raises(InputError, match="did you mean fp16"):
        train(corpus, tmp_path / "run", deepspeed_config=ds_json(tmp_path / "ds.json", fp_16={}))


def test_comment_keys_and_prescaling_change_nothing(corpus, tmp_path):
    extras = {"_comment": "mine", "prescale_gradients": True, "gradient_predivide_factor": 4.0}
    train(corpus, tmp_path / "plain", steps=2, deepspeed_config=ds_json(tmp_path / "plain.json"))
    train(corpus, tmp_path / "run", steps=2, deepspeed_config=ds_json(tmp_path / "a.json", zero={"//": "x"}, **extras))
    assert metrics(tmp_path / "run", "grad_norm") == metrics(tmp_path / "plain", "grad_norm")
