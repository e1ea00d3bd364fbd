"""Warns when no rank advances. A thread in each rank writes a heartbeat, and reads the others'."""

from __future__ import annotations

import os
import re
import threading
import time
import traceback
import weakref
from contextlib import suppress
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path

from ..compat.devices import world_size
from ..incidents import heartbeat
from ..incidents.findings import Finding
from ..incidents.folder import RunFolder
from ..incidents.heartbeat import Heartbeat, furthest_behind
from ..incidents.reporter import Reporter
from ..incidents.text import some
from ..parallel import collectives
from ..progress import OUTSIDE
from ..threads import collector_paused, current_frames
from .protocol import Monitor

CODE = "stall"
_POLLS, _LONGEST_POLL_SECONDS = 10, 10.0
_MOST_FRAMES, _MOST_NAMES = 40, 200
_COLLECTIVES = "distributed_c10d.py"
# Saving and compiling are slow by nature, and show no progress on the stack.
_SLOW_BY_NATURE = re.compile(r"torch/(serialization|_inductor/|_dynamo/convert_frame)|safetensors/")


class StallMonitor(Monitor):
    """It watches from when training begins in a run folder, until that folder is closed."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = weakref.ref(reporter)
        self._stop: Finalize | None = None

    def on_folder(self, folder: RunFolder | None) -> None:
        if self._stop is not None:
            self._stop()
        reporter = self._reporter()
        if folder is not None and reporter is not None and not reporter.policy.ignores(CODE):
            watch = _Watch(reporter, *folder.place[:2])
            # Unlike atexit, this also runs when a multiprocessing child ends.
            self._stop = Finalize(reporter, watch.stop, exitpriority=2)
            watch.start()


class _Watch(threading.Thread):
    def __init__(self, reporter: Reporter, run_dir: Path, rank: int) -> None:
        super().__init__(name="trainguard stall watch", daemon=True)
        self._reporter, self._run_dir, self._rank = weakref.ref(reporter), run_dir, rank
        self._policy, self._tracker = reporter.policy, reporter.tracker
        self._progress, self._log = reporter.progress, reporter.log
        self._stopping = threading.Event()
        self._job = f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"
        self._own: Heartbeat | None = None
        # The heartbeat of the last long wait, which is worth more than that of the exit after it.
        self._stuck: Heartbeat | None = None
        # How often this rank has been seen in another phase, or at work outside the guarded code.
        self._moves = 0
        # The other ranks that have been seen alive, each with the age of its heartbeat.
        self._peers: dict[int, tuple[Heartbeat, float]] = {}
        self._first_seen: dict[int, Heartbeat] = {}
        self._idle, self._told = 0.0, False

    def run(self) -> None:
        # Time is counted in polls, so that a job that was suspended raises no alarm when it wakes.
        waited = 0.0
        while not self._stopping.wait(waited):
            with self._log.survives(f"watch for stalls in {self._run_dir}"):
                self._poll(waited)
            waited = min(self._policy.limits.stall_seconds / _POLLS, _LONGEST_POLL_SECONDS)

    def stop(self) -> None:
        self._stopping.set()
        if self is not threading.current_thread():
            self.join(_LONGEST_POLL_SECONDS)
        with self._log.survives(f"watch for stalls in {self._run_dir}"):
            last = self._stuck or replace(self._look(), stack=[])
            if last.ranks == 1 and self._stuck is None:
                # No other rank needs to learn of this exit.
                heartbeat.remove(self._run_dir, self._rank)
            else:
                heartbeat.write(self._run_dir, replace(last, time=time.time(), exited=True))

    def _poll(self, waited: float) -> None:
        before = [(each.rank, each.progress) for each in self._ranks()]
        own = self._own = self._look()
        # Peers may be watched without a file of one's own, so a full disk does not end the watch.
        with self._log.survives(f"watch for stalls in {self._run_dir}"):
            heartbeat.write(self._run_dir, own)
        if own.ranks > 1:
            self._read_peers(own, waited)
        if before != [(each.rank, each.progress) for each in self._ranks()]:
            self._idle, self._told = 0.0, False
            self._stuck = self._stuck if self._stuck and self._stuck.step == own.step else None
            return
        self._idle += waited
        limit = self._policy.limits.stall_seconds
        if self._idle >= limit and not self._told:
            self._judge(own, limit)

    def _look(self) -> Heartbeat:
        thread, activity = self._progress.busiest()
        phase, names = activity or (OUTSIDE, list)
        stack, earlier = _stack_of(thread), self._own
        # Unguarded work, such as decoding, shows in a stack that is never the same twice.
        moved = phase == OUTSIDE and earlier is not None and stack[-_MOST_FRAMES:] != earlier.stack
        moved |= earlier is not None and phase != earlier.phase
        self._moves += moved or any(map(_SLOW_BY_NATURE.search, stack))
        return Heartbeat(
            self._rank,
            max(world_size(), earlier.ranks if earlier else 1),
            self._job,
            time.time(),
            self._tracker.step,
            phase,
            self._tracker.events + self._moves,
            collectives.issued_by_all() or (earlier.collectives if earlier else 0),
            list(names())[:_MOST_NAMES],
            stack[-_MOST_FRAMES:],
        )

    def _read_peers(self, own: Heartbeat, waited: float) -> None:
        for beat in heartbeat.read(self._run_dir):
            if beat.rank == own.rank or (beat.job, beat.ranks) != (own.job, own.ranks):
                continue
            # A file that never changes may have been left by an earlier run.
            if self._first_seen.setdefault(beat.rank, beat) != beat:
                last, still = self._peers.get(beat.rank, (None, 0.0))
                self._peers[beat.rank] = beat, still + waited if beat == last else 0.0

    def _ranks(self) -> list[Heartbeat]:
        beats = [beat for beat, _ in self._peers.values()] + ([self._own] if self._own else [])
        return sorted(beats, key=lambda beat: beat.rank)

    def _judge(self, own: Heartbeat, limit: float) -> None:
        ranks = self._ranks()
        silent = {rank for rank, (_, still) in self._peers.items() if still >= limit / 2}
        alive = [beat for beat in ranks if not beat.exited]
        # If all are outside after the same collectives, as when all save, nobody is waited for.
        # Ranks that wait in two different groups have the same count too, and their stacks tell.
        in_collective = any(_COLLECTIVES in frame for beat in alive for frame in beat.stack[-1:])
        is_waiting = (
            in_collective
            or any(beat.phase != OUTSIDE for beat in alive)
            or (max(beat.collectives for beat in alive) > min(beat.collectives for beat in ranks))
        )
        # Ranks that share the folder all see the same, and the lowest that can speaks for them.
        speaks = own.rank == min(beat.rank for beat in alive if beat.rank not in silent)
        reporter = self._reporter()
        if is_waiting:
            self._stuck = own
        if is_waiting and speaks and reporter is not None:
            self._told = True
            reporter.advise(_finding(ranks, silent, self._idle), own.step)


def _finding(ranks: list[Heartbeat], silent: set[int], seconds: float) -> Finding:
    gone = [beat for beat in ranks if beat.exited or beat.rank in silent]
    awaited, total = furthest_behind(gone or ranks), ranks[0].ranks
    state = f"is {awaited.describe()}"
    if gone:
        state = "has exited" if awaited.exited else "has stopped answering"
        state += f", and was last seen {awaited.describe()}"
    found = f"nothing has advanced for {seconds:.0f} s. "
    if total == 1:
        found += f"The loop {state}."
    elif len(ranks) == total:
        found += f"The others wait for rank {awaited.rank}, which {state}."
    else:
        found += (
            f"Rank {awaited.rank} {state}. Of {total} ranks, only {some(b.rank for b in ranks)} "
            "can be seen from this folder. Give trainguard report all folders to compare them."
        )
    callers = some(reversed(awaited.stack[:-1]), 8, "; ")
    details = {
        "rank": awaited.rank,
        "phase": awaited.phase,
        "candidates": awaited.names,
        "stack": awaited.stack,
    }
    return Finding(
        CODE, found + (f" Called from {callers}." if callers else ""), "logged", details=details
    )


def _stack_of(thread: int) -> list[str]:
    # Before Python 3.12, a collection can start while a frame object is being made. If a finalizer
    # then lets the other thread return from that frame, the interpreter reads freed memory.
    with collector_paused(), suppress(KeyError):
        # A variable for this thread's own frame would be a cycle that holds the callers' models.
        frames = traceback.walk_stack(current_frames()[thread])
        return [f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in frames][::-1]
    return []
