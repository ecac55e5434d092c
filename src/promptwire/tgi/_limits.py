"""Released pickles name `RequestLimits` in this module."""

from promptwire.server import RequestLimits as RequestLimits
