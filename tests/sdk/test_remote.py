"""An agent that serves a test's requests beside those of real users."""

import re
import textwrap

from support import ROOT

SHOP = """
        import asyncio, contextvars, queue, threading
        from concurrent.futures import Future, ThreadPoolExecutor
        from spanvet import marks
        from spanvet.sdk.sealing.stubs import Stubs

        spanvet.init(allow_test_mode=True)
        refund = spanvet.tool(lambda order: "real", name="refund")
        stubs = Stubs({"stubs": {"refund": [{"result": "stub"}]}}).packed
        TEST = {"spanvet-session-id": marks.new_session_id(marks.new_run_id()), "spanvet-stubs": stubs}
"""


def test_a_plain_thread_of_a_servers_daemon_thread_works_for_its_request(run, listener):
    done = run(
        SHOP
        + """
        def worker(**options):
            jobs, results = queue.Queue(), queue.Queue()

            def work():
                for order, session in iter(jobs.get, None):
                    with spanvet.session(session):
                        results.put(refund(order))

            threading.Thread(target=work, **options).start()
            return lambda order, session=None: jobs.put((order, session)) or results.get(timeout=30), jobs

        def endpoint():
            with spanvet.session("ann"):
                print(worker()[0]("ann"), worker(daemon=True)[0]("nobody"))
            with spanvet.incoming(TEST):
                (plain, _), (for_life, jobs) = worker(), worker(daemon=False)
                print(plain("test"), plain("bob", "bob"))
            print(plain("later"), for_life("test"))
            jobs.put(None)

        (server := threading.Thread(target=endpoint, daemon=True)).start()
        server.join()
        """
    )
    assert done.stdout.splitlines() == ["real real", "stub real", "real stub"], done.stderr
    assert [span.session for span in listener.spans[:2]] == ["ann", None]


def test_the_manuals_middleware_seals_a_whole_response_and_no_other(run):
    middleware = re.search(r"(?s)def honour_tests.*?(?=```)", (ROOT / "docs/runs.md").read_text())[0]
    done = run(
        SHOP
        + """
        from starlette.applications import Starlette
        from starlette.background import BackgroundTask
        from starlette.responses import StreamingResponse
        from starlette.routing import Route

        def endpoint(request):
            def events():
                print(refund("streamed"))
                yield "done"

            (job := Future()).add_done_callback(lambda _: print(refund("callback")))
            (finisher := threading.Thread(target=job.set_result, args=[None], daemon=True)).start()
            finisher.join()
            return StreamingResponse(events(), background=BackgroundTask(lambda: print(refund("background"))))

        app = Starlette(routes=[Route("/", endpoint)])
"""
        + textwrap.indent(middleware, " " * 8)
        + """
        async def ask(headers):
            async def send(_):
                global connection
                connection = contextvars.copy_context()

            headers = [(name.encode(), value.encode()) for name, value in headers.items()]
            await app({"type": "http", "method": "GET", "path": "/", "headers": headers}, asyncio.Event().wait, send)

        asyncio.run(ask(TEST))
        connection.run(asyncio.run, ask({}))
        """
    )
    assert done.stdout.split() == ["stub"] * 3 + ["real"] * 3, done.stderr
