"""Carries parcels from chunk to chunk, while both go on computing.

Every parcel is described first, so shapes and structure may change from one micro-batch to the next. The
description goes from host to host over gloo, and waits for no card. The tensors go from card to card, into
fresh memory; small ones that lie on the host go inside the description.
"""

import collections
import ctypes
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from ds_attn._deepspeed.communication import COLLECTIVE_TIMEOUT
from ds_attn.nn.positions import host_copy_of, keep_host_copy
from ds_attn.parallel.collectives import gather_objects, small_sum
from ds_attn.parallel.slices import join_slices, own_slice, slice_length
from ds_attn.pipeline.transport import Parcel

_LENGTH = 8  # bytes before a description, which say how long it is
_MOST_IN_DESCRIPTION = 2**22  # bytes of one tensor: enough for positions, but not for a dense mask
_SENDS_IN_FLIGHT = 2


class _Entry(NamedTuple):
    """What a description says of one tensor."""

    shape: torch.Size
    dtype: torch.dtype
    on_host: bool
    values: bytes | None  # if the sender's host knows them, as it does the positions

    @classmethod
    def of(cls, tensor: Tensor, is_split: bool) -> "_Entry":
        values = None
        if 0 < tensor.nbytes <= _MOST_IN_DESCRIPTION and not is_split:
            known = tensor if tensor.is_cpu else host_copy_of(tensor)
            values = None if known is None else _copy_bytes(known)
        return cls(tensor.shape, tensor.dtype, tensor.is_cpu, values)

    @property
    def needs_cards(self) -> bool:
        return not self.on_host or self.values is None

    def host_tensor(self) -> Tensor:
        assert self.values is not None
        return torch.frombuffer(bytearray(self.values), dtype=self.dtype).view(self.shape).clone()


class _Transfer(NamedTuple):
    works: list[Work]
    buffers: list[Tensor]


