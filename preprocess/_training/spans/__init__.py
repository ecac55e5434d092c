"""Finds the tokens of each message of a chat, for a template that has no markers.

1. `anchors.py` renders the chat again with marks around each message that is not the assistant's.
   That proves where their text is, so what is left between them holds the replies.
2. `frames.py` finds out what the template writes around a reply, and `replies.py` cuts that off.
3. `tokens.py` turns offsets in the text into positions in the ids.

The chat is rendered twice, however many turns it has. `chat.py` shows these steps. A session
knows its sampled ids, so `session.py` needs none of them.
"""

from promptwire.preprocess._training.spans.chat import chat_spans
from promptwire.preprocess._training.spans.session import session_spans

__all__ = ["chat_spans", "session_spans"]
