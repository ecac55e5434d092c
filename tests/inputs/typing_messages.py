"""A user's code. mypy and pyright must report each line that ends in `# wrong`, and no other."""

from promptwire import ChatMessage, ChatPrompt, ContentPart, ToolCall


def weather(city: str) -> str:
    return city


call: ToolCall = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
picture: ContentPart = {"type": "image_url", "image_url": {"url": "data:,"}}
messages: list[ChatMessage] = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": ["Look", picture, {"type": "text", "text": "What is it?"}]},
    {"role": "assistant", "content": None, "reasoning": "Hmm.", "tool_calls": [call]},
    {"role": "tool", "tool_call_id": "1", "content": "Rain"},
]
typed: ChatPrompt = {"messages": messages, "tools": [weather], "tool_choice": "required"}
loose: list[dict[str, str]] = [{"role": "observation", "content": "a", "mine": "b"}]
untyped: ChatPrompt = {"messages": loose, "tools": [{"name": "f"}]}

role: ChatMessage = {"role": "usr", "content": "Hi"}  # wrong
key: ChatMessage = {"role": "user", "contnet": "Hi"}  # wrong
no_role: ChatMessage = {"content": "Hi"}  # wrong
kind: ContentPart = {"type": "txt", "text": "Hi"}  # wrong
field: ContentPart = {"type": "text", "image": "a.png"}  # wrong
nested: ChatMessage = {"role": "user", "content": [{"type": "imag", "url": "a"}]}  # wrong
nameless: ToolCall = {"function": {"arguments": "{}"}}  # wrong
choice: ChatPrompt = {"messages": messages, "tool_choice": "any"}  # wrong
