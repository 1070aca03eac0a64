"""Other tools' case files and production logs, as promptvet's own cases."""

from promptvet.cases.importing import chat_logs, datasets, traces
from promptvet.cases.importing.source import Format

FORMATS = {
    "promptfoo": Format(datasets.convert_promptfoo, datasets.COLUMNS, unwrap=datasets.tests_in),
    "deepeval": Format(datasets.deepeval, ["input", "turns", "scenario"]),
    "inspect": Format(datasets.inspect, ["input", "question", "target"]),
    "openai-evals": Format(datasets.openai_evals, ["input"]),
    "chat": Format(chat_logs.convert, chat_logs.COLUMNS, unwrap=chat_logs.conversations_in, production=True),
    "mlflow": Format(traces.convert_mlflow, ["trace"], unwrap=traces.traces_in, production=True),
    "otlp": Format(traces.convert_otlp, ["resourceSpans"], unwrap=traces.exchanges_in, production=True),
}
