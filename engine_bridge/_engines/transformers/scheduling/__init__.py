"""Running concurrent requests in batches, on one worker thread."""

from promptwire.engine_bridge._engines.transformers.scheduling.worker import Worker

__all__ = ["Worker"]
