"""A worker tells its task where it is, from another thread than the one that trains."""

from tests.programs import ROOT, run

# Each collection on the reporting thread lets the main one run on, as a finalizer that waits would.
PROGRAM = """
import gc, os, random, socket, threading, time
from sparktf.runner._child._main import TaskConnection

ours, theirs = socket.socketpair()
task, beats = TaskConnection(theirs.detach()), []
task.send = beats.append

def wait(phase, info):
    if threading.current_thread() is not threading.main_thread():
        time.sleep(0.0002)

def descend(depth):
    return random.choice([descend, descend_with_more])(depth - 1) if depth else time.sleep(0)

def descend_with_more(depth, first=1, second=(2,), third="3"):
    return descend(depth)

def report():
    for _ in range(500):
        time.sleep(0.001)
        task.report()

random.seed(0)
gc.set_threshold(20)
gc.callbacks.append(wait)
thread = threading.Thread(target=report)
thread.start()
while thread.is_alive():
    descend(random.randrange(100))
names = {frame[2] for beat in beats for frame in beat.frames}
collects = any(gc.isenabled() or time.sleep(0.01) for _ in range(10))
print(len(beats) >= 500, "descend" in names, collects, flush=True)
os._exit(0)
"""


def test_a_stack_that_moves_is_read_while_garbage_is_collected(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert run(tmp_path / "program.py", cwd=ROOT, timeout=50) == "True True True\n"
