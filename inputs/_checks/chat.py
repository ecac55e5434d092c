"""The checks of a chat that need no template."""

from collections.abc import Mapping

from promptwire.inputs._checks.chat_values import ChatValues
from promptwire.inputs._checks.messages import check_messages
from promptwire.inputs._checks.tools import check_choice_has_tool, check_tool_choice, check_tools
from promptwire.inputs._keys import join_path
from promptwire.inputs._limits import Limits
from promptwire.inputs._values import check_bool, check_options


def check_chat(
    given: Mapping[str, object], path: str, limits: Limits, *, copy: bool
) -> dict[str, object]:
    """Check the chat keys of a prompt, and return them in normal form, as plain lists and dicts."""
    values, tools = ChatValues(limits), None
    messages = check_messages(given["messages"], join_path(path, "messages"), values, copy=copy)
    checked: dict[str, object] = {"messages": messages}
    if "tools" in given:
        checked["tools"] = tools = check_tools(given["tools"], join_path(path, "tools"), values)
    if "tool_choice" in given:
        where = join_path(path, "tool_choice")
        checked["tool_choice"] = choice = check_tool_choice(given["tool_choice"], where)
        # Without tools this may be a session's turn, which has those of an earlier one.
        if tools is not None:
            check_choice_has_tool(choice, tools, where)
    if "chat_template_kwargs" in given:
        where = join_path(path, "chat_template_kwargs")
        options = check_options(given["chat_template_kwargs"], where, limits)
        checked["chat_template_kwargs"] = values.copy(options, where)
    for key in ("add_generation_prompt", "trust_content"):
        if key in given:
            checked[key] = check_bool(given[key], join_path(path, key))
    return checked
