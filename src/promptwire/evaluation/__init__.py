"""Evaluation runs from the configs and prompt files of llm-jp-eval-inference."""

from promptwire.inputs._system import needs_extra

with needs_extra("eval", "An evaluation run"):
    from promptwire.evaluation._run import EvaluationSummary, run_evaluation

__all__ = ["EvaluationSummary", "run_evaluation"]
