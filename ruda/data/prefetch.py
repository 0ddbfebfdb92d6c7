"""Work done ahead in threads, with the results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def prefetched(
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int, ahead: int
) -> Generator[Result, None, None]:
    """`map(function, jobs)`, up to `ahead` jobs early. An error is raised in its job's turn."""
    if not workers:
        yield from (function(job) for job in jobs)
        return
    pool = ThreadPoolExecutor(workers, "ruda-loader")
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(function, job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # Without waiting: a slow read must not hold up an error or Ctrl-C.
        pool.shutdown(wait=False, cancel_futures=True)
