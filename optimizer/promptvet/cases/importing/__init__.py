"""Importers, which turn other tools' case files and production logs into promptvet's own cases.

`FORMATS` has one for each value of `cases import --from`.
"""

from promptvet.cases.importing import chat_logs, datasets, promptfoo, traces
from promptvet.cases.importing.source import Format

FORMATS = {
    "promptfoo": Format(promptfoo.convert, promptfoo.COLUMNS, read=promptfoo.read_tests),
    "deepeval": Format(datasets.convert_deepeval, ["input", "turns", "scenario"]),
    "inspect": Format(datasets.convert_inspect, ["input", "question", "target"]),
    "openai-evals": Format(datasets.convert_openai_evals, ["input"]),
    "chat": Format(chat_logs.convert_chat, chat_logs.COLUMNS, unwrap=chat_logs.conversations_in, production=True),
    "mlflow": Format(traces.convert_mlflow, ["trace"], unwrap=traces.mlflow_traces, production=True),
    "otlp": Format(traces.convert_otlp, ["resourceSpans"], unwrap=traces.otlp_exchanges, production=True),
}
