"""Looking at other threads does not hang the process."""

import subprocess
import sys

SCRIPT = """
import gc, threading
from trainguard.reach import of_other_threads

for threshold in range(-3, 30):
    gc.collect(0)
    gc.set_threshold(1000)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(max(1, gc.get_count()[0] + threshold))
    of_other_threads()
print(gc.isenabled())
"""


def test_a_collection_that_frees_a_thread_local_is_no_deadlock():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, timeout=120)
    assert result.stdout.split() == [b"True"], result.stderr
