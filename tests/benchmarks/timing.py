"""Time functions in turns, so that a busy machine slows them all alike."""

import statistics
import time


def seconds(*functions, rounds=3):
    """The median time of each function, over rounds that take turns. None gives None."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            if function is None or (own and min(own) > 1):  # long runs vary little
                continue
            time.sleep(0.15)  # until the last library's threads stop spinning
            start = time.perf_counter()
            function()
            warm_up = time.perf_counter() - start
            while time.perf_counter() < start + 0.02:
                function()
            deadline = time.perf_counter() + (0.05 if warm_up < 1 else 0)
            while True:
                start = time.perf_counter()
                function()
                own.append((end := time.perf_counter()) - start)
                if end > deadline:
                    break
    return [statistics.median(own) if own else None for own in times]
