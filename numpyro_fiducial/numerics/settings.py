"""The numerical settings under which every public method runs. The caller's are left alone."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from threadpoolctl import ThreadpoolController

Method = TypeVar("Method", bound=Callable[..., Any])


class _SerialBlas:
    """One BLAS thread while any call is running: on small matrices more only fight with XLA's."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit.enter_context(self._controller.limit(limits=1))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.close()


_serial_blas = _SerialBlas()


def in_float64(method: Method) -> Method:
    """Run a method in float64, on this thread only."""

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), _serial_blas.held():
            return method(*args, **kwargs)

    return wrapped  # type: ignore[return-value]
