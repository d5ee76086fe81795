"""Ends the job when a rank stops or is cut off, and says which, and what the others were doing.

A thread of each rank exchanges a line a second with one of rank 0, on sockets of their own: a process
group cannot tell a slow peer from a stopped one, and NCCL takes minutes to miss a dead one.
"""

import atexit
import contextlib
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ds_attn.cluster import activity
from ds_attn.cluster.hosts import name_ranks, ranks_by_value
from ds_attn.errors import UsageError

TIMEOUT_VARIABLE = "DS_ATTN_TIMEOUT"
_DEFAULT_TIMEOUT = 300.0
_TIMEOUT_AFTER_SIGNAL = 15.0  # launchers kill the ranks 30 s after they pass a signal on
_TIMEOUTS_TO_STALL = 6
_TICKS_TO_SUSPECT = 5  # of silence, after which a report names the rank
_SECONDS_TO_FAIL = 1.0  # for a rank with an error of its own to report that, and not its peer's death


def read_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if float(text) >= 1:
            return float(text)
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds, 1 or more, not {text!r}")


@dataclass
class _Status:
    doing: str = "starting"
    stuck: float = 0  # seconds without progress
    is_patient: bool = False  # in a wait that has no timeout of its own
    is_signalled: bool = False


class _Peer:
    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        self.link, self.status = link, _Status()
        self.silence = 0.0
        self.is_connected = True
        self.has_died = False
        self._unread = b""

    def send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # what has become of the peer shows in what it sends, or does not
            self.link.send(json.dumps(message).encode() + b"\n")

    def receive(self) -> Iterator[dict[str, Any]]:
        try:
            data = self.link.recv(1 << 16)
        except ConnectionError:
            data = b""
        except OSError as error:
            self.is_connected = isinstance(error, BlockingIOError)  # if not, the network has given up
            return
        self.silence, self.is_connected, self.has_died = 0.0, bool(data), not data
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError):  # a full buffer has cut it short
                yield json.loads(line)


