"""Each rank's host, card and network interface, worked out from what all ranks tell of themselves."""

import ipaddress
import itertools
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import psutil

from ds_attn.errors import UsageError

Value = TypeVar("Value")

LOOPBACK = "127.0.0.1"
# Whether ranks may run on one card: never, on a lone host that has no other, or always, on its first.
Sharing = Literal["never", "if_alone", "always"]


@dataclass(frozen=True)
class Member:
    """What a rank tells the others before any process group exists."""

    host: str
    address: str  # its own, on the route to the first rank
    local_rank: int | None = None  # the launcher's
    cards: Sequence[str] = ()  # the UUIDs of the GPUs that it sees
    current_card: int = 0  # not 0 if the program has called `set_device`


def address_towards(host: str) -> str:
    """This host's address on the route to another. Connecting a UDP socket sends nothing."""
    family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 if it has it
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def reachable_address(members: Sequence[Member], rank: int) -> str:
    """The address by which the other ranks reach this one, which must be the caller.

    Debian resolves a host's own name to 127.0.1.1. The first rank's host then finds itself on loopback,
    where no other host can follow, and takes the route to one of those instead.
    """
    remote = [member.address for member in members if not _is_loopback(member.address)]
    own = members[rank].address
    return address_towards(remote[0]) if remote and _is_loopback(own) else own


def interface_of(address: str) -> str | None:
    owners = (
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.address.partition("%")[0] == address for entry in entries)
    )
    return next(owners, None)


def choose_cards(members: Sequence[Member], sharing: Sharing) -> list[int]:
    """Each rank's device: its index among the cards that the rank sees, or without cards its local rank."""
    chosen = {}
    for ranks in _ranks_by_machine(members):
        here = [members[rank] for rank in ranks]
        own = [member.cards[member.current_card] for member in here if member.cards]
        program_chose = any(member.current_card for member in here) and len(set(own)) == len(own)
        for place, (rank, member) in enumerate(zip(ranks, here, strict=True)):
            local_rank = place if member.local_rank is None else member.local_rank
            if not member.cards:
                chosen[rank] = local_rank
            elif sharing == "always" or len(member.cards) == 1:
                chosen[rank] = 0
            elif program_chose:
                chosen[rank] = member.current_card
            else:
                # A launcher may show each rank a few of the cards. If it shows all, a clash is found below.
                chosen[rank] = local_rank % len(member.cards)
    return [chosen[rank] for rank in range(len(members))]


def shares_cards(members: Sequence[Member], chosen: Sequence[int], sharing: Sharing) -> bool:
    """Whether two ranks have one card. Raises if they may not."""
    for ranks in _ranks_by_machine(members):
        cards = {rank: members[rank].cards[chosen[rank]] for rank in ranks if members[rank].cards}
        for one, other in itertools.combinations(cards, 2):
            if cards[one] != cards[other]:
                continue
            count = len({card for rank in ranks for card in members[rank].cards})
            if sharing == "always" or (sharing == "if_alone" and count == 1 and len(ranks) == len(members)):
                return True
            host = members[one].host
            problem = (
                f"{len(ranks)} ranks were started on a host with {count} GPUs, {host}. Start fewer"
                if count < len(ranks)
                else f"Ranks {one} and {other} on {host} would both run on GPU {chosen[one]}. "
                "Give each its own LOCAL_RANK"
            )
            raise UsageError(problem + (", or pass --share-gpu" if sharing == "if_alone" else ""))
    return False


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    numbered = itertools.groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in numbered]
    words = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {words}"


def ranks_by_value(pairs: Iterable[tuple[int, Value]]) -> dict[Value, list[int]]:
    """From `(rank, value)` pairs, the ranks that have each value."""
    ranks: dict[Value, list[int]] = {}
    for rank, value in pairs:
        ranks.setdefault(value, []).append(rank)
    return ranks


def _ranks_by_machine(members: Sequence[Member]) -> Iterable[list[int]]:
    """By name and address, since cloned hosts and containers can have one name."""
    return ranks_by_value(enumerate((member.host, member.address) for member in members)).values()


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
