"""How gradients reach their owners and updates reach all ranks, in place of ZeRO's own all-reduce and all-gather.

The parameters are cut into buckets of a few layers. A bucket's gradient leaves as soon as the step's last backward pass
has it, and its update is awaited only when the next forward pass needs it. `runtime/routes.py` has the routes.

With compression, an owner keeps exact master weights, and sends their rounded difference from the weights that all
ranks compute with. So all ranks hold identical weights, and what one update's rounding loses, the next one brings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from minimind_ds.config.compression import BLOCK, LEVELS, Compression, bits_within_a_node, buckets_for
from minimind_ds.errors import RankError
from minimind_ds.model.layers import HEAD, Role, saved_tensors
from minimind_ds.model.transformer import BEFORE_LAYERS, Transformer, layer_of
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.device import is_out_of_memory
from minimind_ds.runtime.routes import Transfer, transfer
from minimind_ds.train.engine import codec
from minimind_ds.train.engine.traffic import Traffic
from minimind_ds.train.engine.zero_internals import OwnedPart, Shards


def _blocks(pieces: list[OwnedPart]) -> int:
    return -(-sum(piece.count for piece in pieces) // BLOCK)


@dataclass
class _Bucket:
    """Parameters that travel together, and what is under way of them."""

    first_layer: int
    roles: set[Role] = field(default_factory=set)
    parameters: list[nn.Parameter] = field(default_factory=list)
    pieces: dict[int, list[OwnedPart]] = field(default_factory=lambda: defaultdict(list))  # by their owner
    awaited: int = 0  # the parameters that the last backward pass has yet to reach
    gradient: tuple[Tensor, Transfer] | None = None  # this node's own term, and the other nodes'
    update: tuple[Tensor, Transfer] | None = None  # this rank's own message, and those that it relays


class Exchange:
    """Every rank has one, and starts the same transfers in the same order."""

    def __init__(
        self,
        model: Transformer,
        shards: Shards,
        cluster: Cluster,
        compression: Compression,
        dtype: torch.dtype,
        traffic: Traffic,
    ) -> None:
        self._cluster, self._routes, self._traffic = cluster, cluster.routes, traffic
        self._level, self._bits_within_node = LEVELS[compression], bits_within_a_node(compression)
        self._encode, self._decode = (partial(one, dtype=dtype) for one in (codec.encode, codec.decode))
        self._is_exact = compression == "none"
        self._buckets = _cut_into_buckets(model, shards)
        self._owners = [owner for owners in self._routes.served.values() for owner in owners]
        self._far_owners = self._routes.served[cluster.rank][:-1]
        self._zeros = torch.zeros(BLOCK, device=cluster.device)
        self._is_last_pass = False
        self._stepped: set[Role] = set()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))
            for bucket in self._buckets
            for parameter in bucket.parameters
        ]
        model.await_weights = self.await_weights

    @contextmanager
    def backward_pass(self, is_last: bool) -> Iterator[None]:
        """If memory runs out and the passes are done again, a bucket that has left stays valid: it was complete."""
        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)
        self._is_last_pass = is_last
        try:
            yield
        finally:
            self._is_last_pass = False

    def _on_gradient(self, bucket: _Bucket, parameter: Tensor) -> None:
        bucket.awaited -= 1
        for one in reversed(self._buckets) if self._is_last_pass else ():
            if one.gradient is None and one.awaited:
                return
            self._send_gradient(one)

    @torch.no_grad()
    def finish_gradient(self) -> None:
        """Send what is left, and put the sum over all ranks into this rank's shards."""
        for bucket in reversed(self._buckets):
            self._send_gradient(bucket)
        for bucket in reversed(self._buckets):
            assert bucket.gradient is not None
            (total, others), bucket.gradient = bucket.gradient, None
            terms = self._decode(self._arrived(others), self._level.gradient_bits)
            for term in terms.view(len(self._routes.relays), *total.shape):
                total += term
            own = bucket.pieces[self._cluster.rank]
            _each(torch._foreach_copy_, [piece.in_gradient for piece in own], _split(total, [own]))
        self._stepped.clear()

    @torch.no_grad()
    def _send_gradient(self, bucket: _Bucket) -> None:
        if bucket.gradient is not None:
            return
        routes, own_blocks = self._routes, _blocks(bucket.pieces[self._cluster.rank])
        values = self._joined([[piece.local_gradient() for piece in bucket.pieces[owner]] for owner in self._owners])
        with _not_to_be_redone():
            if len(routes.mates) > 1:
                sections = self._sections(bucket)
                coming = dict.fromkeys(routes.mates, sections[self._cluster.rank])
                rows = self._encode(values, self._bits_within_node)
                terms = self._arrived(self._start(rows, sections, coming, self._cluster.node_group))
                values = terms.view(len(coming), sections[self._cluster.rank], BLOCK).sum(0, dtype=torch.float32)
            far, own = values.split([len(values) - own_blocks, own_blocks])
            to = {owner: _blocks(bucket.pieces[owner]) for owner in self._far_owners}
            rows = self._encode(far, self._level.gradient_bits)
            bucket.gradient = own, self._start(rows, to, dict.fromkeys(routes.relays, own_blocks))
        for parameter in bucket.parameters:
            parameter.grad = None

    @torch.no_grad()
    def after_update_of(self, role: Role) -> None:
        """Send the buckets that are now updated whole. So the embedding travels while Muon works on the matrices."""
        self._stepped.add(role)
        for bucket in self._buckets:
            if not bucket.roles <= self._stepped:
                return
            if bucket.update is None:
                self._send_update(bucket)

    def _send_update(self, bucket: _Bucket) -> None:
        own, relays = bucket.pieces[self._cluster.rank], self._routes.relays
        values = self._joined([[piece.in_master for piece in own]])
        if not self._is_exact:
            values -= self._joined([[piece.in_weights for piece in own]])
        rows = self._encode(values, self._level.update_bits)
        coming = {owner: _blocks(bucket.pieces[owner]) for owner in self._far_owners}
        copies = rows.expand(len(relays), -1, -1).flatten(0, 1)
        bucket.update = rows, self._start(copies, dict.fromkeys(relays, len(rows)), coming)

    @torch.no_grad()
    def await_weights(self, layer: float = torch.inf) -> None:
        """Bring the weights up to date as far as that layer."""
        for bucket in self._buckets:
            if bucket.update is not None and bucket.first_layer <= layer:
                with _not_to_be_redone():
                    self._apply_update(bucket)

    def _apply_update(self, bucket: _Bucket) -> None:
        assert bucket.update is not None
        (own, others), bucket.update, mates = bucket.update, None, self._routes.mates
        rows = torch.cat([self._arrived(others), own])
        if len(mates) > 1:
            copies, to = rows.repeat(len(mates), 1), dict.fromkeys(mates, len(rows))
            rows = self._arrived(self._start(copies, to, self._sections(bucket), self._cluster.node_group))
        pieces = [bucket.pieces[owner] for owner in self._owners]
        values = _split(self._decode(rows, self._level.update_bits), pieces)
        weights = [piece.in_weights for some in pieces for piece in some]
        _each(torch._foreach_copy_ if self._is_exact else torch._foreach_add_, weights, values)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _sections(self, bucket: _Bucket) -> dict[int, int]:
        """How many of the bucket's blocks each rank of this node takes care of."""
        served = self._routes.served.items()
        return {mate: sum(_blocks(bucket.pieces[owner]) for owner in owners) for mate, owners in served}

    def _joined(self, by_owner: list[list[Tensor]]) -> Tensor:
        """Returns the values as [blocks, BLOCK], with each owner's values padded to whole blocks."""
        padded = [[*values, self._zeros[: -sum(map(len, values)) % BLOCK]] for values in by_owner]
        return torch.cat([tensor for values in padded for tensor in values]).view(-1, BLOCK)

    def _start(self, rows: Tensor, to: dict[int, int], coming: dict[int, int], group: object = None) -> Transfer:
        started = transfer(rows, to, coming, group)
        self._traffic.add(started.sent_bytes)
        return started

    def _arrived(self, started: Transfer) -> Tensor:
        with self._traffic.waiting():
            return started.wait()


