"""Runs a computation a slice at a time, though it is no generator."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor


class _Abandoned(BaseException):
    """Unwinds the computation. No `except Exception` in it can catch this."""


class SlicedComputation:
    """It has a thread, which runs only while the caller waits for it, since the CPU kernels serve one caller at a time.

    So a computation that hangs also hangs its caller, and one that fails raises its error there.
    """

    def __init__(self, compute: Callable[[Callable[[], None]], Tensor]) -> None:
        """`compute` is given a function to call wherever it may be paused. It must hold no shared buffer there."""
        self._is_slice_over: Callable[[], bool] = lambda: True
        self._is_abandoned = False
        self._outcome: Tensor | BaseException | None = None
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)
        self._thread = threading.Thread(
            target=self._work, args=(compute, torch.get_num_threads()), name="vision tower", daemon=True
        )
        self._thread.start()

    def run_until(self, is_slice_over: Callable[[], bool]) -> Tensor | None:
        """Gives the result, if this slice was the last."""
        self._is_slice_over = is_slice_over
        self._resumed.release()
        self._paused.acquire()
        if self._outcome is not None:
            self._thread.join()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def abandon(self) -> None:
        self._is_abandoned = True
        self._resumed.release()
        self._thread.join()

    def _work(self, compute: Callable[[Callable[[], None]], Tensor], threads: int) -> None:
        try:
            self._wait_for_turn()
            # Both are settings of a thread, and the rounding of torch's operations may depend on the first.
            torch.set_num_threads(threads)
            with torch.inference_mode():
                self._outcome = compute(self._pause_if_due)
        except _Abandoned:
            pass
        except BaseException as error:
            self._outcome = error
        finally:
            self._paused.release()

    def _pause_if_due(self) -> None:
        if self._is_slice_over():
            self._paused.release()
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self._resumed.acquire()
        if self._is_abandoned:
            raise _Abandoned
