"""Batch runs: read prompts from JSON Lines, write the results in order, resume after a crash."""

from promptwire.batch._api import RunOptions as RunOptions
from promptwire.batch._api import check_batch, run_batch, run_batch_async
from promptwire.batch._blocking import run_on_new_loop as run_on_new_loop
from promptwire.batch._identity import CAPACITY_OPTIONS as CAPACITY_OPTIONS
from promptwire.batch._records import BatchSummary, LineError
from promptwire.batch._runner import DEFAULT_CONCURRENCY as DEFAULT_CONCURRENCY
from promptwire.batch._runner import Job as Job
from promptwire.batch._runner import run as run
from promptwire.batch._worker import BridgeWorker as BridgeWorker

__all__ = ["BatchSummary", "LineError", "check_batch", "run_batch", "run_batch_async"]
