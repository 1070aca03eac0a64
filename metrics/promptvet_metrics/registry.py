"""Every metric type by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from promptvet_metrics import custom, execution, grounding, progress, rubrics, structure, text
from promptvet_metrics import text as number
from promptvet_metrics import tool_metrics as metrics
from promptvet_metrics import tool_metrics as usage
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
    "is-json": structure.IsJson,
    "json-match": structure.JsonMatch,
    "set-recall": structure.SetRecall,
    "set-precision": structure.SetPrecision,
    "number": number.Number,
    "token-f1": text.TokenF1,
    "similar": text.Similar,
    "sections": text.Sections,
    "citations": grounding.Citations,
    "grounded-numbers": grounding.GroundedNumbers,
    "code-runs": execution.CodeRuns,
    "latency": usage.Latency,
    "tokens": usage.Tokens,
    "cost": usage.Cost,
    "steps": usage.Steps,
    "python": custom.Python,
    "tool-trajectory": metrics.ToolTrajectory,
    "calls-tool": metrics.CallsTool,
    "tool-selection": metrics.ToolSelection,
    "tool-args": metrics.ToolArgs,
    "tool-schema": metrics.ToolSchema,
    "tool-result-used": metrics.ToolResultUsed,
    "progress": progress.Progress,
    "recovery": metrics.Recovery,
    "efficiency": metrics.Efficiency,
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
