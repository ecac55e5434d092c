"""Records the chats of clients that send their whole history at each turn.

`recorder.py` has the flow. It finds in `tree.py` the turn that a request's `history.py` continues,
appends the new messages to that turn's session, and adds the answer to the tree and the file.
"""

from promptwire.server._recording.loading import load_trajectories
from promptwire.server._recording.recorder import DEFAULT_RECORD_MEMORY, Recorder
from promptwire.server._recording.trajectory import Trajectory

__all__ = ["DEFAULT_RECORD_MEMORY", "Recorder", "Trajectory", "load_trajectories"]
