"""Training data: examples from chats and from sessions, and batches of them."""

from promptwire.preprocess._training.collation import collate
from promptwire.preprocess._training.example import TrainingExample
from promptwire.preprocess._training.from_chat import TrainOn, chat_example, finished_chat
from promptwire.preprocess._training.from_session import context_example

__all__ = [
    "TrainOn",
    "TrainingExample",
    "chat_example",
    "collate",
    "context_example",
    "finished_chat",
]
