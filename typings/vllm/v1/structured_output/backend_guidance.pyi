from collections.abc import Callable

from llguidance import LLMatcher

class GuidanceGrammar:
    ll_matcher: LLMatcher
    accept_tokens: Callable[[GuidanceGrammar, str, list[int]], bool]
