"""The sizes up to which a call takes the fast path."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FastPathCosts:
    """These numbers change a call's time, and never a bit of its result.

    They were chosen on 2 AMD Zen 3 cores. There the general path adds 0.1 to 0.5 ms to a call of a
    few milliseconds, which is why the fast path serves those too.
    """

    is_enabled: bool = True
    """Whether any call takes the fast path. Tests turn it off to reach the engine with few rows."""

    min_working_memory_mib: float = 64
    """A call with less ``working_memory`` takes the general path, which counts its scratch.

    It is no measurement, but a value beside which ``max_scratch_bytes`` is small.
    """

    max_scratch_bytes: int = 4 * 2**20
    """The most scratch for the packed rows of a threaded matrix, or for a backward pass.

    It is no measurement, but a quarter of the margin that any ``working_memory`` is allowed.
    """

    max_list_rows: int = 64
    """The longest list that is converted on the chance that the fast path can take it.

    If it cannot, the general path converts the list again. It is an estimate.
    """

    max_tiny_pairs: int = 200
    """A matrix of up to so many pairs goes to the pair loop, without a choice among the loops.

    It is an estimate. The smallest rows of the benchmark group ``sweep`` depend on it.
    """

    max_threaded_ns: float = 8_000_000
    """The longest matrix job, after which the engine's finer blocks balance the threads better.

    It is an estimate. The benchmark groups ``sweep`` and ``training`` depend on it.
    """

    min_prepared_row_pairs: int = 100
    """The fewest pairs for each row of a threaded job whose rows one thread has to prepare first.

    It is an estimate. The tall and the Fortran-ordered rows of ``sweep`` depend on it.
    """

    min_thread_items: int = 8
    """The fewest batch items for each thread, at which whole items share the work evenly.

    It is an estimate. The batched rows of ``sweep`` depend on it.
    """

    max_listed_neighbors: int = 10_000
    """The most neighbours, over all queries, of a search without an index.

    The engine lists more of them faster, on several threads. It is an estimate.
    """

    max_two_gradients_ns: float = 2_000_000
    """The longest backward pass of two inputs, whose two gradients each take a thread.

    It is an estimate, at four times ``blocks.min_threaded_ns``. The benchmark group ``training``
    depends on it.
    """
