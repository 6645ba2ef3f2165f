"""What a forked child can do with the client that it inherits."""

import pytest

from tests.support.scripts import output_of

FORKING = """
        import asyncio, multiprocessing, threading, trilane.aio, warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")

        def in_child(function):
            if (child := os.fork()) == 0:
                function()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0

        def refused(use):
            try:
                use()
            except trilane.UnavailableError as error:
                return str(error).partition(" was inherited through fork")[0].removeprefix("this ")

        x = np.zeros(4, np.float32)
"""


def test_models_work_in_the_child_and_what_is_open_stays_the_parents(daemon, files):
    code = """
        client = trilane.connect(sys.argv[1], priority="high")
        add, work = (
            client.load(f"{sys.argv[2]}/{name}.onnx", timeout_ms=None) for name in ("add", "work")
        )
        buffer, out = client.buffer(4, "float32"), client.buffer(4, "float32")
        request, stream, results = add.request(buffer, out), add.stream(), add.map([x] * 50)
        done = add.submit(x, callback=id)
        done.result(), next(results)
        job = work.submit(np.ones(3072), [3072, 3072], priority="low")

        def child():
            uses = [job.result, job.cancel, lambda: job.status, lambda: buffer.array]
            uses += [lambda: add.run(buffer), request.run, lambda: stream.push(x), results.__next__]
            print(*map(refused, uses))
            own, called = client.buffer(4, "float32"), threading.Event()
            own.array[...] = 7
            add.submit(x, callback=lambda _: called.set())
            print(called.wait(60), done.result()[0][0], add.run(own)[0][0], add.run(x + 1)[0][0])
            print(len(client.stats()["apps"]))
            in_child(lambda: print(refused(lambda: own.array), add.run(x)[0][0]))
            for each in (stream, request, buffer, add, work, client):
                each.close()

        in_child(child)
        print(request.run()[0][0], stream.push(x).result()[0][0], len(list(results)), job.cancel())
    """
    assert output_of(FORKING + code, daemon.address, files).splitlines() == [
        "job job job buffer buffer request stream map",
        "True 1.0 8.0 2.0",
        "2",
        "buffer 1.0",
        "1.0 1.0 49 True",
    ]


@pytest.mark.daemon
def test_children_share_an_embedded_daemon_while_the_parent_runs_on_it(files):
    code = """
        client = trilane.embedded(cores=1)
        add, stop = client.load(sys.argv[1], timeout_ms=None), threading.Event()

        def is_right(number):
            return all((add.run(x + number)[0] == number + 1).all() for _ in range(20))

        def keep_running():
            while not stop.is_set():
                assert is_right(-5) and add.submit(x).result()[0][0] == 1

        (thread := threading.Thread(target=keep_running)).start()
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(all(pool.map(is_right, range(8), 1)))
        in_child(client.close)
        stop.set(), thread.join()
        print(is_right(3))
    """
    assert output_of(FORKING + code, files / "add.onnx") == "True\nTrue\n"


def test_the_asyncio_client_and_a_burst(serve, files):
    code = """
        async def start():
            client = await trilane.aio.connect(sys.argv[1])
            add = await client.load(f"{sys.argv[2]}/add.onnx", timeout_ms=None)
            work = await client.load(f"{sys.argv[2]}/work.onnx", timeout_ms=None, priority="low")
            return client, add, await add.burst(), work.submit(np.ones(3072), [3072, 3072])

        client, add, burst, job = asyncio.run(start())

        def child():
            uses = [burst.run, burst.wait, job.cancel]
            print(*(refused(lambda: asyncio.run(use())) for use in uses), refused(job.result))
            print(asyncio.run(add.run(x))[0][0], len(asyncio.run(client.devices())) > 0)
            asyncio.run(burst.close()), asyncio.run(client.close())

        in_child(child)
        print(asyncio.run(burst.run(x))[0][0], asyncio.run(job.cancel()))
    """
    lines = output_of(FORKING + code, serve(cores=2).address, files).splitlines()
    assert lines == ["burst burst job job", "1.0 True", "1.0 True"]
