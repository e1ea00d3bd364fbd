"""Where each rank of the latest job was last seen, from the heartbeats in its folders."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from ...incidents import heartbeat
from ...incidents.heartbeat import Heartbeat, furthest_behind


class Stops:
    def __init__(self, run_dirs: Sequence[Path]) -> None:
        beats = sorted((b for each in run_dirs for b in heartbeat.read(each)), key=lambda b: b.time)
        # An earlier job may have had more ranks, and its files for those are still there.
        latest = {b.rank: b for b in beats if (b.job, b.ranks) == (beats[-1].job, beats[-1].ranks)}
        self.beats = [latest[rank] for rank in sorted(latest)]
        ended_well = all(beat.exited and not beat.stack for beat in self.beats)
        self.are_telling = bool(beats) and (len(run_dirs) > 1 or not ended_well)
        places = {(beat.collectives, beat.step, beat.phase) for beat in self.beats}
        self._is_judged = not ended_well and len(places) > 1

    @property
    def rows(self) -> list[tuple[int, str, str]]:
        return [(beat.rank, _state(beat), beat.describe()) for beat in self.beats]

    @property
    def verdict(self) -> str:
        missing = self.beats[0].ranks - len(self.beats)
        parts = (
            [f"Rank {furthest_behind(self.beats).rank} was furthest behind."]
            if self._is_judged
            else []
        )
        return " ".join(parts + [f"{missing} more left nothing in these folders."] * (missing > 0))


def _state(beat: Heartbeat) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(beat.time))
    return f"exited at {when}" if beat.exited else f"running or killed, last heard at {when}"
