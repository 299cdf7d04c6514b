"""`replay`: plays a recorded Run against today's Agent, and says what would now be different.

Two states are folded side by side: the recorded Run's, and that of a *rerun* under today's Agent.
The rerun is moved by the engine's own `decide` and performers, but has no driver and no store. What
once came from outside is taken from the recording instead: replies, results, commands, crashes and
the time. So it needs no clock, and each race comes out as it did.

| File             | Its job                                                          |
|------------------|------------------------------------------------------------------|
| `rerun.py`       | today's Run, whose activities are performed only when told to    |
| `opening.py`     | its first events                                                 |
| `filters.py`     | puts recorded text to today's `on_input` and `on_result`         |
| `outcomes.py`    | checks that a call's recorded outcome could still happen         |
| `lockstep.py`    | moves it through the recording, commit by commit                 |
| `live.py`        | lets the real model move it instead                              |
| `script.py`      | for that, what each recorded call was given                      |
| `actions.py`     | what a Run does that is worth comparing                          |
| `comparison.py`  | pairs the actions of the two Runs                                |
| `requests.py`    | finds the differences between two model requests                 |
| `differences.py` | `Difference`, and cutting two texts down to where they differ    |
"""

import os
from pathlib import Path
from typing import Any

import anyio.to_thread

from purra.core.journal.errors import reporting_faults
from purra.core.machine import export_format
from purra.core.machine.fold import fold
from purra.core.machine.recording import Recording, history_at_start
from purra.core.machine.state import History, Tree
from purra.core.values.checks import check_type
from purra.core.values.errors import PurraError, invalid
from purra.engine import recordings
from purra.run import Run
from purra.runner import Runner
from purra.testing.playback.comparison import Comparison, Diverged, not_replayable
from purra.testing.playback.differences import Difference
from purra.testing.playback.live import LivePlayer
from purra.testing.playback.lockstep import LockstepPlayer
from purra.testing.playback.rerun import Rerun

__all__ = ["Difference", "replay"]


async def replay(
    agent: Runner[Any], source: Run[Any] | str | os.PathLike[str], *, live: bool = False
) -> list[Difference]:
    """Replay a recorded Run against your current code, and return the differences.

    Use it as a regression test: the list is empty if the Agent or Workflow still sends the same
    requests and does the same things. `source` is a Run, or the path of a file from `ar runs
    export`. No tool or provider is called and nothing is stored, but reviews and most hooks run.

    With `live=True` the real model answers, and the requests are not compared. Raises
    `invalid_export` for a bad file, and `not_replayable` for a Run that cannot be replayed.
    """
    check_type("agent", agent, Runner, "an Agent or a Workflow")
    check_type("source", source, Run | str | os.PathLike, "a Run, or the path of an export")
    check_type("live", live, bool, "True or False")
    if not isinstance(source, Run):
        return await _replay_file(agent, Path(source), live)
    if source.id != source._root.id:
        raise invalid(f"Run {source.id} is a sub-agent's. Replay Run {source._root.id} instead.")
    return await _replay(agent, await recordings.load(source._root.repository, source.id), live)


async def _replay_file(agent: Runner[Any], path: Path, live: bool) -> list[Difference]:
    try:
        data = await anyio.to_thread.run_sync(path.read_bytes)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise export_format.unusable(str(path), f"it cannot be read ({cause})") from None
    try:
        return await _replay(agent, export_format.decode(data, str(path)), live)
    except PurraError as error:
        if error.code != "store_damaged":
            raise
        raise export_format.damaged(str(path), error) from None


async def _replay(agent: Runner[Any], recording: Recording, live: bool) -> list[Difference]:
    fold(whole := Tree(recording.run_id), recording.segments)
    _check_can_replay(agent, whole)
    with reporting_faults(whole.id):
        history = History(history_at_start(recording), replace_copy=True)
        comparison = Comparison(recording)
        rerun = Rerun(agent._runtime, Tree(whole.id, history), comparison)
        player = (LivePlayer if live else LockstepPlayer)(recording, rerun, comparison)
        try:
            await player.play()
        except Diverged as diverged:
            return [*comparison.differences, diverged.difference]
        finally:
            with anyio.CancelScope(shield=True):
                await rerun.aclose()
    return comparison.differences


def _check_can_replay(agent: Runner[Any], tree: Tree) -> None:
    if tree.undoing:
        raise not_replayable(tree.id, f"it is an undo. Replay Run {tree.undoing.target} instead")
    if tree.root.agent.is_workflow != agent._runtime.spec.is_workflow:
        was, now = tree.root.agent, agent._runtime.spec
        raise not_replayable(tree.id, f"its {was.kind} {was.name!r} is no {now.kind}")
    if not (tree.model_attempts or tree.step_count or tree.status in ("completed", "failed")):
        raise not_replayable(tree.id, "it has done nothing to compare. Replay one that has")