class Watch:
    """`links` lead from rank 0 to every other rank, and from those to rank 0. Without any it is idle."""

    def __init__(
        self, rank: int, hosts: Sequence[str], links: dict[int, socket.socket], abort: Callable[[], object]
    ) -> None:
        self._rank, self._hosts, self._abort = rank, hosts, abort
        self._peers = {peer: _Peer(link) for peer, link in links.items()}
        self._timeout = read_timeout()
        self._tick = min(self._timeout / 10, 1.0)
        self._status = _Status()
        self._needs_everyone = self._has_warned = False
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        if links:
            threading.Thread(target=self._run, name="ds_attn watch", daemon=True).start()
            atexit.register(self.leave)
            os.register_at_fork(after_in_child=self._close)  # or a data loader would keep the links open

    def leave(self) -> None:
        """Tells the others that this rank's silence from now on is no fault."""
        self._send({"left": True})
        self._peers = {}

    @property
    def signal_descriptor(self) -> int:
        """For `signal.set_wakeup_fd`. Python's handlers do not run while the main thread waits for a rank."""
        return self._signal_writer.fileno()

    @contextlib.contextmanager
    def needing_everyone(self) -> Iterator[None]:
        """Within the block no rank may exit, so one that does ends the job at once."""
        self._needs_everyone = True
        try:
            yield
        finally:
            self._needs_everyone = False

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """Around a wait with no timeout. If no rank makes progress for long, the job ends."""
        before, self._status.is_patient = self._status.is_patient, True
        try:
            yield
        finally:
            self._status.is_patient = before

    def suspects(self) -> str | None:
        """The ranks that may be behind a failed collective, as a sentence."""
        time.sleep(self._tick if self._peers else 0)  # for their sockets to close
        peers = dict(self._peers)
        dead = [rank for rank, peer in peers.items() if peer.has_died]
        silent = [rank for rank, peer in peers.items() if peer.silence > _TICKS_TO_SUSPECT * self._tick]
        if dead or silent:
            return f"{self._name(dead or silent)} had {'died' if dead else 'gone silent'} before this error"
        return None

    def _run(self) -> None:
        try:
            self._watch()
        finally:
            self.leave()  # a fault of this thread must not look like the rank's death

    def _watch(self) -> None:
        # Time is counted in ticks, so that a job that was suspended as a whole wakes up unharmed.
        mark = None
        while self._peers:
            self._status.doing = activity.describe()
            before, mark = mark, activity.progress_mark()
            self._status.stuck = self._status.stuck + self._tick if mark == before else 0
            self._send({"status": vars(self._status)})
            for peer in self._peers.values():
                peer.silence += self._tick
            self._listen(until=time.monotonic() + self._tick)
            self._judge_silence()
            if self._rank == 0 and self._judge_progress():
                mark = activity.progress_mark()  # writing the warning is no progress

    def _listen(self, until: float) -> None:
        while (seconds := until - time.monotonic()) > 0:
            ranks = {peer.link.fileno(): rank for rank, peer in self._peers.items() if peer.is_connected}
            poller = select.poll()
            for descriptor in (*ranks, self._signals.fileno()):
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll(seconds * 1000):
                if descriptor in ranks:
                    self._hear(ranks[descriptor])
                elif {signal.SIGTERM, signal.SIGINT} & set(self._signals.recv(64)):
                    self._status.is_signalled = True

    def _hear(self, rank: int) -> None:
        peer = self._peers.get(rank)
        for message in peer.receive() if peer else ():
            if "end" in message:
                self._end(message["end"])
            elif "left" in message:
                self._peers = {other: kept for other, kept in self._peers.items() if other != rank}
            elif peer:
                peer.status = _Status(**message["status"])
                self._status.is_signalled |= peer.status.is_signalled

    def _judge_silence(self) -> None:
        peers = self._peers
        timeout = min(self._timeout, _TIMEOUT_AFTER_SIGNAL) if self._status.is_signalled else self._timeout
        dead = {rank: peer.silence for rank, peer in peers.items() if peer.has_died}
        if self._needs_everyone and max(dead.values(), default=0) >= _SECONDS_TO_FAIL:
            self._end(f"{self._name(list(dead))} died")
        if long_dead := [rank for rank, silence in dead.items() if silence > timeout]:
            # A program may end some ranks with `os._exit`, and go on with the rest.
            self._say(f"warning: {self._name(long_dead)} died or was killed {timeout:g} s ago")
            self._peers = {rank: peer for rank, peer in peers.items() if rank not in long_dead}
        silences = {rank: peer.silence for rank, peer in peers.items() if rank not in dead}
        if max(silences.values(), default=0) > timeout:
            # The ranks behind one cut link fall silent within a tick or two of each other.
            silent = [rank for rank, silence in silences.items() if silence > timeout / 2]
            self._end(
                f"{self._name(silent)} went silent {timeout:g} s ago, stopped or cut off "
                f"({TIMEOUT_VARIABLE} sets that time)"
            )

    def _judge_progress(self) -> bool:
        """Returns whether it has printed a warning."""
        peers = [peer for peer in self._peers.values() if not peer.has_died]
        statuses = [self._status, *(peer.status for peer in peers)]
        stuck = min(status.stuck for status in statuses)
        # A user's program may sleep or sit in a debugger, unless other ranks wait for it without a timeout.
        may_end = self._needs_everyone or any(status.is_patient for status in statuses)
        if may_end and stuck > _TIMEOUTS_TO_STALL * self._timeout:
            self._end(
                f"no rank has made progress for {stuck:.0f} s ({_TIMEOUTS_TO_STALL} × {TIMEOUT_VARIABLE})"
            )
        warns = stuck > self._timeout and not self._has_warned
        self._has_warned = stuck > self._timeout
        if warns:
            self._say(f"warning: no rank has made progress for {stuck:.0f} s")
        return warns

    def _end(self, cause: str) -> None:
        self._say(f"error: {cause}, so the job ends")
        self._send({"end": cause})
        self._abort()

    def _say(self, headline: str) -> None:
        """Adds what each rank is doing, as far as this one knows."""
        doing = {self._rank: self._status.doing}
        for rank, peer in self._peers.items():
            is_lost = peer.has_died or peer.silence > _TICKS_TO_SUSPECT * self._tick
            doing[rank] = "last heard " * is_lost + peer.status.doing
        groups = ranks_by_value(sorted(doing.items()))
        text = f"{headline}\n" + "".join(f"  {self._name(ranks)}: {what}\n" for what, ranks in groups.items())
        with contextlib.suppress(OSError):
            os.write(2, text.encode())  # not through `sys.stderr`, whose lock a stuck thread may hold

    def _name(self, ranks: Sequence[int]) -> str:
        by_host = ranks_by_value((rank, self._hosts[rank]) for rank in sorted(ranks))
        return " and ".join(f"{name_ranks(there)} on {host}" for host, there in by_host.items())

    def _send(self, message: dict[str, Any]) -> None:
        for peer in self._peers.values():
            peer.send(message)

    def _close(self) -> None:
        for peer in self._peers.values():
            peer.link.close()
        self._peers = {}
