"""A saved model's loss on some data, by the code that evaluates a run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from minimind_ds.config.kinds import KINDS
from minimind_ds.config.settings import MethodSettings
from minimind_ds.data.sample.examples import require_targets
from minimind_ds.data.sample.stored import fitting_length, lost_share_of, stored_examples
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError
from minimind_ds.evaluation.validation import evaluate
from minimind_ds.generation.loaded_model import LoadedModel, tokenizer_of
from minimind_ds.model.folder import kept_base, open_model
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.frozen import SeparateModel
from minimind_ds.objectives.objective import RunContext
from minimind_ds.runs.method import Method, with_options
from minimind_ds.runtime.cluster import Cluster

MICRO_BATCH_POSITIONS = 2048


def evaluate_saved(
    loaded: LoadedModel, data: Sequence[str], cache: Cache, max_seq_len: int | None, reference: str | None = None
) -> dict[str, float]:
    """Pairs are judged against `reference`."""
    store = cache.store_for(data, loaded.tokenizer)
    usual = loaded.saved.row_length or KINDS[store.kind].max_seq_len
    length = max_seq_len or fitting_length(partial(lost_share_of, store), usual, loaded.saved.shape.max_positions)
    examples = stored_examples(store, length)
    require_targets(examples, "--data")
    for message in filter(None, [*examples.notes(), loaded.saved.length_warning(examples.longest_segment())]):
        cache.say(f"warning: {message}")
    method = Method.choose(MethodSettings()).for_data([store.kind], MethodSettings(), from_model=True)
    objective = with_options(type(method.objective), loaded.saved.trained)
    if reference and not objective.has_reference:
        raise InputError("--reference is for preference pairs, and --data holds none")
    cluster = Cluster(device=loaded.model.device)
    frozen = _reference(loaded, reference, cache) if objective.has_reference else None
    objective.begin(RunContext(loaded.tokenizer, cluster, frozen))
    rows = max(1, MICRO_BATCH_POSITIONS // length)
    figures = evaluate(loaded.model, objective, examples, cluster, rows, loaded.precision)
    return figures | {"tokens": examples.targets, "examples": examples.count}


def _reference(loaded: LoadedModel, reference: str | None, cache: Cache) -> SeparateModel | None:
    """By default the reference is what the model was trained from, if its run has kept that."""
    saved = loaded.saved
    name = reference or kept_base(saved.path)
    base = open_model(name) if name else saved.base
    frozen = None
    if base:
        if base.tokenizer_folder and tokenizer_of(base, None).vocabulary != loaded.tokenizer.vocabulary:
            raise InputError(f"--reference {name} has another tokenizer than {saved.path}")
        cache.say(f"rewards are relative to {base.path}")
        frozen = SeparateModel(Transformer(base.shape, base.weights()))
    else:
        cache.say("there is no --reference, so a reply's reward is its own log-probability, times beta")
    return frozen
