"""Join the job under any launcher, and end the whole job when one rank fails."""

import contextlib
import dataclasses
import logging
import os
import signal
import socket
import sys
import threading
import weakref
from dataclasses import dataclass
from types import TracebackType
from typing import NoReturn

import torch
import torch.distributed as dist

from ds_attn._deepspeed import communication
from ds_attn.cluster import hosts
from ds_attn.cluster.hosts import LOOPBACK, Member, Sharing
from ds_attn.cluster.launchers import Launch
from ds_attn.cluster.meeting import DEFAULT_PORT, Meeting
from ds_attn.cluster.watch import Watch, read_timeout
from ds_attn.errors import UsageError

logger = logging.getLogger("ds_attn")

_SECONDS_TO_EXIT = 15
_BACKENDS_WITHOUT_STORE = ("mpi", "fake")


@dataclass(frozen=True)
class Seat:
    """Where a rank runs."""

    host: str
    card: str | None  # the GPU's UUID
    interface: str | None


@dataclass(frozen=True)
class Joined:
    seats: list[Seat]  # by rank
    shares_cards: bool
    watch: Watch


_joined: weakref.WeakKeyDictionary[object, Joined] = weakref.WeakKeyDictionary()  # by the default group


def init_distributed(port: int = DEFAULT_PORT, *, required: bool | None = None) -> None:
    """Start torch.distributed and DeepSpeed's layer over it. A second call does nothing.

    The ranks come from `deepspeed`, `torchrun`, `mpirun` or `srun`; without a launcher there is one rank.
    """
    if required is False and not dist.is_initialized():
        raise RuntimeError("torch.distributed has not been started, and dist_init_required is False")
    join_job(port)


def join_job(port: int = DEFAULT_PORT, sharing: Sharing = "never") -> Joined:
    """`init_distributed`, with what it has found out. All ranks must make the first call."""
    if not (dist.is_initialized() and dist.group.WORLD in _joined):
        read_timeout()  # a bad value is refused before anyone waits
        for earlier in _joined.values():
            earlier.watch.leave()
        joined = _join(port, sharing)
        _joined[dist.group.WORLD] = joined
        if dist.get_world_size() > 1 and not isinstance(sys.excepthook, _EndJobOnException):
            sys.excepthook = _EndJobOnException(joined.watch)
    communication.start(port)
    return _joined[dist.group.WORLD]


def abort_job(status: int = 1) -> NoReturn:
    """End this rank at once, so that the launcher ends the others. `sys.exit` can wait for them for ever."""
    threading.Timer(_SECONDS_TO_EXIT, os._exit, [status]).start()  # a stuck thread may hold a stream's lock
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if _under_mpi():
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(status)
    os._exit(status)


def _join(port: int, sharing: Sharing) -> Joined:
    is_ours = not dist.is_initialized()  # if not, the program has started the default group
    timeout = communication.COLLECTIVE_TIMEOUT
    meeting = Meeting.open(port, timeout) if is_ours else _meeting_of_default_group()
    own = _introduce(meeting)
    members = [Member(**fields) for fields in meeting.share("member", dataclasses.asdict(own))]

    cards = hosts.choose_cards(members, sharing)
    # With a group of its own, or NCCL_HOSTID, a program has its own way to share a card.
    shares = is_ours and "NCCL_HOSTID" not in os.environ and hosts.shares_cards(members, cards, sharing)
    if shares:  # NCCL refuses two ranks of one host on one GPU, so each poses as a host, and they use sockets
        os.environ.update(NCCL_HOSTID=f"ds-attn-rank-{meeting.rank}", NCCL_IB_DISABLE="1")
    card = cards[meeting.rank]
    communication.use_device(card)

    address = hosts.reachable_address(members, meeting.rank)
    if interface := hosts.interface_of(address):
        # gloo would take whatever the host's own name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    seat = own.host, own.cards[card] if own.cards else None, os.environ.get("GLOO_SOCKET_IFNAME")
    seats = [Seat(*fields) for fields in meeting.share("seat", seat)]
    watch = Watch(meeting.rank, [seat.host for seat in seats], _links(meeting, address), abort_job)
    if is_ours:
        dist.init_process_group(
            communication.backend_name(),
            store=dist.PrefixStore("default_pg", meeting.store),
            rank=meeting.rank,
            world_size=meeting.size,
            timeout=timeout,
            # As in DeepSpeed: if a lone rank's group had a device, later groups would fail to split from it.
            device_id=torch.device("cuda", card) if own.cards and meeting.size > 1 else None,
        )
    return Joined(seats, shares, watch)


def _meeting_of_default_group() -> Meeting:
    if dist.get_backend() in _BACKENDS_WITHOUT_STORE:
        return Meeting(dist.HashStore(), 0, 1)
    assert dist.group.WORLD is not None
    return Meeting(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size())


def _introduce(meeting: Meeting) -> Member:
    host = socket.gethostname()
    names = meeting.share("host", host)
    master = os.environ.get("MASTER_ADDR") or (LOOPBACK if len(set(names)) == 1 else names[0])
    try:
        address = hosts.address_towards(master) if meeting.size > 1 else LOOPBACK
    except OSError:  # only where the program has joined the ranks in a way of its own
        address = LOOPBACK
    return Member(host, address, Launch.read().local_rank, *communication.visible_cards())


def _links(meeting: Meeting, address: str) -> dict[int, socket.socket]:
    try:
        return meeting.link_to_first_rank(address) if meeting.size > 1 else {}
    except OSError as error:
        if meeting.rank == 0:
            logger.warning("A rank that stops will be missed only when a collective times out: %s", error)
        return {}


class _EndJobOnException:
    def __init__(self, watch: Watch) -> None:
        self.show = sys.excepthook
        self.rank, self.watch = dist.get_rank(), watch

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self.show(kind, error, trace)
        print(f"ds_attn: rank {self.rank} failed, so the job ends: {kind.__name__}: {error}", file=sys.stderr)
        if not isinstance(error, UsageError) and (suspects := self.watch.suspects()):
            print(f"ds_attn: {suspects}", file=sys.stderr)
        if _under_mpi():  # MPI's own shutdown waits for the other ranks, which wait for this one
            abort_job()
        # Exit handlers may run, but not for ever: NCCL's teardown can wait for a peer.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS_TO_EXIT)


def _under_mpi() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
