"""`minimind-ds prepare`."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt
from tyro.conf import Positional

from minimind_ds.buckets.address import Address
from minimind_ds.buckets.copies import shown
from minimind_ds.cli.output import JsonFlag, note, print_json, print_table
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.settings import CacheSettings
from minimind_ds.errors import InputError
from minimind_ds.terminal import printable


class Flags(CacheSettings):
    """Tokenise files into a store that `train --data` takes, and show what they hold."""

    writes_to_buckets = True

    paths: Positional[list[str]]
    """Files, folders or globs. Given a store, it checks and shows it."""
    out: Path | None = None
    """The store's folder, or an address such as s3://BUCKET/STORE. Default: the cache that `train` uses."""
    tokenizer: str | None = None
    """A SentencePiece .model, a tokenizer.json, their folder, a run folder or a hub name. Else one is trained."""
    vocab_size: PositiveInt = 6400
    """The size of a tokenizer that is trained."""
    max_seq_len: PositiveInt | None = None
    """The row length for which cut conversations are reported. The store suits any length."""
    show: NonNegativeInt = 0
    """Print this many documents, with the tokens that are trained on marked."""
    as_json: JsonFlag = False


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.data.sample.stored import fitting_length, lost_share_of, shown_example, summarise
    from minimind_ds.data.sample.validation import copies_share, copies_warning
    from minimind_ds.data.store.cache import Cache, full_names, prepared_store_path
    from minimind_ds.data.store.token_store import TokenStore, may_become_store
    from minimind_ds.data.store.upload import uploading_to
    from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
    from minimind_ds.model.presets import DEFAULT_PRESET, PRESETS

    if not flags.paths:
        raise InputError("name the files to prepare")
    address = Address.of(flags.out or "")
    out, prepared = None if address else flags.out, prepared_store_path(flags.paths)
    if out and prepared:
        raise InputError(f"{flags.paths[0]} is a store already. Leave --out out to show it.")
    if out and out.exists() and not may_become_store(out):
        raise InputError(f"{out} is not empty, and is not a token store. Choose another --out.")
    sources = TokenStore(prepared).manifest.sources if prepared else full_names(flags.paths)
    with uploading_to(address, sources, note) if address else nullcontext(lambda store: None) as upload:
        cache = Cache(flags, note)
        tokenizer = (
            load_tokenizer(flags.tokenizer) if flags.tokenizer else cache.tokenizer_for(flags.paths, flags.vocab_size)
        )
        store = cache.store_for(flags.paths, cache.with_template_for([flags.paths], tokenizer), out)
        store.check_all()
        upload(store)
    length = flags.max_seq_len or fitting_length(
        partial(lost_share_of, store), KINDS[store.kind].max_seq_len, PRESETS[DEFAULT_PRESET].max_positions
    )
    facts = summarise(store, length)
    facts["notes"] = [*facts["notes"], *filter(None, [copies_warning(store, copies_share(store))])]
    samples = [shown_example(store, number) for number in range(min(flags.show, store.examples))]
    for message in facts["notes"]:
        note(f"warning: {message}")
    for message in facts["remarks"]:
        note(f"note: {message}")
    if flags.as_json:
        print_json({**facts, "samples": samples})
        return 0
    print_table(
        [
            ("store", address or shown(str(store.path))),
            ("records", ", ".join(f"{count:,} read as {style}" for style, count in facts["records"].items())),
            ("documents", f"{facts['documents']:,}"),
            ("tokens", f"{facts['tokens']:,}, of which {facts['targets']:,} are targets"),
            ("lengths", ", ".join(f"{name} {length:,}" for name, length in facts["lengths"].items())),
            ("fingerprint", f"{facts['fingerprint']} (tokenizer {facts['tokenizer_fingerprint']})"),
        ]
    )
    for number, sample in enumerate(samples):
        print(f"\ndocument {number}; ⟦targets⟧ are marked\n{printable(sample)}")
    return 0
