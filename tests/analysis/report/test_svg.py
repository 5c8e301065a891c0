import threading
from concurrent.futures import ThreadPoolExecutor

import matplotlib as mpl
import pytest

from megasweep.analysis.report.svg import drawn


@pytest.mark.slow
def test_threads_draw_at_once_and_leave_the_callers_settings_alone():
    before = mpl.rcParams.copy()
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def first(figure):
        first_began.set()
        second_began.wait(0.5)

    def second(figure):
        second_began.set()
        first_ended.wait()
        figure.suptitle("loss")

    with ThreadPoolExecutor() as pool:
        pool.submit(drawn, 1, first).add_done_callback(lambda _: first_ended.set())
        first_began.wait()
        assert ">loss</text>" in pool.submit(drawn, 1, second).result()
    assert [key for key in before if key != "backend" and before[key] != mpl.rcParams[key]] == []
