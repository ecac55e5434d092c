"""Running concurrent requests in batches, on one worker thread."""

from promptwire.engine_bridge._engines.transformers.scheduling.batch import can_batch
from promptwire.engine_bridge._engines.transformers.scheduling.mailbox import Inbox
from promptwire.engine_bridge._engines.transformers.scheduling.worker import Worker

__all__ = ["Inbox", "Worker", "can_batch"]
