"""Child process: `BarrierTaskContext.get()` for a run whose Spark tasks are ordinary ones."""

from __future__ import annotations

import functools

from pyspark import BarrierTaskContext, BarrierTaskInfo, TaskContext

from sparktf import _context
from sparktf.runner._protocol import ChildSetup, MeetingClient


class _MeetingContext(BarrierTaskContext):
    setup: ChildSetup

    @functools.cached_property
    def _client(self) -> MeetingClient:
        assert self.setup.job.meeting is not None
        return MeetingClient(self.setup.job.meeting, self.setup.rank)

    def barrier(self) -> None:
        self.allGather()

    def allGather(self, message: str = "") -> list[str]:
        if not isinstance(message, str):
            raise TypeError(f"allGather takes a string, not {type(message).__name__}.")
        _context.activity.waiting = True
        try:
            return self._client.gather(message)
        finally:
            _context.activity.waiting = False

    def getTaskInfos(self) -> list[BarrierTaskInfo]:
        return [BarrierTaskInfo(address) for address in self.setup.addresses]


def answer_through_meeting(setup: ChildSetup) -> None:
    context = object.__new__(_MeetingContext)  # the class itself would give the task's own context
    vars(context).update(vars(TaskContext.get()), setup=setup)
    BarrierTaskContext._setTaskContext(context)
    TaskContext._setTaskContext(context)