class Link:
    """One end of the way from a chunk to its neighbour on another stage. Parcels keep their order.

    With a group in `split`, each model rank carries only its slice of the first float tensor, which they
    must all hold, and the receivers join the slices.
    """

    def __init__(
        self,
        peer: int,
        groups: tuple[ProcessGroup, ProcessGroup],
        number: int,
        device: torch.device,
        split: ProcessGroup | None,
    ) -> None:
        self.peer, (self._hosts, self._cards), self._device, self._split = peer, groups, device, split
        self._peer_stage = dist.get_group_rank(self._hosts, peer)
        self._frame_tag, self._rest_tag, self._tensors_tag = range(3 * number, 3 * number + 3)
        # Gloo sends nothing until the receiver has asked for it, with its size. So a step's receives are all
        # posted at once, for frames as long as the last step's longest description. A longer one has a rest.
        self._frame_size = self._longest = _LENGTH
        # NCCL needs its receives posted in the schedule's order. That means a wait for the description, but a
        # short one: the sender's host runs ahead of its card. Without cards it would last a whole pass.
        self.keeps_order = device.type != "cpu"
        self.count = 0  # of this step's parcels: those that this end has sent, or has asked for
        self.is_torn = False  # whether an exception has come between the messages of one parcel
        self._per_step = 0
        self._sent: collections.deque[_Transfer] = collections.deque()
        self._frames: collections.deque[_Transfer] = collections.deque()
        self._arriving: collections.deque[tuple[_Transfer, list[_Entry], Parcel]] = collections.deque()

    def start_step(self, micro_batches: int) -> None:
        if self.count:  # an evaluation sends no gradients
            self._frame_size, self._longest = self._longest, _LENGTH
        self.count, self._per_step = 0, micro_batches

    def send(self, parcel: Parcel) -> None:
        """Returns at once, unless the receiver is several parcels behind."""
        self._start_send(parcel)
        self.finish_sends(but=_SENDS_IN_FLIGHT)

    def _start_send(self, parcel: Parcel) -> None:
        splits = self._splits([tensor.dtype for tensor in parcel.tensors])
        entries = [
            _Entry.of(tensor, split is not None) for tensor, split in zip(parcel.tensors, splits, strict=True)
        ]
        pieces = [
            # A copy, since later passes may write to the tensor's memory while it travels.
            own_slice(tensor.detach(), split).to(self._device, copy=True).resolve_conj().resolve_neg()
            for tensor, entry, split in zip(parcel.tensors, entries, splits, strict=True)
            if entry.needs_cards
        ]
        description = pickle.dumps((list(map(tuple, entries)), parcel.skeleton, parcel.want_gradients))
        message = len(description).to_bytes(_LENGTH, "little") + description
        frame, rest = message[: self._frame_size].ljust(self._frame_size, b"\0"), message[self._frame_size :]
        self.is_torn = True
        works = self._to_host(frame, self._frame_tag) + self._to_host(rest, self._rest_tag)
        works += self._between_cards(dist.isend, pieces)  # last: it may block until the receiver is ready
        self._sent.append(_Transfer(works, pieces))
        self.count, self._longest, self.is_torn = self.count + 1, max(self._longest, len(message)), False

    def finish_sends(self, but: int = 0) -> None:
        while len(self._sent) > but:
            _wait(self._sent.popleft().works)

    def expect(self) -> None:
        """Start to receive the next parcel."""
        self._ask_for(self._per_step)
        if self.keeps_order:
            self._read_description()

    def take(self) -> Parcel:
        """The oldest parcel that was expected. On a card, it is the stream that waits for it."""
        if not self._arriving:
            self._read_description()
        (works, buffers), entries, parcel = self._arriving.popleft()
        _wait(works)
        pieces, tensors = iter(buffers), []
        for entry, split in zip(entries, self._splits([entry.dtype for entry in entries]), strict=True):
            if not entry.needs_cards:
                tensors.append(entry.host_tensor())
                continue
            tensor = join_slices(next(pieces), entry.shape, split if entry.shape.numel() else None)
            if entry.values is not None:
                keep_host_copy(tensor, entry.host_tensor())
            tensors.append(tensor.cpu() if entry.on_host else tensor)
        return parcel._replace(tensors=tensors)

    def send_up_to(self, count: int) -> None:
        """Empty parcels, for those that the other end still waits for."""
        while self.count < count:
            self._start_send(Parcel.of(None, "a step that raised"))

    def receive_up_to(self, count: int) -> None:
        self._ask_for(count)
        while self._frames:
            self._read_description()

    def drop_all(self) -> None:
        while self._arriving:
            _wait(self._arriving.popleft()[0].works)
        self.finish_sends()

    def _ask_for(self, count: int) -> None:
        while self.count < count:
            self._frames.append(self._from_host(self._frame_size, self._frame_tag))
            self.count += 1

    def _read_description(self) -> None:
        """Wait for the next one, and start to receive its tensors."""
        self.is_torn = True
        message = _bytes_of(self._frames.popleft())
        size = _LENGTH + int.from_bytes(message[:_LENGTH], "little")
        if size > len(message):
            message += _bytes_of(self._from_host(size - len(message), self._rest_tag))
        fields, skeleton, want_gradients = pickle.loads(message[_LENGTH:])
        entries = list(map(_Entry._make, fields))
        pieces = [
            torch.empty(slice_length(entry.shape.numel(), split), dtype=entry.dtype, device=self._device)
            for entry, split in zip(entries, self._splits([entry.dtype for entry in entries]), strict=True)
            if entry.needs_cards
        ]
        transfer = _Transfer(self._between_cards(dist.irecv, pieces), pieces)
        self._arriving.append((transfer, entries, Parcel([], skeleton, want_gradients)))
        self._longest, self.is_torn = max(self._longest, size), False

    def _splits(self, dtypes: Sequence[torch.dtype]) -> list[ProcessGroup | None]:
        if self._split is None:
            return [None] * len(dtypes)
        first = next((index for index, dtype in enumerate(dtypes) if dtype.is_floating_point), None)
        return [self._split if index == first else None for index in range(len(dtypes))]

    def _to_host(self, data: bytes, tag: int) -> list[Any]:
        if not data:
            return []
        return [
            self._hosts.send([torch.frombuffer(bytearray(data), dtype=torch.uint8)], self._peer_stage, tag)
        ]

    def _from_host(self, size: int, tag: int) -> _Transfer:
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        return _Transfer([self._hosts.recv([buffer], self._peer_stage, tag)], [buffer])

    def _between_cards(self, operation: Callable[..., Any], pieces: Sequence[Tensor]) -> list[Work]:
        flat = [_as_bytes(piece) for piece in pieces if len(piece)]  # NCCL knows only some dtypes
        batch = [dist.P2POp(operation, data, self.peer, self._cards, self._tensors_tag) for data in flat]
        return list(dist.batch_isend_irecv(batch)) if batch else []


class LocalLink:
    """Both ends of the way between two chunks of one stage."""

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self._parcels: collections.deque[Parcel] = collections.deque()

    def send(self, parcel: Parcel) -> None:
        # Copies, as another stage would get: its first layer may work in place.
        copies = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in parcel.tensors]
        for tensor, copy in zip(parcel.tensors, copies, strict=True):
            if not tensor.is_floating_point() and (known := host_copy_of(tensor)) is not None:
                keep_host_copy(copy, known)
        self._parcels.append(parcel._replace(tensors=copies))

    def expect(self) -> None:
        pass

    def take(self) -> Parcel:
        return self._parcels.popleft()

    def drop_all(self) -> None:
        self._parcels.clear()


