"""Released pickles name `Generate` in this module."""

from promptwire.batch._ray import Generate as Generate
