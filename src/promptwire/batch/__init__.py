"""Batch runs: JSON Lines in, results in input order out, resumable after any crash."""

from promptwire.batch._api import check_batch, run_batch, run_batch_async
from promptwire.batch._records import BatchSummary, LineError

__all__ = ["BatchSummary", "LineError", "check_batch", "run_batch", "run_batch_async"]
