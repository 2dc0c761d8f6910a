import signal
import subprocess
import time

import psutil

from baton.processes import kill_stopped


def test_only_a_process_that_stays_stopped_is_killed():
    def look_after(number):
        sleeper.send_signal(number)
        while (psutil.Process(sleeper.pid).status() == psutil.STATUS_STOPPED) != (number == signal.SIGSTOP):
            time.sleep(0.01)
        return kill_stopped(("sleep",), looks, most=2)

    looks = {}
    with subprocess.Popen(["sleep", "60"]) as sleeper:
        for number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGSTOP):
            looks = look_after(number)
        assert sleeper.poll() is None
        look_after(signal.SIGSTOP)
        assert sleeper.wait(30) == -signal.SIGKILL
