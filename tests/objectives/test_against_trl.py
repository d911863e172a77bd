"""Step 2 of a real run, whose model has left its reference, has the loss and the gradient of TRL's or PEFT's."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from helpers import ds_json, metrics, resolved, train
from stages import stage_flags, tool_flags

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.model import head
from minimind_ds.model.folder import open_model
from minimind_ds.model.transformer import Transformer
from minimind_ds.rewards import answer
from minimind_ds.runs.checkpoint import read_checkpoint
from minimind_ds.runtime.cluster import Cluster

trl = pytest.importorskip("trl")
import datasets  # noqa: E402
import peft  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setattr(head, "MIN_CHUNK_TOKENS", 32)


class SecondStep:
    """Its examples, and the model before it as transformers or PEFT loads it."""

    def __init__(self, stage, files, folder, **changes):
        config = ds_json(folder / "unclipped.json", gradient_clipping=0)
        flags = tool_flags(files) if stage == "tools" else stage_flags(stage, files)
        flags |= {"deepspeed_config": config, "save_every": 1, "micro_batch_size": 2}
        self.out, self.base = folder / "run", flags["init_from"] / "model"
        train(out=self.out, **flags, **changes)
        self.first, self.second = (read_checkpoint(self.out / f"checkpoints/step-{step}") for step in (1, 2))
        self.spec = resolved(out=self.out, **flags, **changes)
        self.step = self.spec.sampler.step(self.first.state.position, self.spec.config.rows_per_step)
        self.tokenizer = AutoTokenizer.from_pretrained(self.base)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.has_lora = "lora" in stage
        if self.has_lora:
            self.model = peft.AutoPeftModelForCausalLM.from_pretrained(self.first.path, is_trainable=True)
        else:
            self.model = AutoModelForCausalLM.from_pretrained(self.first.path)
        self.trainer_flags = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}

    def segments(self, step=None):
        step = step or self.step
        return [segment for piece in each_piece(step.pieces) for segment in step.examples.read(piece)]

    def use_base_as_reference(self, trainer):
        """For an adapter that it is given, TRL would take that adapter as the reference."""
        if self.has_lora:
            self.model.delete_adapter("ref")
            self.model.set_adapter("default")
        else:
            trainer.ref_model.load_state_dict(AutoModelForCausalLM.from_pretrained(self.base).state_dict())

    def equals(self, loss, unlogged=0):
        (loss + unlogged).backward()
        assert metrics(self.out, "loss")[1] == pytest.approx(loss.item(), rel=1e-5, abs=1e-6)
        before, after, recipe = self.first.tensors(), self.second.tensors(), self.second.state.config.recipe
        ours, theirs = [], []
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                saved = name.removeprefix("base_model.model.").replace(".default", "")
                moment, beta = f"{saved}.exp_avg", recipe.beta1
                if moment not in after:
                    moment, beta = f"{saved}.momentum", recipe.momentum
                ours.append(((after[moment] - beta * before[moment]) / (1 - beta)).flatten())
                theirs.append(parameter.grad.flatten())
        assert len(ours) == sum(name.endswith((".exp_avg", ".momentum")) for name in after)
        assert (torch.cat(ours) - torch.cat(theirs)).norm() < 1e-5 * torch.cat(theirs).norm()


def prompt_and_reply(segment):
    reply = segment.targets[segment.targets != IGNORE].tolist()
    return segment.inputs[: len(segment.inputs) - len(reply) + 1].tolist(), reply


def logits_at_targets(model, segments):
    each = [model(torch.tensor(one.inputs)[None]).logits[0, one.targets != IGNORE] for one in segments]
    return torch.cat(each), torch.cat([torch.tensor(one.targets[one.targets != IGNORE]) for one in segments])


@pytest.mark.parametrize("changes", [{}, {"lora_targets": ["v_proj", "q_proj", "up_proj"], "lora_alpha": 3}])
def test_lora(stage_files, tmp_path, changes):
    step = SecondStep("lora", stage_files, tmp_path, **changes)
    step.equals(F.cross_entropy(*logits_at_targets(step.model, step.segments())))


def test_distillation(stage_files, tmp_path):
    step = SecondStep("distillation", stage_files, tmp_path, distill_weight=0.3, distill_temperature=2)
    student, targets = logits_at_targets(step.model, step.segments())
    teacher, _ = logits_at_targets(
        AutoModelForCausalLM.from_pretrained(stage_files / "pretrained/model"), step.segments()
    )
    kl = F.kl_div((student / 2).log_softmax(-1), (teacher.detach() / 2).softmax(-1), reduction="batchmean")
    step.equals(0.7 * F.cross_entropy(student, targets) + 0.3 * 4 * kl)


@pytest.mark.parametrize(
    ("stage", "ours", "theirs"),
    [("dpo", "sum", "sigmoid"), ("dpo", "mean", "sigmoid_norm"), ("dpo with lora", "sum", "sigmoid")],
)
def test_dpo(stage_files, tmp_path, stage, ours, theirs):
    step = SecondStep(stage, stage_files, tmp_path, dpo_loss=ours, dpo_beta=0.15)
    sides = list(map(prompt_and_reply, step.segments()))
    examples = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for (prompt, chosen), (_, rejected) in zip(sides[0::2], sides[1::2], strict=True)
    ]
    config = trl.DPOConfig(str(tmp_path / "trl"), beta=0.15, loss_type=[theirs], **step.trainer_flags)
    data = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    trainer = trl.DPOTrainer(step.model, args=config, train_dataset=data, processing_class=step.tokenizer)
    step.use_base_as_reference(trainer)
    # TRL's `sft` term is a mean over the batch's tokens. Ours is a mean over pairs, as DPO's loss is.
    chosen = [F.cross_entropy(*logits_at_targets(step.model, [segment])) for segment in step.segments()[0::2]]
    step.equals(trainer.compute_loss(step.model.train(), trainer.data_collator(examples)), torch.stack(chosen).mean())
    for name, key in (("reward_margin", "rewards/margins"), ("reward_accuracy", "rewards/accuracies")):
        if ours == "sum":  # TRL logs the sums whatever its loss; we log what the loss sees
            assert metrics(step.out, name)[1] == pytest.approx(trainer._metrics["train"][key][0], rel=1e-4)
    assert metrics(step.out, "loss")[0] == pytest.approx(0.693147, abs=1e-6)


@pytest.mark.parametrize("stage", ["grpo", "grpo with lora"])
def test_grpo(stage_files, tmp_path, stage):
    step = SecondStep(stage, stage_files, tmp_path)
    saved = open_model(step.first.path)
    policy = Transformer(saved.shape, saved.weights())
    groups = step.spec.begin_objective(Cluster())._rollouts.for_step(step.step, policy)
    records = [step.step.examples.record(number) for number in step.step.example_ids for _ in range(3)]
    inputs = [{"prompt": record.as_given, **record.columns} for record in records]

    class WithOurReplies(trl.GRPOTrainer):
        def _tokenize_prompts(self, prompts):
            return [one.prompt for group in groups for one in group.episodes], *super()._tokenize_prompts(prompts)[1:]

        def _generate_single_turn(self, *arguments, **options):
            return [one.tokens for group in groups for one in group.episodes], None, None

    options = {"num_generations": 3, "beta": 0.5, "temperature": 0.9, "per_device_train_batch_size": len(inputs)}
    trainer = WithOurReplies(
        step.model,
        reward_funcs=runpy.run_path(str(stage_files / "rewards.py"))["odd"],
        args=trl.GRPOConfig(str(tmp_path / "trl"), **options, **step.trainer_flags),
        train_dataset=datasets.Dataset.from_list(inputs),
        processing_class=step.tokenizer,
    )
    step.use_base_as_reference(trainer)
    trainer.current_gradient_accumulation_steps = 1
    step.model.train()
    step.equals(trainer.compute_loss(step.model, trainer._generate_and_score_completions(inputs)))
    for name in ("reward", "kl"):
        assert metrics(step.out, name)[1] == pytest.approx(trainer._metrics["train"][name][0], rel=1e-3)


def test_grpo_with_tools(tool_files, tmp_path):
    """TRL gets our episodes with the mask of the tools' results, and rewards and weighs them by itself."""
    step = SecondStep("tools", tool_files, tmp_path)
    saved = open_model(step.first.path)
    groups = step.spec.begin_objective(Cluster())._rollouts.for_step(
        step.step, Transformer(saved.shape, saved.weights())
    )
    episodes = [episode for group in groups for episode in group.episodes]
    records = [step.step.examples.record(number) for number in step.step.example_ids for _ in range(4)]
    inputs = [{"prompt": record.as_given, **record.columns} for record in records]

    class WithOurEpisodes(trl.GRPOTrainer):
        def _tokenize_prompts(self, prompts):
            return [one.prompt for one in episodes], *super()._tokenize_prompts(prompts)[1:]

        def _generate_single_turn(self, *arguments, **options):
            return [one.tokens for one in episodes], None, None

        def _generate(self, prompts):
            prompt_ids, completion_ids, _, _, *others = super()._generate(prompts)
            masks = [list(map(int, one.is_written)) for one in episodes]
            return prompt_ids, completion_ids, masks, [one.messages for one in episodes], *others

    options = {"num_generations": 4, "per_device_train_batch_size": len(inputs)}
    trainer = WithOurEpisodes(
        step.model,
        reward_funcs=answer,
        args=trl.GRPOConfig(str(tmp_path / "trl"), **options, **step.trainer_flags),
        train_dataset=datasets.Dataset.from_list(inputs),
        processing_class=step.tokenizer,
    )
    trainer.current_gradient_accumulation_steps = 1
    step.model.train()
    assert not all(all(one.is_written) for one in episodes)
    step.equals(trainer.compute_loss(step.model, trainer._generate_and_score_completions(inputs)))
