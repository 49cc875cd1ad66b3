"""Any process: what the driver, the tasks and their children tell each other."""

from sparktf.runner._protocol._channel import Channel, Message, Server
from sparktf.runner._protocol._job import ChildSetup, Job, Options, Topology, accepted_keywords
from sparktf.runner._protocol._meeting import MeetingAddress, MeetingClient, MeetingFailed
from sparktf.runner._protocol._outcomes import Failure, FailureKind, Outcome, first_cause
from sparktf.runner._protocol._spark_state import (
    accumulator_values,
    add_to_accumulators,
    capture_spark_state,
    restore_spark_state,
    restored_broadcast,
)
from sparktf.runner._protocol._stored_result import StoredResult

__all__ = [
    "Channel",
    "ChildSetup",
    "Failure",
    "FailureKind",
    "Job",
    "MeetingAddress",
    "MeetingClient",
    "MeetingFailed",
    "Message",
    "Options",
    "Outcome",
    "Server",
    "StoredResult",
    "Topology",
    "accepted_keywords",
    "accumulator_values",
    "add_to_accumulators",
    "capture_spark_state",
    "first_cause",
    "restore_spark_state",
    "restored_broadcast",
]