def _split(blocks: Tensor, by_owner: list[list[OwnedPart]]) -> list[Tensor]:
    """The reverse of `Exchange._joined`: each piece's values."""
    values: list[Tensor] = []
    for pieces, own in zip(by_owner, blocks.split(list(map(_blocks, by_owner))), strict=True):
        counts = [piece.count for piece in pieces]
        values += own.flatten()[: sum(counts)].split(counts) if counts else []
    return values


def _each(operation: Callable[..., object], targets: list[Tensor], values: list[Tensor]) -> None:
    if targets:  # a rank may own nothing of a bucket
        operation(targets, values)


@contextmanager
def _not_to_be_redone() -> Iterator[None]:
    """Half a transfer cannot be done again, so here a lack of memory must end the run."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise RankError("a rank had no memory left for the exchange. Resume with a lower --memory-limit.") from None
        raise


def _cut_into_buckets(model: Transformer, shards: Shards) -> list[_Bucket]:
    """They are in the order of the forward pass.

    The first has the embedding, and all that is too small to travel by itself.
    """
    trainable = [saved for saved in saved_tensors(model) if saved.trainable and saved.offset == 0]
    in_layers = sum(saved.parameter.numel() for saved in trainable if saved.role == "matrices")
    layers = model.shape.layers
    count = buckets_for(layers, in_layers)
    buckets: dict[int, _Bucket] = {}
    for saved in trainable:
        layer = layers - 1 if saved.name == HEAD else layer_of(saved.name)
        number = layer * count // layers if saved.role == "matrices" or saved.name == HEAD else BEFORE_LAYERS
        bucket = buckets.setdefault(number, _Bucket(BEFORE_LAYERS if number == BEFORE_LAYERS else layer))
        bucket.roles.add(saved.role)
        bucket.parameters.append(saved.parameter)
        for owner, piece in shards.pieces_of(saved.parameter):
            bucket.pieces[owner].append(piece)
    return [buckets[number] for number in sorted(buckets)]
