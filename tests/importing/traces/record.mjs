// The Vercel AI SDK's part of record.py.
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { JsonTraceSerializer } from "@opentelemetry/otlp-transformer";
import { BasicTracerProvider, InMemorySpanExporter, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-base";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { generateText, readUIMessageStream, simulateStreamingMiddleware, stepCountIs, streamText, tool, wrapLanguageModel } from "ai";
import { z } from "zod";

const spans = new InMemorySpanExporter();
const tracers = new BasicTracerProvider({
  resource: resourceFromAttributes({ "service.name": "shop" }),
  spanProcessors: [new SimpleSpanProcessor(spans)],
});
const model = createOpenAICompatible({ name: "scripted", baseURL: process.env.OPENAI_BASE_URL })("m");
const question = { role: "user", content: "订单A1能退吗？" };
const request = {
  system: "你是客服。",
  messages: [question],
  tools: { refund: tool({ inputSchema: z.object({ order: z.string() }), execute: async () => "退了129元" }) },
  stopWhen: stepCountIs(2),
};
const result = await generateText({ ...request, model, experimental_telemetry: { isEnabled: true, tracer: tracers.getTracer("ai") } });

if (process.argv[1] === "spans") {
  console.log(`[${new TextDecoder().decode(JsonTraceSerializer.serializeRequest(spans.getFinishedSpans()))}]`);
} else {
  const streamed = streamText({ ...request, model: wrapLanguageModel({ model, middleware: simulateStreamingMiddleware() }) });
  let shown;
  for await (shown of readUIMessageStream({ stream: streamed.toUIMessageStream() }));
  const typed = { role: "user", parts: [{ type: "text", text: question.content }] };
  console.log(JSON.stringify([
    { shape: "vercel", messages: [question, ...result.response.messages] },
    { shape: "vercel-ui", messages: [typed, shown] },
  ]));
}
