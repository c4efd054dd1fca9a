"""An agent that serves a test's requests beside those of real users."""

SHOP = """
        import asyncio, queue, threading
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
