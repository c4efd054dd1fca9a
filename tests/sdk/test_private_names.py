"""When a library drops a private name, tracing goes on with less, and a test run stops."""

import pytest

RUN = """
        from spanvet.sdk.sealing import process, state
        try:
            with process.sealed(state.Lab("0" * 8, "http://127.0.0.1:{port}")):
                {body}
        except (spanvet.SpanvetError, state.Halted) as refusal:
            print(refusal)
"""


def test_tracing_without_a_way_to_hold_the_global_providers_place(run, listener):
    done = run("""
        from opentelemetry import trace
        del trace._set_tracer_provider
        spanvet.init()
        assert spanvet.step(abs)(-1) == 1
    """)
    assert listener.one("abs")["spanvet.output"] == "1"
    assert "only if the application sets a tracer provider" in done.stderr


@pytest.mark.parametrize("before", ["import groq", "pass"])
@pytest.mark.parametrize(
    "client", [None, "class BaseClient: pass", "class BaseClient:\n def _process_response_data(self, *, body): pass"]
)
def test_a_run_refuses_a_client_that_it_cannot_watch(run, listener, tmp_path, before, client):
    (tmp_path / "groq").mkdir()
    (tmp_path / "groq/__init__.py").touch()
    if client:
        (tmp_path / "groq/_base_client.py").write_text(client)
    setup = f"        spanvet.init(allow_test_mode=True); {before}"
    done = run(setup + RUN.format(port=listener.port, body="import groq; print('went on')"))
    assert done.stdout.startswith("spanvet cannot watch this version of groq")


def test_a_run_refuses_a_tracer_that_it_cannot_divert(run, listener):
    setup = """
        from opentelemetry.sdk.trace import TracerProvider
        tracer = TracerProvider().get_tracer("theirs")
        del tracer.span_processor
    """
    done = run(setup + RUN.format(port=listener.port, body="tracer.start_span('x')"))
    assert "cannot keep a test's spans from your backend" in done.stdout
