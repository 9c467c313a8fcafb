"""One OpenTelemetry trace per run, whichever workers take its steps."""

import os
from contextlib import AbstractContextManager

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outlast.engine.worker import Claim

FLUSH_MILLISECONDS = 2000


def step_span(claim: Claim) -> AbstractContextManager[trace.Span]:
    run, task = claim.run, claim.task
    traceparent = run.traceparent or f"00-{run.trace_id}-{run.trace_id[:16]}-01"
    return trace.get_tracer("outlast").start_as_current_span(
        f"{run.kind} {task.type}",
        context=TraceContextTextMapPropagator().extract({"traceparent": traceparent}),
        attributes={
            "gen_ai.agent.name": run.kind,
            "outlast.run_id": run.id,
            "outlast.task": task.name,
            "outlast.attempt": task.attempt,
        },
        record_exception=False,  # its message may quote user data
        set_status_on_exception=False,
    )


def export_spans_if_asked() -> None:
    """With the standard `OTEL_` variables, unless the user's app has set up a provider of its own."""
    asked = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not asked or not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ImportError("An OTLP endpoint is set, so the project must depend on `outlast[otel]`.") from None
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(timeout=FLUSH_MILLISECONDS / 1000)))
    trace.set_tracer_provider(provider)


def flush_spans() -> None:
    """Before Lambda freezes the exporter's thread."""
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        flush(FLUSH_MILLISECONDS)
