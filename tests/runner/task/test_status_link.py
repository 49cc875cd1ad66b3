import contextlib
import time

from sparktf._context import Phase, Role
from sparktf.runner._task._stalls import Status
from sparktf.runner._task._status_link import StatusClient, StatusServer


def test_a_wait_counts_against_a_rank_only_from_its_return():
    """Rank 0 waits long for rank 1, which then does its part and returns first."""
    server = StatusServer("127.0.0.1", b"secret", [Role.WORKER] * 2, stall_timeout=2)
    waits, returns = (StatusClient(("127.0.0.1", server.port), b"secret", n, 60) for n in (0, 1))
    returned = time.monotonic()
    with contextlib.closing(server), contextlib.closing(waits), contextlib.closing(returns):
        reply = {}
        while "cause" not in reply:
            returns.report(Status(phase=Phase.DONE), None)
            reply = waits.report(Status(phase=Phase.TRAINING, waiting=True, idle=99), None)
            time.sleep(0.05)
        assert time.monotonic() - returned >= 2
    assert reply["cause"]["rank"] == 1 and "returned from train_fn" in reply["cause"]["message"]
