"""A second process for the tests of sharing. It is forked before CUDA starts, so it need not import PyTorch again."""

import multiprocessing
import os
import signal
from multiprocessing.reduction import ForkingPickler

# What a peer holds between calls.
kept = []
started = []


class Peer:
    """Calling it runs a module's function there, and gives its result or raises its exception."""

    def __init__(self, start=lambda: None):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, start), daemon=True)
        self.process.start()
        started.append(self.process.pid)
        theirs.close()

    def __call__(self, function, *arguments):
        self.pipe.send((function, arguments))
        assert self.pipe.poll(100), "the peer hangs"
        error, result = self.pipe.recv()
        if error:
            raise error
        return result

    def kill(self):
        os.kill(self.process.pid, signal.SIGKILL)
        self.process.join()


def serve(pipe, start):
    start()
    while True:
        pipe.send_bytes(answer(pipe.recv_bytes()))


def answer(request):
    """Its locals are gone before the answer is sent, so the caller knows that the arguments have been dropped."""
    try:
        function, arguments = ForkingPickler.loads(request)
        return ForkingPickler.dumps((None, function(*arguments)))
    except Exception as error:
        return ForkingPickler.dumps((error, None))


def descriptors():
    return len(os.listdir("/proc/self/fd"))
