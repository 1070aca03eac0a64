"""Every metric type by name, and how a metric is built from its options."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from promptvet_metrics import custom, execution, grounding, json_metrics, progress, rubrics, text, tool_metrics
from promptvet_metrics.metric import Metric

TYPES: dict[str, type[Metric]] = {
    "equals": text.Equals,
    "starts-with": text.StartsWith,
    "one-of": text.OneOf,
    "contains": text.Contains,
    "contains-all": text.ContainsAll,
    "contains-any": text.ContainsAny,
    "regex": text.Regex,
    "length": text.Length,
    "is-json": json_metrics.IsJson,
    "json-match": json_metrics.JsonMatch,
    "set-recall": json_metrics.SetRecall,
    "set-precision": json_metrics.SetPrecision,
    "number": text.Number,
    "token-f1": text.TokenF1,
    "similar": text.Similar,
    "sections": text.Sections,
    "citations": grounding.Citations,
    "grounded-numbers": grounding.GroundedNumbers,
    "code-runs": execution.CodeRuns,
    "latency": tool_metrics.Latency,
    "tokens": tool_metrics.Tokens,
    "cost": tool_metrics.Cost,
    "steps": tool_metrics.Steps,
    "python": custom.Python,
    "tool-trajectory": tool_metrics.ToolTrajectory,
    "calls-tool": tool_metrics.CallsTool,
    "tool-selection": tool_metrics.ToolSelection,
    "tool-args": tool_metrics.ToolArgs,
    "tool-schema": tool_metrics.ToolSchema,
    "tool-result-used": tool_metrics.ToolResultUsed,
    "progress": progress.Progress,
    "recovery": tool_metrics.Recovery,
    "efficiency": tool_metrics.Efficiency,
    "corrected": progress.Corrected,
    "llm-rubric": rubrics.LlmRubric,
    "checklist": rubrics.Checklist,
    "scale": rubrics.Scale,
    "faithfulness": rubrics.Faithfulness,
    "pairwise": rubrics.Pairwise,
}


def build_metric(options: Mapping[str, Any], folder: Path = Path()) -> Metric:
    """Builds a metric from its options in an experiment file. Raises ValueError if they are wrong.

    Files that the options name are looked for in `folder`.
    """
    context = {"folder": folder, "build": partial(build_metric, folder=folder)}
    return metric_class(options).model_validate(options, context=context)


def metric_class(options: Any) -> type[Metric]:
    """Returns the class for the `type` in a metric's options. Raises ValueError if it is missing or unknown."""
    if not isinstance(options, Mapping) or not isinstance(options.get("type"), str):
        raise ValueError("a metric needs a type. Write it as {type: equals}")
    name = options["type"].removeprefix("not-")
    if name not in TYPES:
        close = get_close_matches(name, TYPES, n=1)
        advice = f'Did you mean "{close[0]}"?' if close else f"The types are: {', '.join(TYPES)}"
        raise ValueError(f'unknown metric type "{options["type"]}". {advice}')
    if name != options["type"] and not TYPES[name].yes_or_no:
        raise ValueError(f'"not-" inverts a yes/no type, and {name} is not one. Use another type')
    return TYPES[name]
