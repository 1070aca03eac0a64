"""Other tools' case files and production logs, as promptvet's own cases."""

from promptvet.importing import chat, datasets, mlflow_traces, otlp, promptfoo
from promptvet.importing.source import Format

FORMATS = {
    "promptfoo": Format(promptfoo.convert, promptfoo.COLUMNS, unwrap=promptfoo.tests_in),
    "deepeval": Format(datasets.deepeval, ["input", "turns", "scenario"]),
    "inspect": Format(datasets.inspect, ["input", "question", "target"]),
    "openai-evals": Format(datasets.openai_evals, ["input"]),
    "chat": Format(chat.convert, chat.COLUMNS, unwrap=chat.conversations_in, production=True),
    "mlflow": Format(mlflow_traces.convert, ["trace"], unwrap=mlflow_traces.traces_in, production=True),
    "otlp": Format(otlp.convert, ["resourceSpans"], unwrap=otlp.exchanges_in, production=True),
}