class Links(dict[tuple[int, int], Link | LocalLink]):
    """This rank's, by the chunks that they lead from and to. All ranks must build it.

    `pipelines` has every pipeline's ranks by stage, and `splits` the `split` of outputs and of gradients.
    """

    def __init__(
        self,
        pipelines: Sequence[Sequence[int]],
        owners: Sequence[int],
        device: torch.device,
        splits: tuple[ProcessGroup | None, ProcessGroup | None],
    ) -> None:
        rank = dist.get_rank()
        own = next(ranks for ranks in pipelines if rank in ranks)
        self.hosts: ProcessGroup | None = None  # one rank of each stage
        if len(own) > 1:
            self.hosts, _ = dist.new_subgroups_by_enumeration(pipelines, COLLECTIVE_TIMEOUT, "gloo")
        ways = [way for pair in itertools.pairwise(range(len(owners))) for way in (pair, pair[::-1])]
        self._outgoing = {(source, target) for source, target in ways if own[owners[source]] == rank}
        # NCCL runs a group's transfers one by one, so each direction between two stages gets its own.
        cards = {
            stages: _connect([[ranks[stage] for stage in stages] for ranks in pipelines], device)
            for stages in sorted({(owners[source], owners[target]) for source, target in ways})
            if stages[0] != stages[1]
        }
        for number, (source, target) in enumerate(ways):
            sender, receiver = own[owners[source]], own[owners[target]]
            if sender == receiver == rank:
                self[source, target] = LocalLink(rank)
            elif rank in (sender, receiver):
                groups: Any = self.hosts, cards[owners[source], owners[target]]
                peer = receiver if rank == sender else sender
                self[source, target] = Link(peer, groups, number, device, splits[target < source])
        self.remote = {way: link for way, link in self.items() if isinstance(link, Link)}

    def on_any_stage(self, *flags: bool) -> list[bool]:
        """For each flag, whether any stage has it. The hosts wait for each other, but not for their cards."""
        return [
            count > 0 for count in small_sum(torch.tensor(flags, device="cpu").int(), self.hosts).tolist()
        ]

    def drop_all(self) -> None:
        """After a step that raised, whose parcels the next one would take for its own. All stages call it.

        NCCL cannot cancel a transfer, so each one that either end has begun is carried out.
        """
        if self.on_any_stage(any(link.is_torn for link in self.remote.values()))[0]:
            raise RuntimeError("an earlier step raised in the middle of a transfer: build a new engine")
        ends = gather_objects({way: link.count for way, link in self.remote.items()}, self.hosts)
        counts = {way: max(end.get(way, 0) for end in ends) for way in self.remote}
        for way, link in self.remote.items():
            if way in self._outgoing:
                link.send_up_to(counts[way])
        for way, link in self.remote.items():
            if way not in self._outgoing:
                link.receive_up_to(counts[way])
        for any_link in self.values():
            any_link.drop_all()


def _connect(pairs: Sequence[Sequence[int]], device: torch.device) -> ProcessGroup | None:
    """Groups from a sender to a receiver. NCCL connects at the first transfer, which blocks both hosts."""
    (group, _), rank = dist.new_subgroups_by_enumeration(pairs), dist.get_rank()
    for sender, receiver in pairs:
        if rank in (sender, receiver):
            operation, peer = (dist.isend, receiver) if rank == sender else (dist.irecv, sender)
            _wait(dist.batch_isend_irecv([dist.P2POp(operation, torch.zeros(1, device=device), peer, group)]))
    return group


def _as_bytes(flat: Tensor) -> Tensor:
    """The same memory, if it is plain."""
    plain = flat.resolve_conj().resolve_neg().contiguous()
    return plain.as_strided(plain.shape, (1,)).view(torch.uint8)  # a lone element may have any stride


def _copy_bytes(on_host: Tensor) -> bytes:
    plain = on_host.resolve_conj().resolve_neg().contiguous()
    if not plain.data_ptr():
        raise TypeError(f"a {type(plain).__name__} with no memory of its own cannot go to the next stage")
    return ctypes.string_at(plain.data_ptr(), plain.nbytes)


def _bytes_of(transfer: _Transfer) -> bytes:
    _wait(transfer.works)
    return _copy_bytes(transfer.buffers[0])


def _wait(works: Sequence[Work]) -> None:
    for work in works:
        work.wait()
